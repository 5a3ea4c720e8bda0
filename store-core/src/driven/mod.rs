//! A whole store, from the plain operations of a service.

mod close_task;
mod driver;
mod handle;
mod sources;
mod store;

pub use driver::Driver;
pub use handle::{AsDriven, Driven};
pub use sources::{AppendSource, CountSource, DeleteSource, ListSource, PrefixDeleteSource};
