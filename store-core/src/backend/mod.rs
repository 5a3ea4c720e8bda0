//! Parts for writing a backend: the rules of the contract that are the same everywhere.

mod backoff;
mod deadline;
mod driven;
mod driver;
mod lifecycle;
mod race;
mod reading;
mod values;
mod wakeups;

pub use backoff::Backoff;
pub use deadline::Deadline;
pub use driven::Driven;
pub use driver::{Driver, QueueSource, Wake};
pub(crate) use lifecycle::NO_ANSWER;
pub use lifecycle::{Effect, Lifecycle};
pub use reading::read_when_present;
pub use values::{add_to_counter, compare_matches, not_an_integer};
pub use wakeups::{Listener, Wakeups, until_present};
