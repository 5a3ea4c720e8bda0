//! A store with no capability, or only deletion, that counts calls and can delay or fail them.

// Each test program uses a part of it.
#![allow(dead_code)]

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use store_core::{
    Bytes, Error, ErrorKind, KeyDeletion, PrefixDeletion, Result, Store, StoreInfo, async_trait,
};
use store_hash::HashStore;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub requests: usize,
    pub keys: usize,
    /// Of the values that went either way.
    pub bytes: usize,
}

/// What happens to one request.
#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    /// It arrives so much later.
    Delay(Duration),
    /// It is carried out, and the connection breaks.
    Cut,
    /// It is carried out, and no reply comes.
    Silence,
}

#[derive(Debug)]
pub struct Probe {
    pub inner: Arc<dyn Store>,
    pub cost: Mutex<Cost>,
    /// If set, one write in four fails, before or after it is applied.
    pub flakiness: Mutex<Option<fastrand::Rng>>,
    /// With the number of requests that come before it.
    mishap: Mutex<Option<(usize, Mishap)>>,
    can_delete: bool,
    /// If set, it can delete by prefix, which takes so long.
    pub search_time: OnceLock<Duration>,
    pub searches: Mutex<usize>,
    info: StoreInfo,
}

impl Probe {
    pub fn new(can_delete: bool, max_value_len: usize) -> Arc<Self> {
        let mut limits = store_core::Limits::default();
        limits.max_value_len = Some(max_value_len);
        Arc::new(Self {
            inner: Arc::new(HashStore::new()),
            cost: Mutex::default(),
            flakiness: Mutex::default(),
            mishap: Mutex::default(),
            can_delete,
            search_time: OnceLock::new(),
            searches: Mutex::default(),
            info: StoreInfo::new("probe://").with_limits(limits),
        })
    }

    /// Another handle on the same data.
    pub fn handle(&self) -> Arc<Self> {
        Arc::new(Self {
            inner: Arc::clone(&self.inner),
            cost: Mutex::default(),
            flakiness: Mutex::default(),
            mishap: Mutex::default(),
            can_delete: self.can_delete,
            search_time: self.search_time.clone(),
            searches: Mutex::default(),
            info: self.info.clone(),
        })
    }

    /// Lets so many requests pass first.
    pub fn plan(&self, requests: usize, mishap: Mishap) {
        *self.mishap.lock() = Some((self.cost.lock().requests + requests, mishap));
    }

    pub async fn keys(&self) -> Vec<String> {
        let listing = self.inner.as_key_listing().unwrap();
        let mut keys = listing.list_keys("").await.unwrap();
        keys.sort();
        keys
    }

    async fn read<T>(&self, keys: usize, call: impl Future<Output = Result<T>>) -> Result<T> {
        let before = {
            let mut cost = self.cost.lock();
            cost.requests += 1;
            cost.keys += keys;
            cost.requests - 1
        };
        // So that tasks interleave at each call.
        tokio::task::yield_now().await;
        let mishap = self.mishap.lock().take_if(|(due, _)| *due == before);
        if let Some((_, Mishap::Delay(delay))) = mishap {
            tokio::time::sleep(delay).await;
        }
        let outcome = call.await;
        match mishap {
            Some((_, Mishap::Cut)) => Err(Error::new(ErrorKind::ConnectionLost, "cut")),
            Some((_, Mishap::Silence)) => std::future::pending().await,
            _ => outcome,
        }
    }

    async fn write<T>(&self, value: &[u8], call: impl Future<Output = Result<T>>) -> Result<T> {
        self.info.limits().check_value_len(value.len())?;
        self.cost.lock().bytes += value.len();
        let lost = Error::new(ErrorKind::ConnectionLost, "flaky").with_unknown_outcome();
        let luck = self.flakiness.lock().as_mut().map(|rng| rng.u8(..8));
        match luck {
            Some(0) => Err(lost),
            Some(1) => self.read(1, call).await.and(Err(lost)),
            _ => (self.read(1, call).await).map_err(Error::with_unknown_outcome),
        }
    }
}

#[async_trait]
impl Store for Probe {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.write(value, self.inner.set(key, value)).await
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        let value = self.read(1, self.inner.try_get(key)).await?;
        self.cost.lock().bytes += value.as_ref().map_or(0, Bytes::len);
        Ok(value)
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.write(b"", self.inner.add(key, delta)).await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        self.write(desired, self.inner.compare_set(key, expected, desired))
            .await
    }

    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        self.read(keys.len(), self.inner.wait_for(keys, timeout))
            .await
    }

    async fn multi_get_for(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Bytes>> {
        self.read(keys.len(), self.inner.multi_get_for(keys, timeout))
            .await
    }

    async fn close(&self) -> Result<()> {
        self.inner.close().await
    }

    fn info(&self) -> &StoreInfo {
        &self.info
    }

    fn as_key_deletion(&self) -> Option<&dyn KeyDeletion> {
        self.can_delete.then_some(self)
    }

    fn as_prefix_deletion(&self) -> Option<&dyn PrefixDeletion> {
        self.search_time.get().and(Some(self))
    }
}

#[async_trait]
impl PrefixDeletion for Probe {
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        *self.searches.lock() += 1;
        tokio::time::sleep(*self.search_time.get().unwrap()).await;
        let deletion = self.inner.as_prefix_deletion().unwrap();
        self.read(1, deletion.delete_prefix(prefix)).await
    }
}

#[async_trait]
impl KeyDeletion for Probe {
    async fn delete_key(&self, key: &str) -> Result<bool> {
        self.read(1, self.inner.as_key_deletion().unwrap().delete_key(key))
            .await
    }
}
