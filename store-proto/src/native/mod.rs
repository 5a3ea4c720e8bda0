//! Our own protocol, which `docs/protocol.md` describes: frames with a request id, in a session that
//! outlives its connection.

mod commands;
mod frame;
mod headers;
mod replies;

pub(crate) use commands::command;
pub use frame::{BadFrame, head};
pub(crate) use frame::{Head, MISSING, fields, values};
pub use headers::{Attach, FOR_AN_ITEM, Label, Op, ReplyHeader, RequestHeader};
#[cfg(any(test, fuzzing))]
pub(crate) use replies::check_replies;
pub use replies::{ReplyFrame, ReplyReader};
