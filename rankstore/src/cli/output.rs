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
    write(String::from_iter(names.map(|name| escaped(name) + "\n")).as_bytes())
}

/// Without what could steer a terminal, or reorder its text.
pub fn escaped(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            true => escaped.extend(character.escape_debug()),
            false => escaped.push(character),
        }
    }
    escaped
}
