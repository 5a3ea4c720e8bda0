//! Answers commands from another store: the *upstream*. Requests that can be merged are.

mod batcher;
mod connect;
mod fetches;
mod health;
mod operations;
mod prefixes;
mod request;
mod state;
mod takers;
mod tickets;
mod waits;

pub(super) use connect::connect;
pub(super) use fetches::NoRoom;
pub(super) use request::{Asker, Outcome, Request};
pub(super) use state::Upstream;
