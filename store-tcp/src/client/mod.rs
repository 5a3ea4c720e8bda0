//! The client. A handle's calls share one connection, the [`link`], in either of two protocols.

mod barrier;
mod blocking;
mod c10d;
mod calls;
mod credentials;
mod dial;
mod handshake;
mod link;
mod native;
mod probe;
mod protocol;
mod server_calls;
mod socket;
mod transport;

pub use barrier::Barrier;
pub use blocking::with_one_blocking_read;
pub(crate) use credentials::Credentials;
pub use dial::admit_this_machine;
pub(crate) use dial::discover;
pub(crate) use protocol::{Client, Protocol};
pub(crate) use server_calls::ServerCalls;
