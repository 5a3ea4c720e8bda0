//! A round's sends are a [`Log`](crate::parts::Log), and a send's number there is its *ticket*. So the
//! server finds senders that it does not know, with no listing.

mod handle;
mod outcomes;
mod retention;
mod sender;
mod server;
mod tickets;

pub use handle::FanIn;
pub use outcomes::{Contributions, Delivery, RoundResult};
