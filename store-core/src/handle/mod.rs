//! What every handle does: closing, deadlines, limits, and a whole store from a driver.

mod close_task;
mod deadline;
mod driven;
mod driver;
pub(crate) mod fence;
mod lifecycle;
mod limits;
mod race;
mod reading;
mod values;

pub(crate) use close_task::CloseTask;
pub use deadline::Deadline;
pub use driven::Driven;
pub use driver::Driver;
pub(crate) use lifecycle::OpenHandle;
pub(crate) use lifecycle::overdue;
pub use lifecycle::{Effect, Lifecycle};
pub use limits::Limits;
pub use reading::read_when_present;
pub use values::{add_to_counter, compare_matches, not_an_integer};
