//! The plain operations from which [`Driven`](super::Driven) makes a store.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

#[cfg(doc)]
use crate::Store;
use crate::capability::{Extension, ExtensionRequest};
use crate::lease::LeaseSource;
use crate::{
    Appending, Capability, Error, ErrorKind, KeyCounting, KeyDeletion, KeyListing, Result,
};

/// The plain operations of a service. [`Driven`](super::Driven) checks their arguments against the
/// limits, and gives them deadlines. Any of the futures may be dropped.
#[async_trait]
pub trait Driver: Send + Sync + 'static {
    /// The value of each key.
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>>;

    /// Whether each key exists.
    async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>>;

    /// Ends when each key has been seen present.
    async fn until_present(&self, keys: &[&str]) -> Result<()>;

    /// As [`Store::multi_set`].
    async fn write(&self, pairs: &[(&str, &[u8])]) -> Result<()>;

    /// As [`Store::add`].
    async fn add(&self, key: &str, delta: i64) -> Result<i64>;

    /// As [`Store::compare_set`].
    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>>;

    /// Whether all of `keys` exist. Override it if that costs less than [`presence`](Self::presence).
    async fn all_present(&self, keys: &[&str]) -> Result<bool> {
        Ok(!self.presence(keys).await?.contains(&false))
    }

    /// The trait names of the capabilities whose operations it has, queues and leases apart. The default is these
    /// four, and never grows: a driver that has [`delete_prefix`](Self::delete_prefix) must name it.
    fn offered(&self) -> &[&str] {
        &[
            <dyn Appending>::NAME,
            <dyn KeyDeletion>::NAME,
            <dyn KeyCounting>::NAME,
            <dyn KeyListing>::NAME,
        ]
    }

    /// As [`Appending::append`]. It must check the length of the result itself.
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let _ = (key, bytes);
        Err(unwritten("append"))
    }

    /// As [`KeyDeletion::delete_key`].
    async fn delete(&self, key: &str) -> Result<bool> {
        let _ = key;
        Err(unwritten("delete"))
    }

    /// As [`KeyCounting::num_keys`].
    async fn count(&self) -> Result<u64> {
        Err(unwritten("count"))
    }

    /// As [`KeyListing::list_keys`].
    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let _ = prefix;
        Err(unwritten("list"))
    }

    /// As [`KeyListing::count_keys`]. Override it if that costs less than [`list`](Self::list).
    async fn count_prefix(&self, prefix: &str) -> Result<u64> {
        Ok(self.list(prefix).await?.len() as u64)
    }

    /// As [`PrefixDeletion::delete_prefix`](crate::PrefixDeletion::delete_prefix).
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let _ = prefix;
        Err(unwritten("delete_prefix"))
    }

    /// Its lease operations, if it has them. The store then has [`Leasing`](crate::Leasing).
    fn offer_leases(self: Arc<Self>) -> Option<Arc<dyn LeaseSource>> {
        None
    }

    /// As [`Store::find_extension`].
    fn offer_extension(self: Arc<Self>, request: &ExtensionRequest) -> Option<Extension> {
        let _ = request;
        None
    }

    /// Tidies up and closes the connections, within a deadline of its own. It is the last call, and
    /// gives what [`Store::close`] returns.
    async fn leave(&self) -> Result<()>;

    /// Adds what the driver knows about the cause of a failed call.
    fn explain(&self, error: Error) -> Error {
        error
    }
}

fn unwritten(operation: &str) -> Error {
    let message =
        format!("the driver has no {operation}, so Driver::offered must leave that capability out");
    Error::new(ErrorKind::Unsupported, message)
}
