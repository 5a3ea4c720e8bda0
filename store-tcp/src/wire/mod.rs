//! PyTorch's TCPStore protocol, without I/O.
//!
//! A request is an opcode byte and its fields, all little-endian. There are no frames, request ids
//! or error replies: a server that objects hangs up.

mod decode;
mod hello;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod request;

pub(crate) use decode::{DecodeError, Decoder};
pub(crate) use hello::{Dialect, HELLO_KEY, Hello, OpcodeSet};
pub(crate) use request::{Fields, Opcode, Request};

/// The field of VALIDATE, which opens every connection.
pub(crate) const MAGIC: u32 = 0x3C85_F7CE;

/// The first byte of a TLS handshake.
pub(crate) const TLS_HANDSHAKE: u8 = 0x16;
/// What a TLS server sends to a plain client.
pub(crate) const TLS_REQUIRED: u32 = 0x7F4C_5352;

/// The reply to a CHECK whose keys all exist, and to a WAIT or BARRIER that is over.
pub(crate) const READY: u8 = 0;
/// The reply to a CHECK that lacks a key.
pub(crate) const NOT_READY: u8 = 1;
/// The reply to CANCEL_WAIT.
pub(crate) const CANCELLED: u8 = 1;

/// What clients put before every key of their caller's.
pub(crate) const KEY_PREFIX: &str = "/";
/// The counter that each rank adds to once.
pub(crate) const JOIN_KEY: &[u8] = b"init/";

/// The sizes past which a server hangs up. `usize::MAX` stands for no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WireLimits {
    pub(crate) key_len: usize,
    pub(crate) value_len: usize,
    pub(crate) keys: usize,
    pub(crate) request_len: usize,
}

impl WireLimits {
    pub(crate) const PYTORCH: Self = Self {
        key_len: 8192,
        value_len: 8 << 20,
        keys: 131_072,
        request_len: usize::MAX,
    };
    pub(crate) const NONE: Self = Self {
        key_len: usize::MAX,
        value_len: usize::MAX,
        keys: usize::MAX,
        request_len: usize::MAX,
    };
}

/// Reads a counter as C++'s `stoll` does, which is what ADD and BARRIER use: white space and a sign
/// may lead, and whatever follows the digits is ignored.
pub(crate) fn parse_counter(value: &[u8]) -> Option<i64> {
    let is_space = |byte: &&u8| byte.is_ascii_whitespace() || **byte == 0x0b;
    let number = &value[value.iter().take_while(is_space).count()..];
    let sign = usize::from(matches!(number, [b'+' | b'-', ..]));
    let digits = number[sign..].iter().take_while(|b| b.is_ascii_digit());
    let number = str::from_utf8(&number[..sign + digits.count()]).ok()?;
    number.parse().ok()
}
