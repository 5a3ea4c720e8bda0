//! The plain operations from which [`Driven`](super::Driven) makes a store.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

#[cfg(doc)]
use crate::{Appending, KeyCounting, KeyDeletion, KeyListing, Store};
use crate::{Error, Result};

/// The plain operations of a service that can count, delete, list and append.
/// [`Driven`](super::Driven) checks their arguments against the limits, and gives them deadlines. Any
/// of the futures may be dropped.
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

    /// As [`Appending::append`]. It must check the length of the result itself.
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()>;

    /// As [`KeyDeletion::delete_key`].
    async fn delete(&self, key: &str) -> Result<bool>;

    /// As [`KeyCounting::num_keys`].
    async fn count(&self) -> Result<u64>;

    /// As [`KeyListing::list_keys`].
    async fn list(&self, prefix: &str) -> Result<Vec<String>>;

    /// Tidies up and closes the connections, within a deadline of its own. It is the last call, and
    /// gives what [`Store::close`] returns.
    async fn leave(&self) -> Result<()>;

    /// Adds what the driver knows about the cause of a failed call.
    fn explain(&self, error: Error) -> Error {
        error
    }
}

/// The plain queue operations of a [`Driver`] that has queues. None needs a deadline.
pub trait QueueSource: Send + Sync + 'static {
    /// Adds an item at the back.
    fn push(&self, queue: &str, item: &[u8]) -> impl Future<Output = Result<()>> + Send;

    /// Takes the front item. The future is never dropped early, so one that may be held up for
    /// long should give up with a timeout of known outcome. It is then repeated if a caller is left.
    fn pop(&self, queue: &str) -> impl Future<Output = Result<Option<Bytes>>> + Send;

    /// The number of items in the store.
    fn len(&self, queue: &str) -> impl Future<Output = Result<u64>> + Send;

    /// Ends when the queue probably has an item, at once if it has one now. It takes nothing.
    fn until_item(self: &Arc<Self>, queue: &str) -> impl Future<Output = Result<Wake>> + Send;
}

/// What ends [`QueueSource::until_item`]. The default suits a store that wakes all of a queue's takers.
#[derive(Default)]
pub struct Wake(Option<Box<dyn FnOnce() + Send>>);

impl Wake {
    /// For a store that wakes one taker for each item. `on_use` is called once a pop has followed. If it
    /// is dropped instead, the store should wake another.
    pub fn exclusive(on_use: impl FnOnce() + Send + 'static) -> Self {
        Self(Some(Box::new(on_use)))
    }

    pub(crate) fn used(self) {
        if let Some(on_use) = self.0 {
            on_use();
        }
    }
}

impl std::fmt::Debug for Wake {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Wake").finish_non_exhaustive()
    }
}
