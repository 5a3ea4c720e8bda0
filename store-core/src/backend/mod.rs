//! Parts for writing a backend: the rules of the contract that are the same everywhere.

mod backoff;
mod deadline;
mod departure;
mod lifecycle;
mod reading;
mod takers;
mod values;
mod wakeups;

pub use backoff::Backoff;
pub use deadline::Deadline;
pub use departure::Departure;
pub use lifecycle::{Effect, Lifecycle};
pub use reading::read_when_present;
pub use takers::{QueueSource, Takers};
pub use values::{add_to_counter, compare_matches, not_an_integer};
pub use wakeups::{Listener, Wakeups, until_present};
