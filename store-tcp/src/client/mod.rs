//! The client. A handle's calls share one connection, the [`link`], in either of two protocols.

mod barrier;
mod c10d;
mod calls;
mod connection;
mod dial;
mod link;
mod native;
mod protocol;
mod server_calls;
mod socket;

pub use barrier::Barrier;
pub(crate) use dial::discover;
pub(crate) use protocol::{Client, FullStore, Protocol};
pub(crate) use server_calls::ServerCalls;

/// Gives both protocols' reply parsers any bytes. It panics if one misbehaves.
#[cfg(any(test, fuzzing))]
pub fn check_replies(input: &[u8]) {
    c10d::check_replies(input);
    native::check_replies(input);
}
