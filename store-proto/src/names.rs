//! A store's name for a key on the wire. A caller's key is itself, without the slash.

use std::borrow::Cow;

/// What clients put before every key of their caller's.
pub const KEY_PREFIX: &str = "/";
/// The counter that each rank adds to once.
pub const JOIN_KEY: &[u8] = b"init/";
const LONGEST_KEY_SHOWN: usize = 200;

/// What the names of the server's own keys start with.
pub const OWN: &str = "\u{1}rankstore/";
/// Where servers keep the epoch of their upstream.
pub const EPOCH: &str = "\u{1}rankstore/epoch";
/// Any other key follows this, in hex.
const RAW: &str = "\u{1}rankstore/raw/";

/// The caller's name for a key, if it is a caller's and is text.
pub fn callers(key: &[u8]) -> Option<&str> {
    str::from_utf8(key).ok()?.strip_prefix(KEY_PREFIX)
}

/// The name under which another store keeps a key.
pub fn name(key: &[u8]) -> String {
    callers(key).map_or_else(|| [RAW, &hex::encode(key)].concat(), str::to_owned)
}

/// The reverse of [`name`]. The epoch is no key.
pub fn key(name: &str) -> Option<Vec<u8>> {
    let Some(digits) = name.strip_prefix(RAW) else {
        return (name != EPOCH).then(|| [KEY_PREFIX, name].concat().into_bytes());
    };
    hex::decode(digits).ok()
}

/// What a client sends behind the slash. A stock client's key that is not text gets its bytes back, so that a
/// relay and its root mean the same key.
#[inline]
pub fn behind_slash(name: &str) -> Cow<'_, [u8]> {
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
pub fn listed(key: &[u8], prefix: &str) -> Option<String> {
    let name = key.starts_with(KEY_PREFIX.as_bytes()).then(|| name(key));
    name.filter(|name| name.starts_with(prefix))
}

/// A name up to the first slash that follows something else, if it has one.
pub fn top_level(name: &[u8]) -> Option<&[u8]> {
    let end = (name.windows(2)).position(|pair| pair[0] != b'/' && pair[1] == b'/')?;
    Some(&name[..end + 2])
}

/// A key as its caller wrote it, cut short if it is long.
pub fn shown(key: &[u8]) -> String {
    let key = key.strip_prefix(KEY_PREFIX.as_bytes()).unwrap_or(key);
    match key
        .get(..LONGEST_KEY_SHOWN)
        .filter(|start| start.len() < key.len())
    {
        Some(start) => format!("{}...", String::from_utf8_lossy(start)),
        None => String::from_utf8_lossy(key).into_owned(),
    }
}
