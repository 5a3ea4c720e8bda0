use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;

use crate::call::fence::{self, Fence, fenced};
use crate::call::{Deadline, Effect, Lifecycle};
use crate::capability::{Extension, ExtensionRequest};
use crate::ext::borrowed;
use crate::lease::{HeldLeases, Lease, Leases};
use crate::{
    Appending, Error, ErrorKind, KeyCounting, KeyDeletion, KeyListing, Leasing, PrefixDeletion,
    Queues, Result, Store, StoreExt, StoreInfo, StoreUrl,
};

/// A namespace within another store: key `k` becomes `prefix/k`, as under PyTorch's `PrefixStore`.
///
/// It has the capabilities and extensions of the inner store, except that counting needs a store that can list.
///
/// ```
/// # use std::sync::Arc;
/// # use store_core::*;
/// # #[tokio::main] async fn main() -> Result<()> {
/// let store = Arc::new(store_hash::HashStore::new());
/// let job = PrefixStore::new("job-7", store.clone());
/// job.set("size", b"8").await?;
/// job.close().await?;
/// assert_eq!(store.get("job-7/size").await?, "8");
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct PrefixStore {
    /// With the separating slash.
    prefix: String,
    inner: Arc<dyn Store>,
    closes_inner: bool,
    life: Lifecycle,
    leases: HeldLeases,
    fence: Option<Arc<dyn Fence>>,
}

impl PrefixStore {
    /// Wraps `inner`. Closing the result leaves `inner` open.
    pub fn new(prefix: &str, inner: Arc<dyn Store>) -> Self {
        let info = inner.info().clone();
        let url = match info.url().parse::<StoreUrl>() {
            Ok(url) => url.with_prefix(prefix).to_string(),
            Err(_) => format!("{} under the prefix {prefix:?}", info.url()),
        };
        let prefix = format!("{prefix}/");
        let mut limits = info.limits().clone();
        limits.max_key_len = limits
            .max_key_len
            .map(|max| max.saturating_sub(prefix.len()));
        Self {
            prefix,
            inner,
            closes_inner: false,
            leases: HeldLeases::default(),
            fence: None,
            life: Lifecycle::new(info.with_url(url).with_limits(limits)),
        }
    }

    /// Wraps a store that nobody else holds, and so closes it too.
    pub(crate) fn owning(prefix: &str, inner: Arc<dyn Store>) -> Self {
        Self {
            closes_inner: true,
            ..Self::new(prefix, inner)
        }
    }

    /// Makes each call give its answer only if `fence` still holds after it.
    #[doc(hidden)]
    #[must_use]
    pub fn with_fence(mut self, fence: Arc<dyn Fence>) -> Self {
        self.fence = Some(fence);
        self
    }

    /// Makes pending and later calls fail with `cause`, and ends its leases.
    #[doc(hidden)]
    pub fn abort(&self, cause: Error) {
        self.life.abort(cause);
        drop(self.leases.release_all());
    }

    /// Checks the length here, so that an error has the sizes that the caller knows.
    fn full_key(&self, key: &str) -> Result<String> {
        self.info().limits().check_key(key)?;
        Ok([&self.prefix, key].concat())
    }

    fn full_keys(&self, keys: &[&str]) -> Result<Vec<String>> {
        keys.iter().map(|key| self.full_key(key)).collect()
    }

