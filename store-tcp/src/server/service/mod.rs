//! Answers commands from the machine in this process, or hands them to an upstream. It does no I/O, and is told the time.

mod clients;
mod forwarded;
mod forwarding;
mod limits;
mod local;
mod memory;
mod peer;
mod receipts;
mod repeated;
mod sessions;
mod status;
mod summary;
mod task;
mod timers;

pub(super) use clients::ClientCounts;
pub(super) use local::Service;
pub(super) use peer::{BufferUsage, PeerId, SessionId, SessionKey};
pub(super) use receipts::Receipt;
