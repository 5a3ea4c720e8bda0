//! What every call goes through: its deadline, its pauses, and the closing of its handle.

mod backoff;
mod deadline;
pub(crate) mod fence;
mod lifecycle;
mod race;

pub use backoff::Backoff;
pub use deadline::Deadline;
pub(crate) use lifecycle::overdue;
pub use lifecycle::{Effect, Lifecycle};
