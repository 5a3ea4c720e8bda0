//! The upstream's name for a key on the wire. A caller's key is itself, without the slash.

use std::fmt::Write;

use crate::protocol::KEY_PREFIX;

/// What the names of the server's own keys start with.
pub(super) const OWN: &str = "\u{1}rankstore/";
pub(super) const EPOCH: &str = "\u{1}rankstore/epoch";
/// Any other key follows this, in hex.
pub(super) const RAW: &str = "\u{1}rankstore/raw/";

pub(super) fn callers(key: &[u8]) -> Option<&str> {
    str::from_utf8(key).ok()?.strip_prefix(KEY_PREFIX)
}

pub(super) fn name(key: &[u8]) -> String {
    callers(key).map_or_else(
        || {
            key.iter().fold(RAW.to_owned(), |mut name, byte| {
                let _ = write!(name, "{byte:02x}");
                name
            })
        },
        str::to_owned,
    )
}

/// The reverse. The epoch is no key.
pub(super) fn key(name: &str) -> Option<Vec<u8>> {
    let Some(hex) = name.strip_prefix(RAW) else {
        return (name != EPOCH).then(|| [KEY_PREFIX, name].concat().into_bytes());
    };
    (0..hex.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok())
        .collect()
}
