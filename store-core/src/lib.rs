//! The vocabulary that every rankstore backend and caller shares.
//!
//! [`Store`] holds what works on every backend. Anything else is a [`Capability`], which a caller
//! asks for first. A [`Registry`] turns a [`StoreUrl`] into a store, and [`backend`] has the parts
//! that implementations have in common. This crate opens no connection.
//!
//! Applications depend on the `rankstore` crate, which re-exports this one.

pub mod backend;
mod call;
mod capability;
mod driven;
mod error;
mod ext;
mod info;
mod lease;
mod limits;
mod prefix;
mod reading;
mod registry;
mod remote;
mod store;
#[doc(hidden)]
pub mod text;
mod url;
mod values;
mod waiting;

pub use async_trait::async_trait;
pub use bytes::Bytes;

pub use capability::{
    Appending, Capability, KeyCounting, KeyDeletion, KeyListing, Leasing, PrefixDeletion, Queues,
};
pub use error::{Error, ErrorKind, Result};
pub use ext::StoreExt;
pub use info::StoreInfo;
pub use lease::{Lease, Leases};
pub use limits::Limits;
pub use prefix::PrefixStore;
pub use registry::Registry;
pub use store::Store;
#[cfg(fuzzing)]
pub use url::properties;
pub use url::{Endpoint, StoreUrl, parse_duration};
