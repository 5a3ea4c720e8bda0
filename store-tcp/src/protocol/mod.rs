//! What goes over a connection, without I/O. Each begins in PyTorch's protocol, [`c10d`], and may
//! switch to [`native`] if the server's [`Hello`] offers that.

pub(crate) mod c10d;
mod counter;
mod fields;
mod hello;
mod limits;
pub(crate) mod names;
pub(crate) mod native;

pub(crate) use counter::parse_counter;
pub(crate) use fields::Fields;
pub(crate) use hello::{Dialect, HELLO_KEY, Hello, OpcodeSet};
pub(crate) use limits::WireLimits;

/// What clients put before every key of their caller's.
pub(crate) const KEY_PREFIX: &str = "/";
/// The counter that each rank adds to once.
pub(crate) const JOIN_KEY: &[u8] = b"init/";
