//! Our own protocol, which `docs/protocol.md` describes: frames with a request id, in a session that
//! outlives its connection.

mod commands;
mod frame;
mod headers;

pub(crate) use commands::command;
pub(crate) use frame::{BadFrame, Head, MISSING, fields, head, values};
pub(crate) use headers::{
    Attach, FOR_AN_ITEM, Label, Op, RefusalKind, Refused, ReplyHeader, RequestHeader,
};
