//! The vocabulary that every rankstore backend and caller shares.
//!
//! [`Store`] holds what works on every backend. Anything else is a [`Capability`], which a caller
//! asks for first. A [`Registry`] turns a [`StoreUrl`] into a store, and [`backend`] has the parts
//! that implementations have in common. This crate opens no connection.
//!
//! Applications depend on the `rankstore` crate, which re-exports this one.

pub mod backend;
mod capability;
mod error;
mod ext;
mod handle;
mod info;
#[doc(hidden)]
pub mod internal;
mod lease;
mod prefix;
mod registry;
mod remote;
mod store;
mod url;
mod waiting;

pub use async_trait::async_trait;
pub use bytes::Bytes;

pub use capability::{
    Appending, Capability, KeyCounting, KeyDeletion, KeyListing, Leasing, PrefixDeletion, Queues,
};
pub use error::{Error, ErrorKind, Result};
pub use ext::StoreExt;
pub use handle::Limits;
pub use info::StoreInfo;
pub use lease::{Lease, Leases};
pub use prefix::PrefixStore;
pub use registry::Registry;
pub use store::Store;
#[cfg(fuzzing)]
pub use url::properties;
pub use url::{Endpoint, StoreUrl, parse_duration};
