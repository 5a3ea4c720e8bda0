//! Answers commands from another store: the *upstream*. Requests that can be merged are.

mod backend;
mod batcher;
mod fetches;
mod gathering;
mod hello;
mod merged;
mod operations;
mod prefixes;
mod quota;
mod source;
mod takers;
mod tickets;
mod usage;
mod waits;

pub(super) use backend::Upstream;
pub(super) use source::Source;
