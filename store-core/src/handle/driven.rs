//! A whole [`Store`] from the plain operations of a service.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use super::{CloseTask, Driver, Effect, Lifecycle, OpenHandle, read_when_present};
use crate::capability::{Extension, ExtensionRequest};
use crate::lease::{Lease, Leaser, Leases};
use crate::waiting::{Pops, QueueSource};
use crate::{
    Appending, Capability, Error, KeyCounting, KeyDeletion, KeyListing, Leasing, PrefixDeletion,
    Queues, Result, Store, StoreInfo,
};

/// The [`Store`] that a [`Driver`] makes.
pub struct Driven<D: Driver> {
    driver: Arc<D>,
    life: Lifecycle,
    open: Arc<OpenHandle>,
    pops: Pops<D>,
    leaser: Option<Leaser>,
    /// Chosen at construction, since only there is it known whether `D` is a [`QueueSource`].
    as_queues: fn(&Self) -> Option<&dyn Queues>,
    /// A store in memory has none.
    close_task: Option<CloseTask>,
}

impl<D: Driver> Driven<D> {
    /// A store without queues. It must be called within a tokio runtime.
    pub fn new(driver: D, info: StoreInfo) -> Self {
        Self::in_memory(driver, info).leaving_after(async { Ok(()) }, pending())
    }

    /// A store that has queues too. It must be called within a tokio runtime.
    pub fn with_queues(driver: D, info: StoreInfo) -> Self
    where
        D: QueueSource,
    {
        let mut store = Self::in_memory(driver, info.clone());
        store.as_queues = |store| Some(store);
        let (pops, watched, life) = (store.pops.clone(), store.pops.clone(), store.life.share());
        let stuck = async move {
            life.closed().await;
            watched.until_stuck(life.info()).await
        };
        store.leaving_after(async move { pops.push_back(&info).await }, stuck)
    }

    /// A store without queues, whose driver waits only in [`until_present`](Driver::until_present) and
    /// has nothing to close. It needs no runtime, and never calls [`leave`](Driver::leave).
    pub fn in_memory(driver: D, info: StoreInfo) -> Self {
        let (driver, mut limits) = (Arc::new(driver), info.limits().clone());
        let leases = Arc::clone(&driver).offer_leases();
        limits.min_lease_ttl = leases.as_ref().map(|leases| leases.min_ttl());
        let life = Lifecycle::new(info.with_limits(limits));
        Self {
            leaser: leases.map(Leaser::new),
            pops: Pops::new(Arc::clone(&driver)),
            driver,
            open: Arc::new(OpenHandle(life.share())),
            life,
            as_queues: |_| None,
            close_task: None,
        }
    }

    /// For a type that wraps this one, and adds calls of its own. It is no part of the API.
    #[doc(hidden)]
    pub fn lifecycle(&self) -> &Lifecycle {
        &self.life
    }

    fn leaving_after(
        mut self,
        first: impl Future<Output = Result<()>> + Send + 'static,
        stuck: impl Future<Output = Error> + Send + 'static,
    ) -> Self {
        let (driver, life) = (Arc::clone(&self.driver), self.life.share());
        let leaving = async move {
            life.closed().await;
            let first = first.await;
            let left = driver.leave().await;
            first.and(left.map_err(|error| error.with_store(life.info().url())))
        };
        self.close_task = Some(CloseTask::spawn(leaving, stuck));
        self
    }

    fn if_offered<C: Capability + ?Sized>(&self) -> Option<&Self> {
        self.driver.offered().contains(&C::NAME).then_some(self)
    }

    async fn call<T>(
        &self,
        effect: Effect,
        within_limits: Result<()>,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let checked = async {
            within_limits?;
            call.await
        };
        self.explained(match self.close_task {
            Some(_) => self.life.call(effect, checked).await,
            // So that it needs no timer.
            None => self.life.until_closed(effect, checked).await,
        })
    }

    async fn read_key<T>(&self, key: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
        let checked = self.info().limits().check_key(key);
        self.call(Effect::Read, checked, call).await
    }

    async fn write_key<T>(
        &self,
        key: &str,
        value: &[u8],
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let checked = self.info().limits().check_entry(key, value);
        self.call(Effect::Write, checked, call).await
    }

    fn leaser(&self) -> Result<&Leaser> {
        self.leaser
            .as_ref()
            .ok_or_else(|| crate::ext::lacks(<dyn Leasing>::NAME, self.info()))
    }

    fn explained<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.driver.explain(error))
    }
}

impl<D: Driver> std::fmt::Debug for Driven<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Store({})", self.info().url())
    }
}

