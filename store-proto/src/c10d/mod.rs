//! PyTorch's TCPStore protocol.
//!
//! A request is an opcode byte and its fields, all little-endian. There are no frames, request ids
//! or error replies: a server that objects hangs up.

mod batch;
mod constants;
mod decode;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod replies;
mod request;

pub use batch::{Batch, WireKey};
pub use constants::{CANCELLED, READY, SWITCH, TLS_HANDSHAKE, TLS_REQUIRED};
pub(crate) use constants::{MAGIC, NOT_READY};
pub use decode::DecodeError;
pub(crate) use decode::Decoder;
#[cfg(any(test, fuzzing))]
pub(crate) use replies::check_replies;
pub use replies::{Replies, ReplyReader, Shape};
pub use request::Opcode;
pub(crate) use request::Request;
