//! Leases. A backend has their plain operations, as a [`LeaseSource`], and the rest is here.

mod connections;
mod holding;
mod leaser;
mod renewal;
mod snapshot;
mod source;
mod thread;

pub(crate) use holding::HeldLeases;
pub use holding::Lease;
pub(crate) use leaser::Leaser;
pub use snapshot::Leases;
pub use source::{LeaseClaim, LeaseSource};
