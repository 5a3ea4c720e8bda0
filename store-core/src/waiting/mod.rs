//! Waiting for keys, and for the items of queues.

mod pops;
mod queue_source;
mod takers;
mod wakeups;

pub(crate) use pops::Pops;
pub use queue_source::{QueueSource, Wake};
pub use wakeups::{Listener, Wakeups, until_present};
