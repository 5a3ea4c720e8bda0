//! A whole [`Store`] from the plain operations of a service.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use super::{Driver, Effect, Lifecycle, QueueSource, read_when_present};
use crate::internal::{Departure, Takers};
use crate::{Appending, KeyCounting, KeyDeletion, KeyListing, Queues, Result, Store, StoreInfo};

/// The [`Store`] that a [`Driver`] makes.
pub struct Driven<D: Driver> {
    driver: Arc<D>,
    life: Arc<Lifecycle>,
    takers: Takers<D>,
    /// Chosen at construction, since only there is it known whether `D` is a [`QueueSource`].
    as_queues: fn(&Self) -> Option<&dyn Queues>,
    departure: Departure,
}

impl<D: Driver> Driven<D> {
    /// A store without queues. It must be called within a tokio runtime.
    pub fn new(driver: D, info: StoreInfo) -> Self {
        Self::assemble(driver, info, |_| None, |_, _| async { Ok(()) })
    }

    /// A store with every capability. It must be called within a tokio runtime.
    pub fn with_queues(driver: D, info: StoreInfo) -> Self
    where
        D: QueueSource,
    {
        let push_back = |takers: Takers<D>, life: Arc<Lifecycle>| async move {
            takers.push_back(life.info()).await
        };
        Self::assemble(driver, info, |store| Some(store), push_back)
    }

    fn assemble<PushingBack: Future<Output = Result<()>> + Send + 'static>(
        driver: D,
        info: StoreInfo,
        as_queues: fn(&Self) -> Option<&dyn Queues>,
        push_back: impl FnOnce(Takers<D>, Arc<Lifecycle>) -> PushingBack,
    ) -> Self {
        let (driver, life) = (Arc::new(driver), Arc::new(Lifecycle::new(info)));
        let takers = Takers::new(Arc::clone(&driver));
        let pushing_back = push_back(takers.clone(), Arc::clone(&life));
        let (leaving, watched) = (Arc::clone(&driver), Arc::clone(&life));
        let departure = Departure::spawn(async move {
            watched.closed().await;
            let pushed_back = pushing_back.await;
            let left = leaving.leave().await;
            pushed_back.and(left.map_err(|error| error.with_store(watched.info().url())))
        });
        Self {
            driver,
            life,
            takers,
            as_queues,
            departure,
        }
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
        self.explained(self.life.call(effect, checked).await)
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

    fn explained<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.driver.explain(error))
    }
}

impl<D: Driver> Drop for Driven<D> {
    fn drop(&mut self) {
        self.life.close();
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
        self.multi_set(&[(key, value)]).await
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
        self.departure.finished().await
    }

    fn info(&self) -> &StoreInfo {
        self.life.info()
    }

    async fn check(&self, keys: &[&str]) -> Result<bool> {
        let checked = self.info().limits().check_keys(keys);
        let present = self.call(Effect::Read, checked, self.driver.presence(keys));
        Ok(!present.await?.contains(&false))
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
        Some(self)
    }

    fn as_key_deletion(&self) -> Option<&dyn KeyDeletion> {
        Some(self)
    }

    fn as_key_listing(&self) -> Option<&dyn KeyListing> {
        Some(self)
    }

    fn as_appending(&self) -> Option<&dyn Appending> {
        Some(self)
    }

    fn as_queues(&self) -> Option<&dyn Queues> {
        (self.as_queues)(self)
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
            self.takers.pop_for(queue, timeout).await
        };
        self.explained(self.life.until_closed(Effect::Read, popping).await)
    }

    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        self.read_key(queue, self.takers.try_pop(queue)).await
    }

    async fn queue_len(&self, queue: &str) -> Result<u64> {
        self.read_key(queue, self.takers.len(queue)).await
    }
}
