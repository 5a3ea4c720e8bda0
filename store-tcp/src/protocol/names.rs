//! A store's name for a key on the wire. A caller's key is itself, without the slash.

use std::borrow::Cow;
use std::fmt::Write;

use super::KEY_PREFIX;

/// What the names of the server's own keys start with.
pub(crate) const OWN: &str = "\u{1}rankstore/";
pub(crate) const EPOCH: &str = "\u{1}rankstore/epoch";
/// Any other key follows this, in hex.
pub(crate) const RAW: &str = "\u{1}rankstore/raw/";

pub(crate) fn callers(key: &[u8]) -> Option<&str> {
    str::from_utf8(key).ok()?.strip_prefix(KEY_PREFIX)
}

pub(crate) fn name(key: &[u8]) -> String {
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
pub(crate) fn key(name: &str) -> Option<Vec<u8>> {
    let Some(hex) = name.strip_prefix(RAW) else {
        return (name != EPOCH).then(|| [KEY_PREFIX, name].concat().into_bytes());
    };
    (0..hex.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok())
        .collect()
}

/// What a client sends behind the slash. A stock client's key that is not text gets its bytes back, so that a
/// relay and its root mean the same key.
#[inline]
pub(crate) fn behind_slash(name: &str) -> Cow<'_, [u8]> {
    let raw = name.starts_with(RAW).then(|| key(name)).flatten();
    let raw = raw.filter(|key| callers(key).is_none() && self::name(key) == name);
    match raw
        .as_ref()
        .and_then(|key| key.strip_prefix(KEY_PREFIX.as_bytes()))
    {
        Some(bytes) => bytes.to_vec().into(),
        None => name.as_bytes().into(),
    }
}

/// The name of a listed key, if it is a caller's and that starts with `prefix`.
pub(crate) fn listed(key: &[u8], prefix: &str) -> Option<String> {
    let name = key.starts_with(KEY_PREFIX.as_bytes()).then(|| name(key));
    name.filter(|name| name.starts_with(prefix))
}
