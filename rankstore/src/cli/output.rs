//! Results, which alone go to standard output.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use super::exit::Failure;

fn write(bytes: &[u8]) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(bytes).and_then(|()| stdout.flush());
    written.map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => Failure::ReaderGone,
        _ => Failure::io("cannot write to standard output", cause),
    })
}

pub fn line(text: impl Display) -> Result<(), Failure> {
    write(format!("{text}\n").as_bytes())
}

/// The exact bytes, and a newline only for a person's sake.
pub fn value(bytes: &[u8]) -> Result<(), Failure> {
    write(bytes)?;
    if io::stdout().is_terminal() {
        write(b"\n")?;
    }
    Ok(())
}

/// One name a line, with control characters escaped so that this holds. JSON has them exactly.
pub fn list(names: &[impl AsRef<str>], json: bool) -> Result<(), Failure> {
    let names = names.iter().map(AsRef::as_ref);
    if json {
        return line(serde_json::Value::from_iter(names));
    }
    let mut text = String::new();
    for name in names {
        for character in name.chars() {
            match character.is_control() {
                true => text.extend(character.escape_debug()),
                false => text.push(character),
            }
        }
        text.push('\n');
    }
    write(text.as_bytes())
}
