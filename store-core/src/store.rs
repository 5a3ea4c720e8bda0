use std::any::Any;
use std::fmt::Debug;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use crate::call::{Deadline, Effect, overdue};
use crate::capability::{Extension, ExtensionRequest};
use crate::reading::read_when_present;
use crate::{
    Appending, KeyCounting, KeyDeletion, KeyListing, PrefixDeletion, Queues, Result, StoreInfo,
};

/// A handle on a key-value store that the processes of a job share.
///
/// Every method here works on every backend. [`StoreExt`](crate::StoreExt) adds conveniences such
/// as `get`, and `capability` for what only some backends can do.
///
/// # What holds for every call
///
/// - Keys are any text, taken literally. Values are any bytes, and an empty value is not a missing
///   key. Past the [`Limits`](crate::Limits) a call fails at once, and the handle stays usable.
/// - Operations on one key are linearizable. Calls on several keys are not snapshots.
/// - A call ends by its deadline, plus at most one second to cancel and diagnose. The deadline is
///   [`StoreInfo::timeout`] unless the method takes one.
/// - Nothing is applied twice. A write whose fate the handle cannot tell fails with
///   [`Error::outcome_unknown`](crate::Error::outcome_unknown).
/// - Tasks share a handle freely, and one that waits holds up no other. No call blocks the runtime.
///
/// # Cancel safety
///
/// Any future may be dropped at any point. The handle stays usable and no waiter is left behind. A
/// dropped read or wait has no effect. A dropped write is applied at most once, possibly later. A
/// future that is kept but no longer polled holds up no other call.
#[async_trait]
pub trait Store: Any + Debug + Send + Sync {
    /// Stores `value` under `key` and wakes those who wait for it. Once this returns `Ok`, every
    /// handle sees the value.
    ///
    /// Cancel safety: if dropped, the write is applied at most once.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.set("address/0", b"10.0.0.1:5000").await?;
    /// assert_eq!(store.get("address/0").await?, "10.0.0.1:5000");
    /// # Ok(()) }
    /// ```
    async fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// Reads `key` without waiting for it.
    ///
    /// Cancel safety: if dropped, it has no effect.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// assert_eq!(store.try_get("flag").await?, None);
    /// store.set("flag", b"").await?;
    /// assert_eq!(store.try_get("flag").await?, Some(Bytes::new()));
    /// # Ok(()) }
    /// ```
    async fn try_get(&self, key: &str) -> Result<Option<Bytes>>;

    /// Adds `delta` to the counter at `key`, atomically, and returns the sum.
    ///
    /// The counter is the ordinary value, in decimal ASCII, and a missing key counts as 0. Any
    /// other value, or a sum outside `i64`, fails as
    /// [`NotAnInteger`](crate::ErrorKind::NotAnInteger) and changes nothing. PyTorch's protocol
    /// forces `tcp://` to deviate: it reads `12abc` as 12, and wraps on overflow.
    ///
    /// Cancel safety: if dropped, `delta` is added at most once.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// assert_eq!(store.add("arrived", 2).await?, 2);
    /// assert_eq!(store.add("arrived", 3).await?, 5);
    /// assert_eq!(store.get("arrived").await?, "5");
    /// # Ok(()) }
    /// ```
    async fn add(&self, key: &str, delta: i64) -> Result<i64>;

    /// Stores `desired` if the value equals `expected`, atomically. An empty `expected` also
    /// matches a missing key.
    ///
    /// Returns the value after the call, or `None` if the key is still missing. A call that does
    /// not match creates nothing and wakes nobody. To learn whether you won a race, make `desired`
    /// unique to you and compare it with the result.
    ///
    /// Cancel safety: if dropped, the write is applied at most once.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// assert_eq!(store.compare_set("leader", b"rank 9", b"rank 3").await?, None);
    /// assert_eq!(store.compare_set("leader", b"", b"rank 3").await?.unwrap(), "rank 3");
    /// assert_eq!(store.compare_set("leader", b"", b"rank 4").await?.unwrap(), "rank 3");
    /// # Ok(()) }
    /// ```
    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>>;

    /// Waits until all of `keys` exist.
    ///
    /// The wait ends once they all exist and stay. It may end if each existed at some moment, and
    /// never ends for a key that never existed. A `timeout` of zero looks once, and
    /// [`Duration::MAX`] means no deadline. A timeout has the keys not confirmed present in
    /// [`Error::missing_keys`](crate::Error::missing_keys).
    ///
    /// Cancel safety: if dropped, it has no effect and its waiter is removed.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.set("a", b"1").await?;
    /// let error = store.wait_for(&["a", "b"], std::time::Duration::ZERO).await.unwrap_err();
    /// assert_eq!(error.missing_keys(), ["b"]);
    /// # Ok(()) }
    /// ```
    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()>;

    /// Leaves the store in order. Pending and later calls on this handle fail as
    /// [`Closed`](crate::ErrorKind::Closed), and other handles go on. It can be repeated.
    ///
    /// Dropping a handle never blocks, and leaves what it can in the background. A handle that
    /// hosts a server should be closed, because this call keeps serving until its peers are done.
    ///
    /// Cancel safety: once polled, the handle is closed. Call again to wait for the rest.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.close().await?;
    /// assert_eq!(store.set("k", b"v").await.unwrap_err().kind(), ErrorKind::Closed);
    /// # Ok(()) }
    /// ```
    async fn close(&self) -> Result<()>;

