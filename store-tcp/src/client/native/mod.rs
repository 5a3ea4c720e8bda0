//! Our own protocol. All calls of a handle, waits too, share one connection, and each is sent again on
//! the next until it is answered.

mod calls;
mod driver;
mod leases;
mod session;

pub(super) use session::Session;
