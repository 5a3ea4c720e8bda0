//! The protocol's fixed bytes.

/// The field of VALIDATE, which opens every connection.
pub(crate) const MAGIC: u32 = 0x3C85_F7CE;

/// The first byte of a TLS handshake.
pub const TLS_HANDSHAKE: u8 = 0x16;
/// What a TLS server sends to a plain client.
pub const TLS_REQUIRED: u32 = 0x7F4C_5352;

/// The reply to a CHECK whose keys all exist, and to a WAIT or BARRIER that is over.
pub const READY: u8 = 0;
/// The reply to a CHECK that lacks a key.
pub(crate) const NOT_READY: u8 = 1;
/// The reply to CANCEL_WAIT.
pub const CANCELLED: u8 = 1;

/// Our own opcode, far from those that PyTorch will add. Frames of the native protocol follow it.
pub const SWITCH: u8 = 0xf0;
