//! One process's way to a store, which is slow and can be cut. Its leases run out while it is cut.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use store_core::{
    Bytes, Error, ErrorKind, KeyDeletion, Lease, Leases, Leasing, Result, Store, StoreInfo,
    async_trait,
};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::leases::LeaseTable;
use crate::probe::Probe;

#[derive(Debug)]
pub struct Link {
    keys: Arc<Probe>,
    leases: Option<LeaseTable>,
    /// The handles through which it has acquired leases, with their ttls.
    lease_handles: Mutex<Vec<(Arc<dyn Store>, Duration)>>,
    /// How many more requests pass.
    budget: watch::Sender<usize>,
    /// While it is set, writes wait and reads pass.
    holds_writes: watch::Sender<bool>,
    /// Whether requests fail while it is cut, instead of waiting.
    fails: bool,
    rng: Mutex<Rng>,
}

impl Link {
    pub fn new(keys: Arc<Probe>, leases: Option<LeaseTable>, mut rng: Rng) -> Arc<Self> {
        Arc::new(Self {
            keys,
            leases,
            lease_handles: Mutex::default(),
            budget: watch::Sender::new(usize::MAX),
            holds_writes: watch::Sender::new(false),
            fails: rng.bool(),
            rng: Mutex::new(rng),
        })
    }

    /// Ends once it is cut.
    pub async fn cut_after(&self, requests: usize) {
        self.budget.send_replace(requests);
        let mut budget = self.budget.subscribe();
        budget.wait_for(|left| *left == 0).await.unwrap();
        self.stop_renewals();
    }

    pub fn hold_writes(&self) {
        self.holds_writes.send_replace(true);
        self.stop_renewals();
    }

    fn stop_renewals(&self) {
        for (handle, ttl) in self.lease_handles.lock().drain(..) {
            tokio::spawn(async move {
                sleep(ttl).await;
                handle.close().await
            });
        }
    }

    pub fn mend(&self) {
        self.budget.send_replace(usize::MAX);
        self.holds_writes.send_replace(false);
    }

    async fn write<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let mut holds_writes = self.holds_writes.subscribe();
        holds_writes.wait_for(|holds| !holds).await.unwrap();
        self.pass(call).await
    }

    async fn pass<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let latency = self.rng.lock().u64(1..20);
        sleep(Duration::from_millis(latency)).await;
        if self.fails && *self.budget.borrow() == 0 {
            return Err(Error::new(ErrorKind::Unreachable, "cut"));
        }
        let mut budget = self.budget.subscribe();
        budget.wait_for(|left| *left > 0).await.unwrap();
        self.budget.send_modify(|left| *left -= 1);
        call.await
    }

    fn lease_store(&self) -> Arc<dyn Store> {
        self.keys.cost.lock().requests += 1;
        self.leases.as_ref().unwrap().open()
    }
}

#[async_trait]
impl Store for Link {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.write(self.keys.set(key, value)).await
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        self.pass(self.keys.try_get(key)).await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.write(self.keys.add(key, delta)).await
    }

    async fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Option<Bytes>> {
        self.write(self.keys.compare_set(key, old, new)).await
    }

    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        self.pass(self.keys.wait_for(keys, timeout)).await
    }

    async fn multi_get_for(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Bytes>> {
        self.pass(self.keys.multi_get_for(keys, timeout)).await
    }

    async fn close(&self) -> Result<()> {
        self.keys.close().await
    }

    fn info(&self) -> &StoreInfo {
        self.keys.info()
    }

    fn as_key_deletion(&self) -> Option<&dyn KeyDeletion> {
        self.keys.as_key_deletion().and(Some(self))
    }

    fn as_leasing(&self) -> Option<&dyn Leasing> {
        self.leases.as_ref().and(Some(self))
    }
}

#[async_trait]
impl KeyDeletion for Link {
    async fn delete_key(&self, key: &str) -> Result<bool> {
        self.write(self.keys.delete_key(key)).await
    }
}

#[async_trait]
impl Leasing for Link {
    async fn acquire_lease(
        &self,
        name: &str,
        value: &[u8],
        ttl: Duration,
    ) -> Result<Option<Lease>> {
        let handle = self.lease_store();
        let acquiring = async {
            self.lease_handles.lock().push((handle.clone(), ttl));
            let leasing = handle.as_leasing().unwrap();
            leasing.acquire_lease(name, value, ttl).await
        };
        self.write(acquiring).await
    }

    async fn leases(&self, prefix: &str) -> Result<Leases> {
        let handle = self.lease_store();
        self.pass(handle.as_leasing().unwrap().leases(prefix)).await
    }

    async fn leases_changed(&self, seen: &Leases, timeout: Duration) -> Result<Leases> {
        let handle = self.lease_store();
        let leasing = handle.as_leasing().unwrap();
        self.pass(leasing.leases_changed(seen, timeout)).await
    }
}