    fn own_keys<'a>(&self, full_keys: &'a [String]) -> impl Iterator<Item = &'a str> {
        full_keys
            .iter()
            .filter_map(|key| key.strip_prefix(&self.prefix))
    }

    fn own_leases(&self, leases: &Leases) -> Leases {
        leases.renamed(|name| name.strip_prefix(&self.prefix).unwrap_or(name).to_owned())
    }

    fn with_own_keys(&self, error: Error) -> Error {
        let missing: Vec<_> = self.own_keys(error.missing_keys()).collect();
        error.clone().with_missing_keys(&missing)
    }

    fn run<T>(
        &self,
        effect: Effect,
        timeout: Duration,
        call: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        let call = match &self.fence {
            None => call.left_future(),
            // Boxed, so that it does not enlarge the calls of a store without one.
            Some(fence) => Box::pin(fenced(&**fence, effect, timeout, call)).right_future(),
        };
        self.life.until_closed(effect, call)
    }

    async fn wait<T>(&self, timeout: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.run(Effect::Read, timeout, call).await;
        outcome.map_err(|error| self.with_own_keys(error))
    }

    fn read<T>(&self, call: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
        self.wait(self.info().timeout(), call)
    }

    fn write<T>(&self, call: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
        self.run(Effect::Write, self.info().timeout(), call)
    }

    /// As [`wait`](Self::wait), but an item is withheld only if the namespace is out of use. A pop that
    /// `close` interrupts loses no item, so it counts as a read.
    async fn pop<T>(
        &self,
        queue: &str,
        timeout: Duration,
        pop: impl Future<Output = Result<T>>,
        item_of: fn(&T) -> Option<&Bytes>,
    ) -> Result<T> {
        let deadline = Deadline::after(timeout);
        let popping = async {
            let outcome = pop.await;
            let Some(fence) = &self.fence else {
                return outcome;
            };
            let Some(item) = outcome.as_ref().ok().and_then(item_of) else {
                let answer = std::future::ready(outcome);
                return fenced(&**fence, Effect::Read, deadline.remaining(), answer).await;
            };
            let mut popped = Popped {
                store: Arc::clone(&self.inner),
                queue: self.full_key(queue)?,
                item: Some(item.clone()),
                life: &self.life,
            };
            let checked = fence::check(&**fence, Effect::Read, deadline).await;
            popped.item = None;
            match checked {
                Err(ended) if ended.kind() == ErrorKind::Aborted => Err(ended),
                _ => outcome,
            }
        };
        let outcome = self.life.until_closed(Effect::Read, popping).await;
        outcome.map_err(|error| self.with_own_keys(error))
    }
}

/// An item that goes back to its queue if its pop is dropped while the fence is checked.
struct Popped<'a> {
    store: Arc<dyn Store>,
    queue: String,
    item: Option<Bytes>,
    life: &'a Lifecycle,
}

impl Drop for Popped<'_> {
    fn drop(&mut self) {
        let item = self.item.take().filter(|_| !self.life.is_aborted());
        let (Some(item), Ok(runtime)) = (item, tokio::runtime::Handle::try_current()) else {
            return;
        };
        let (store, queue) = (Arc::clone(&self.store), std::mem::take(&mut self.queue));
        runtime.spawn(async move {
            if let Some(queues) = store.as_queues()
                && let Err(error) = queues.queue_push(&queue, &item).await
            {
                tracing::warn!("cannot return an item to the queue {queue:?}: {error}");
            }
        });
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)] // A default would silently stand in for a forgotten forward.
impl Store for PrefixStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.write(async { self.inner.set(&self.full_key(key)?, value).await })
            .await
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        self.read(async { self.inner.try_get(&self.full_key(key)?).await })
            .await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.write(async { self.inner.add(&self.full_key(key)?, delta).await })
            .await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        self.write(async {
            let key = self.full_key(key)?;
            self.inner.compare_set(&key, expected, desired).await
        })
        .await
    }

    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        self.wait(timeout, async {
            let keys = self.full_keys(keys)?;
            self.inner.wait_for(&borrowed(&keys), timeout).await
        })
        .await
    }

    async fn close(&self) -> Result<()> {
        self.life.close();
        // The inner store has the same leases, and so keeps to one deadline.
        if self.closes_inner {
            return self.inner.close().await;
        }
        self.leases.release_all().await;
        Ok(())
    }

    fn info(&self) -> &StoreInfo {
        self.life.info()
    }

    async fn check(&self, keys: &[&str]) -> Result<bool> {
        self.read(async { self.inner.check(&borrowed(&self.full_keys(keys)?)).await })
            .await
    }

    async fn multi_get_for(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Bytes>> {
        self.wait(timeout, async {
            let keys = self.full_keys(keys)?;
            self.inner.multi_get_for(&borrowed(&keys), timeout).await
        })
        .await
    }

    async fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        self.write(async {
            let (keys, values): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
            let keys = self.full_keys(&keys)?;
            let pairs: Vec<_> = borrowed(&keys).into_iter().zip(values).collect();
            self.inner.multi_set(&pairs).await
        })
        .await
    }

    fn as_key_counting(&self) -> Option<&dyn KeyCounting> {
        self.inner.as_key_listing().and(Some(self))
    }

    fn as_key_deletion(&self) -> Option<&dyn KeyDeletion> {
        self.inner.as_key_deletion().and(Some(self))
    }

    fn as_key_listing(&self) -> Option<&dyn KeyListing> {
        self.inner.as_key_listing().and(Some(self))
    }

    fn as_appending(&self) -> Option<&dyn Appending> {
        self.inner.as_appending().and(Some(self))
    }

    fn as_queues(&self) -> Option<&dyn Queues> {
        self.inner.as_queues().and(Some(self))
    }

    fn as_prefix_deletion(&self) -> Option<&dyn PrefixDeletion> {
        self.inner.as_prefix_deletion().and(Some(self))
    }

    fn as_leasing(&self) -> Option<&dyn Leasing> {
        self.inner.as_leasing().and(Some(self))
    }

    fn find_extension(&self, request: &ExtensionRequest) -> Option<Extension> {
        let request = request.with_prefix(&self.prefix).with_lifecycle(&self.life);
        self.inner
            .find_extension(&request.with_fence(self.fence.clone()))
    }

    fn inner(&self) -> Option<&dyn Store> {
        Some(&*self.inner)
    }
}