#[async_trait]
impl<D: Driver> Store for Driven<D> {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        (self.write_key(key, value, self.driver.write(&[(key, value)]))).await
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        let mut values = self.read_key(key, self.driver.read(&[key])).await?;
        Ok(values.pop().flatten())
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.write_key(key, b"", self.driver.add(key, delta)).await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        let longer = std::cmp::max_by_key(expected, desired, |value| value.len());
        let comparing = self.driver.compare_set(key, expected, desired);
        self.write_key(key, longer, comparing).await
    }

    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        let until_present = self.driver.until_present(keys);
        let presence = |keys| self.driver.presence(keys);
        self.explained(self.life.wait(keys, timeout, until_present, presence).await)
    }

    async fn close(&self) -> Result<()> {
        self.life.close();
        if let Some(leaser) = &self.leaser {
            leaser.close().await;
        }
        match &self.close_task {
            Some(task) => task.finished().await,
            None => Ok(()),
        }
    }

    fn info(&self) -> &StoreInfo {
        self.life.info()
    }

    async fn check(&self, keys: &[&str]) -> Result<bool> {
        let checked = self.info().limits().check_keys(keys);
        (self.call(Effect::Read, checked, self.driver.all_present(keys))).await
    }

    async fn multi_get_for(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Bytes>> {
        let reading = read_when_present(self, keys, timeout, |keys| async move {
            self.driver.read(&keys).await
        });
        self.explained(self.life.until_closed(Effect::Read, reading).await)
    }

    async fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        let checked = self.info().limits().check_pairs(pairs);
        (self.call(Effect::Write, checked, self.driver.write(pairs))).await
    }

    fn as_key_counting(&self) -> Option<&dyn KeyCounting> {
        Some(self.if_offered::<dyn KeyCounting>()?)
    }

    fn as_key_deletion(&self) -> Option<&dyn KeyDeletion> {
        Some(self.if_offered::<dyn KeyDeletion>()?)
    }

    fn as_key_listing(&self) -> Option<&dyn KeyListing> {
        Some(self.if_offered::<dyn KeyListing>()?)
    }

    fn as_appending(&self) -> Option<&dyn Appending> {
        Some(self.if_offered::<dyn Appending>()?)
    }

    fn as_queues(&self) -> Option<&dyn Queues> {
        (self.as_queues)(self)
    }

    fn as_prefix_deletion(&self) -> Option<&dyn PrefixDeletion> {
        Some(self.if_offered::<dyn PrefixDeletion>()?)
    }

    fn as_leasing(&self) -> Option<&dyn Leasing> {
        self.leaser.as_ref().and(Some(self))
    }

    fn find_extension(&self, request: &ExtensionRequest) -> Option<Extension> {
        let driver = Arc::clone(&self.driver);
        let request = request.with_lifecycle(&self.life);
        let request = request.explained_by(move |error| driver.explain(error));
        Arc::clone(&self.driver).offer_extension(&request)
    }
}

#[async_trait]
impl<D: Driver> KeyCounting for Driven<D> {
    async fn num_keys(&self) -> Result<u64> {
        self.call(Effect::Read, Ok(()), self.driver.count()).await
    }
}

#[async_trait]
impl<D: Driver> KeyDeletion for Driven<D> {
    async fn delete_key(&self, key: &str) -> Result<bool> {
        self.write_key(key, b"", self.driver.delete(key)).await
    }
}

#[async_trait]
impl<D: Driver> KeyListing for Driven<D> {
    async fn list_keys(&self, prefix: &str) -> Result<Vec<String>> {
        self.read_key(prefix, self.driver.list(prefix)).await
    }

    async fn count_keys(&self, prefix: &str) -> Result<u64> {
        (self.read_key(prefix, self.driver.count_prefix(prefix))).await
    }
}

#[async_trait]
impl<D: Driver> PrefixDeletion for Driven<D> {
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let deleting = async {
            self.pops.discard_unclaimed(prefix).await;
            self.driver.delete_prefix(prefix).await
        };
        self.write_key(prefix, b"", deleting).await
    }
}

#[async_trait]
impl<D: Driver> Appending for Driven<D> {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        (self.write_key(key, bytes, self.driver.append(key, bytes))).await
    }
}

// A pop that is cut short keeps its item for the next one, so it counts as a read.
#[async_trait]
impl<D: Driver + QueueSource> Queues for Driven<D> {
    async fn queue_push(&self, queue: &str, item: &[u8]) -> Result<()> {
        (self.write_key(queue, item, self.driver.push(queue, item))).await
    }

    async fn queue_pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        let popping = async {
            self.info().limits().check_key(queue)?;
            self.pops.pop_for(queue, timeout).await
        };
        self.explained(self.life.until_closed(Effect::Read, popping).await)
    }

    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        self.read_key(queue, self.pops.try_pop(queue)).await
    }

    async fn queue_len(&self, queue: &str) -> Result<u64> {
        self.read_key(queue, self.pops.len(queue)).await
    }
}

#[async_trait]
impl<D: Driver> Leasing for Driven<D> {
    // A lease that is granted too late is released, so this counts as a read.
    async fn acquire_lease(
        &self,
        name: &str,
        value: &[u8],
        ttl: Duration,
    ) -> Result<Option<Lease>> {
        let (checked, acquiring) = (
            self.info().limits().check_entry(name, value),
            self.leaser()?.acquire(name, value, ttl, &self.open),
        );
        self.call(Effect::Read, checked, acquiring).await
    }

    async fn leases(&self, prefix: &str) -> Result<Leases> {
        self.read_key(prefix, self.leaser()?.source.list(prefix))
            .await
    }

    async fn leases_changed(&self, seen: &Leases, timeout: Duration) -> Result<Leases> {
        let watching = async {
            self.info().limits().check_key(seen.prefix())?;
            self.leaser()?.changed(seen, timeout).await
        };
        self.explained(self.life.until_closed(Effect::Read, watching).await)
    }
}
