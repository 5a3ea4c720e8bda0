//! Results, which alone go to standard output.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use store_core::text::{escaped, escaped_json};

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

pub fn json(value: &serde_json::Value) -> Result<(), Failure> {
    line(escaped_json(&value.to_string()))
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
        return self::json(&names.collect());
    }
    write(String::from_iter(names.map(|name| escaped(name) + "\n")).as_bytes())
}
