//! Parts for writing a backend: the rules of the contract that are the same everywhere.

mod backoff;
mod deadline;
mod lifecycle;
mod reading;
mod values;

pub use backoff::Backoff;
pub use deadline::Deadline;
pub use lifecycle::{Effect, Lifecycle};
pub use reading::read_when_present;
pub use values::{add_to_counter, compare_matches, not_an_integer};
