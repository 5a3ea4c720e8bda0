//! Each send draws a ticket from its round's counter, and is stored under that number. So the server
//! finds senders that it does not know, with no listing.

mod handle;
mod outcomes;
mod retention;
mod sender;
mod server;
mod tickets;

pub use handle::FanIn;
pub use outcomes::{Contributions, Delivery, RoundResult};
