//! PyTorch's TCPStore protocol.
//!
//! A request is an opcode byte and its fields, all little-endian. There are no frames, request ids
//! or error replies: a server that objects hangs up.

mod constants;
mod decode;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod request;

pub(crate) use constants::{
    CANCELLED, MAGIC, NOT_READY, READY, SWITCH, TLS_HANDSHAKE, TLS_REQUIRED,
};
pub(crate) use decode::{DecodeError, Decoder};
pub(crate) use request::{Opcode, Request};
