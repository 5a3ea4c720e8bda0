//! The plain operations from which [`Driven`](super::Driven) makes a store.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use super::sources::{AppendSource, CountSource, DeleteSource, ListSource, PrefixDeleteSource};
#[cfg(doc)]
use crate::Store;
use crate::capability::{Extension, ExtensionRequest};
use crate::lease::LeaseSource;
use crate::waiting::QueueSource;
use crate::{Error, Result};

/// The plain operations that every service has. [`Driven`](super::Driven) checks their arguments against
/// the limits, and gives them deadlines. Any of the futures may be dropped.
///
/// Each capability is a further trait, with an `offer_` method here that gives `None` by default. So a
/// driver with only the required methods has no capability. To offer one, write its trait and return
/// `Some(self)`. The offers of the built-in capabilities are asked for once, when the store is made.
///
/// ```
#[doc = include_str!("empty_driver.rs.in")]
/// #[async_trait]
/// impl DeleteSource for Empty {
///     async fn delete(&self, _key: &str) -> Result<bool> {
///         Ok(false)
///     }
/// }
///
/// let store = Driven::in_memory(Empty, StoreInfo::new("empty://"));
/// assert_eq!(store.capabilities(), ["KeyDeletion"]);
/// ```
///
/// The same driver does not compile without that `impl`, so it cannot claim what it has not written:
///
/// ```compile_fail,E0277
#[doc = include_str!("empty_driver.rs.in")]
/// ```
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

    /// Gives the store [`Appending`](crate::Appending).
    fn offer_appending(self: Arc<Self>) -> Option<Arc<dyn AppendSource>> {
        None
    }

    /// Gives the store [`KeyDeletion`](crate::KeyDeletion).
    fn offer_deletion(self: Arc<Self>) -> Option<Arc<dyn DeleteSource>> {
        None
    }

    /// Gives the store [`KeyCounting`](crate::KeyCounting).
    fn offer_counting(self: Arc<Self>) -> Option<Arc<dyn CountSource>> {
        None
    }

    /// Gives the store [`KeyListing`](crate::KeyListing).
    fn offer_listing(self: Arc<Self>) -> Option<Arc<dyn ListSource>> {
        None
    }

    /// Gives the store [`PrefixDeletion`](crate::PrefixDeletion).
    fn offer_prefix_deletion(self: Arc<Self>) -> Option<Arc<dyn PrefixDeleteSource>> {
        None
    }

    /// Gives the store [`Queues`](crate::Queues).
    fn offer_queues(self: Arc<Self>) -> Option<Arc<dyn QueueSource>> {
        None
    }

    /// Gives the store [`Leasing`](crate::Leasing).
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