#[async_trait]
impl KeyCounting for PrefixStore {
    async fn num_keys(&self) -> Result<u64> {
        self.count_keys("").await
    }
}

#[async_trait]
impl KeyDeletion for PrefixStore {
    async fn delete_key(&self, key: &str) -> Result<bool> {
        let inner = self.inner.capability::<dyn KeyDeletion>()?;
        self.write(async { inner.delete_key(&self.full_key(key)?).await })
            .await
    }
}

#[async_trait]
impl KeyListing for PrefixStore {
    async fn list_keys(&self, prefix: &str) -> Result<Vec<String>> {
        let inner = self.inner.capability::<dyn KeyListing>()?;
        let prefix = [&self.prefix, prefix].concat();
        let keys = self.read(inner.list_keys(&prefix)).await?;
        Ok(self.own_keys(&keys).map(str::to_owned).collect())
    }

    async fn count_keys(&self, prefix: &str) -> Result<u64> {
        let inner = self.inner.capability::<dyn KeyListing>()?;
        self.read(inner.count_keys(&[&self.prefix, prefix].concat()))
            .await
    }
}

#[async_trait]
impl PrefixDeletion for PrefixStore {
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let inner = self.inner.capability::<dyn PrefixDeletion>()?;
        self.write(async { inner.delete_prefix(&self.full_key(prefix)?).await })
            .await
    }
}

#[async_trait]
impl Appending for PrefixStore {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let inner = self.inner.capability::<dyn Appending>()?;
        self.write(async { inner.append(&self.full_key(key)?, bytes).await })
            .await
    }
}

#[async_trait]
impl Queues for PrefixStore {
    async fn queue_push(&self, queue: &str, item: &[u8]) -> Result<()> {
        let inner = self.inner.capability::<dyn Queues>()?;
        self.write(async { inner.queue_push(&self.full_key(queue)?, item).await })
            .await
    }

    async fn queue_pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        let inner = self.inner.capability::<dyn Queues>()?;
        let pop = async { inner.queue_pop_for(&self.full_key(queue)?, timeout).await };
        self.pop(queue, timeout, pop, |item| Some(item)).await
    }

    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let inner = self.inner.capability::<dyn Queues>()?;
        let pop = async { inner.queue_try_pop(&self.full_key(queue)?).await };
        self.pop(queue, self.info().timeout(), pop, Option::as_ref)
            .await
    }

    async fn queue_len(&self, queue: &str) -> Result<u64> {
        let inner = self.inner.capability::<dyn Queues>()?;
        self.read(async { inner.queue_len(&self.full_key(queue)?).await })
            .await
    }
}

#[async_trait]
impl Leasing for PrefixStore {
    async fn acquire_lease(
        &self,
        name: &str,
        value: &[u8],
        ttl: Duration,
    ) -> Result<Option<Lease>> {
        let inner = self.inner.capability::<dyn Leasing>()?;
        let lease = self
            .read(async { inner.acquire_lease(&self.full_key(name)?, value, ttl).await })
            .await?;
        Ok(lease.inspect(|lease| self.leases.add(lease)))
    }

    async fn leases(&self, prefix: &str) -> Result<Leases> {
        let inner = self.inner.capability::<dyn Leasing>()?;
        let leases = self
            .read(async { inner.leases(&self.full_key(prefix)?).await })
            .await?;
        Ok(self.own_leases(&leases))
    }

    async fn leases_changed(&self, seen: &Leases, timeout: Duration) -> Result<Leases> {
        let inner = self.inner.capability::<dyn Leasing>()?;
        let watching = async {
            self.info().limits().check_key(seen.prefix())?;
            let seen = seen.renamed(|name| [&self.prefix, name].concat());
            inner.leases_changed(&seen, timeout).await
        };
        Ok(self.own_leases(&self.wait(timeout, watching).await?))
    }
}
