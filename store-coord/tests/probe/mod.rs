//! A store with no capability, or only deletion, that counts calls and can fail them.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::{Bytes, Error, ErrorKind, KeyDeletion, Result, Store, StoreInfo, async_trait};
use store_hash::HashStore;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub requests: usize,
    pub keys: usize,
}

#[derive(Debug)]
pub struct Probe {
    pub inner: Arc<dyn Store>,
    pub cost: Mutex<Cost>,
    /// If set, one write in four fails, before or after it is applied.
    pub flakiness: Mutex<Option<fastrand::Rng>>,
    can_delete: bool,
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
            can_delete,
            info: StoreInfo::new("probe://").with_limits(limits),
        })
    }

    async fn read<T>(&self, keys: usize, call: impl Future<Output = Result<T>>) -> Result<T> {
        {
            let mut cost = self.cost.lock();
            cost.requests += 1;
            cost.keys += keys;
        }
        // So that tasks interleave at each call.
        tokio::task::yield_now().await;
        call.await
    }

    async fn write<T>(&self, value: &[u8], call: impl Future<Output = Result<T>>) -> Result<T> {
        self.info.limits().check_value_len(value.len())?;
        let lost = Error::new(ErrorKind::ConnectionLost, "flaky").with_unknown_outcome();
        let luck = self.flakiness.lock().as_mut().map(|rng| rng.u8(..8));
        match luck {
            Some(0) => Err(lost),
            Some(1) => self.read(1, call).await.and(Err(lost)),
            _ => self.read(1, call).await,
        }
    }
}

#[async_trait]
impl Store for Probe {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.write(value, self.inner.set(key, value)).await
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        self.read(1, self.inner.try_get(key)).await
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
}

#[async_trait]
impl KeyDeletion for Probe {
    async fn delete_key(&self, key: &str) -> Result<bool> {
        self.read(1, self.inner.as_key_deletion().unwrap().delete_key(key))
            .await
    }
}
