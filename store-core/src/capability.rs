use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use crate::{Result, Store};

/// An optional ability of a store, as the `dyn` form of its trait. Ask for one with
/// [`StoreExt::capability`](crate::StoreExt::capability).
///
/// Capabilities are fixed when a store is opened, and one that is handed out works.
pub trait Capability: sealed::Sealed {
    /// The trait's name.
    const NAME: &'static str;

    /// `store` as this capability, if it has it.
    fn of<S: Store + ?Sized>(store: &S) -> Option<&Self>;
}

/// Each capability has an accessor on [`Store`], so only this crate can add one.
mod sealed {
    pub trait Sealed {}
}

macro_rules! capabilities {
    ($($name:ident => $accessor:ident),* $(,)?) => {
        $(impl sealed::Sealed for dyn $name {}

        impl Capability for dyn $name {
            const NAME: &'static str = stringify!($name);

            fn of<S: Store + ?Sized>(store: &S) -> Option<&Self> {
                store.$accessor()
            }
        })*

        pub(crate) fn names_of<S: Store + ?Sized>(store: &S) -> Vec<&'static str> {
            let names = [$(store.$accessor().map(|_| <dyn $name>::NAME)),*];
            names.into_iter().flatten().collect()
        }
    };
}

capabilities! {
    KeyCounting => as_key_counting,
    KeyDeletion => as_key_deletion,
    KeyListing => as_key_listing,
    Appending => as_appending,
    Queues => as_queues,
}

/// A store that can count its keys.
#[async_trait]
pub trait KeyCounting: Store {
    /// The number of the caller's keys: no queues, no bookkeeping and no other namespace. It is
    /// not a snapshot.
    ///
    /// Cancel safety: if dropped, it has no effect.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.set("k", b"v").await?;
    /// assert_eq!(store.capability::<dyn KeyCounting>()?.num_keys().await?, 1);
    /// # Ok(()) }
    /// ```
    async fn num_keys(&self) -> Result<u64>;
}

/// A store that can delete keys.
#[async_trait]
pub trait KeyDeletion: Store {
    /// Removes `key`, and says whether it existed.
    ///
    /// Cancel safety: if dropped, the key is removed at most once.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.set("stale", b"v").await?;
    /// let deletion = store.capability::<dyn KeyDeletion>()?;
    /// assert!(deletion.delete_key("stale").await?);
    /// assert!(!deletion.delete_key("stale").await?);
    /// # Ok(()) }
    /// ```
    async fn delete_key(&self, key: &str) -> Result<bool>;
}

/// A store that can list its keys.
#[async_trait]
pub trait KeyListing: Store {
    /// The caller's keys that start with `prefix`, whole, sorted by their bytes. The prefix is
    /// taken literally. The list is not a snapshot.
    ///
    /// Cancel safety: if dropped, it has no effect.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.multi_set(&[("rank/1", b""), ("rank/0", b""), ("size", b"2")]).await?;
    /// let keys = store.capability::<dyn KeyListing>()?.list_keys("rank/").await?;
    /// assert_eq!(keys, ["rank/0", "rank/1"]);
    /// # Ok(()) }
    /// ```
    async fn list_keys(&self, prefix: &str) -> Result<Vec<String>>;
}

/// A store that can extend a value.
#[async_trait]
pub trait Appending: Store {
    /// Adds `bytes` to the end of the value, atomically. A missing key is created, even by no
    /// bytes.
    ///
    /// Cancel safety: if dropped, the bytes are appended at most once.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.set("log", b"ab").await?;
    /// store.capability::<dyn Appending>()?.append("log", b"ab").await?;
    /// assert_eq!(store.get("log").await?, "abab");
    /// # Ok(()) }
    /// ```
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()>;
}

/// A store with first-in, first-out queues that give each item to at most one taker.
///
/// Queues are not keys: they are neither counted nor listed. What happens to one name used as both
/// is unspecified.
///
/// # Cancel safety
///
/// A pop that is dropped while it waits takes nothing, and another taker is woken in its place. An
/// item that was already on its way goes to this handle's next pop, or is pushed back by
/// [`close`](Store::close). A dropped push is applied at most once.
///
/// ```
/// # use store_core::*;
/// # #[tokio::main] async fn main() -> Result<()> {
/// # let store = store_hash::HashStore::new();
/// let queues = store.capability::<dyn Queues>()?;
/// queues.queue_push("work", b"first").await?;
/// queues.queue_push("work", b"second").await?;
/// assert_eq!(queues.queue_len("work").await?, 2);
/// assert_eq!(queues.queue_pop("work").await?, "first");
/// assert_eq!(queues.queue_try_pop("work").await?.unwrap(), "second");
/// assert_eq!(queues.queue_try_pop("work").await?, None);
/// # Ok(()) }
/// ```
#[async_trait]
pub trait Queues: Store {
    /// Adds `item` at the back, and wakes one taker.
    async fn queue_push(&self, queue: &str, item: &[u8]) -> Result<()>;

    /// Takes the front item, waiting up to `timeout` for one. A timeout has the queue's name as
    /// its missing key.
    async fn queue_pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes>;

    /// Takes the front item, if there is one.
    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>>;

    /// The number of items. A queue that was never pushed to is empty.
    async fn queue_len(&self, queue: &str) -> Result<u64>;

    /// [`queue_pop_for`](Self::queue_pop_for) with the handle's timeout.
    async fn queue_pop(&self, queue: &str) -> Result<Bytes> {
        self.queue_pop_for(queue, self.info().timeout()).await
    }
}