    /// The handle's URL, default timeout and limits.
    fn info(&self) -> &StoreInfo;

    /// Whether all of `keys` exist, without waiting. It is true of no keys.
    ///
    /// Cancel safety: if dropped, it has no effect.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.set("a", b"1").await?;
    /// assert!(store.check(&["a"]).await?);
    /// assert!(!store.check(&["a", "b"]).await?);
    /// # Ok(()) }
    /// ```
    async fn check(&self, keys: &[&str]) -> Result<bool> {
        self.info().limits().check_keys(keys)?;
        let deadline = Deadline::for_call(self.info().timeout());
        let checked = deadline.run(async {
            for key in keys {
                if self.try_get(key).await?.is_none() {
                    return Ok(false);
                }
            }
            Ok(true)
        });
        let checked = checked.await;
        checked
            .unwrap_or_else(|| Err(overdue(&deadline, Effect::Read).with_store(self.info().url())))
    }

    /// Waits for all of `keys` as [`wait_for`](Self::wait_for) does, and returns their values in
    /// the same order.
    ///
    /// Cancel safety: if dropped, it has no effect and its waiter is removed.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.multi_set(&[("a", b"1"), ("b", b"2")]).await?;
    /// let values = store.multi_get_for(&["b", "a"], std::time::Duration::MAX).await?;
    /// assert_eq!(values, ["2", "1"]);
    /// # Ok(()) }
    /// ```
    async fn multi_get_for(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Bytes>> {
        read_when_present(self, keys, timeout, |keys| async move {
            let mut values = Vec::with_capacity(keys.len());
            for key in keys {
                values.push(self.try_get(key).await?);
            }
            Ok(values)
        })
        .await
    }

    /// Sets each pair, and the last of a repeated key wins. It is not atomic: others may see any
    /// of the pairs before the rest. If any pair is past the limits, none is written.
    ///
    /// Cancel safety: if dropped, or on an error, each pair is written at most once.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.multi_set(&[("k", b"old"), ("k", b"new")]).await?;
    /// assert_eq!(store.get("k").await?, "new");
    /// # Ok(()) }
    /// ```
    async fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        self.info().limits().check_pairs(pairs)?;
        let deadline = Deadline::for_call(self.info().timeout());
        let written = deadline.run(async {
            for (index, (key, value)) in pairs.iter().enumerate() {
                match self.set(key, value).await {
                    Err(error) if index > 0 => return Err(error.with_unknown_outcome()),
                    outcome => outcome?,
                }
            }
            Ok(())
        });
        let written = written.await;
        written
            .unwrap_or_else(|| Err(overdue(&deadline, Effect::Write).with_store(self.info().url())))
    }

    /// This store as [`KeyCounting`], if it can count.
    fn as_key_counting(&self) -> Option<&dyn KeyCounting> {
        None
    }

    /// This store as [`KeyDeletion`], if it can delete.
    fn as_key_deletion(&self) -> Option<&dyn KeyDeletion> {
        None
    }

    /// This store as [`KeyListing`], if it can list.
    fn as_key_listing(&self) -> Option<&dyn KeyListing> {
        None
    }

    /// This store as [`Appending`], if it can append.
    fn as_appending(&self) -> Option<&dyn Appending> {
        None
    }

    /// This store as [`Queues`], if it has queues.
    fn as_queues(&self) -> Option<&dyn Queues> {
        None
    }

    /// This store as [`PrefixDeletion`], if it can delete by prefix.
    fn as_prefix_deletion(&self) -> Option<&dyn PrefixDeletion> {
        None
    }

    /// This store as [`Leasing`](crate::Leasing), if it has leases.
    fn as_leasing(&self) -> Option<&dyn crate::Leasing> {
        None
    }

    /// Answers [`StoreExt::extension`](crate::StoreExt::extension). A backend uses
    /// [`ExtensionRequest::offer`], and a wrapper passes the request on to its inner store.
    ///
    /// By default there are none, so a wrapper that does not know of extensions hides them.
    fn find_extension(&self, request: &ExtensionRequest) -> Option<Extension> {
        let _ = request;
        None
    }

    /// The store that this one wraps, if it is a wrapper.
    fn inner(&self) -> Option<&dyn Store> {
        None
    }
}

impl dyn Store {
    /// This store as a `T`, if that is exactly its type.
    pub fn downcast_ref<T: Store>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }

    /// The first `T` at or beneath this store. Calls on it bypass the wrappers above it, and so
    /// any prefix.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use store_core::{PrefixStore, Store};
    /// # use store_hash::HashStore;
    /// let store: Arc<dyn Store> = Arc::new(PrefixStore::new("job", Arc::new(HashStore::new())));
    /// assert!(store.downcast_ref::<HashStore>().is_none());
    /// assert!(store.backend::<HashStore>().is_some());
    /// ```
    pub fn backend<T: Store>(&self) -> Option<&T> {
        std::iter::successors(Some(self), |store| store.inner()).find_map(Self::downcast_ref)
    }
}
