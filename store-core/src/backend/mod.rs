//! Parts for writing a backend: the rules of the contract that are the same everywhere.

mod backoff;
mod deadline;
mod departure;
mod driver;
mod lifecycle;
mod nonce;
mod reading;
mod reconnection;
mod redial;
mod takers;
mod tls;
mod values;
mod wakeups;

pub use backoff::Backoff;
pub use deadline::Deadline;
pub use departure::Departure;
pub use driver::{Driven, Driver, batches};
pub use lifecycle::{Effect, Lifecycle};
pub use nonce::nonce;
pub use reading::read_when_present;
pub use reconnection::Reconnection;
pub use redial::Redial;
pub use takers::{QueueSource, Takers};
pub use tls::{TlsFiles, TlsPems};
pub use values::{add_to_counter, compare_matches, not_an_integer};
pub use wakeups::{Listener, Wakeups, until_present};
