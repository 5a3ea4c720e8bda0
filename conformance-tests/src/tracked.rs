//! The wrapper round every handle, which notes what a case does and changes nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::backend::{Extension, ExtensionRequest};
use store_core::{
    Appending, Bytes, KeyCounting, KeyDeletion, KeyListing, Lease, Leases, Leasing, PrefixDeletion,
    Queues, Result, Store, StoreExt, StoreInfo, async_trait,
};

use crate::progress::{Call, Progress};

/// For each queue, the pushes that were begun less the items that were taken.
pub(crate) type QueueBalances = Arc<Mutex<HashMap<String, i64>>>;

#[derive(Debug)]
pub(crate) struct Tracked {
    pub(crate) backend: Arc<dyn Store>,
    pub(crate) progress: Arc<Progress>,
    pub(crate) balances: QueueBalances,
}

impl Tracked {
    fn count_items(&self, queue: &str, change: i64) {
        *self.balances.lock().entry(queue.to_owned()).or_default() += change;
    }

    fn queues(&self) -> Result<&dyn Queues> {
        self.backend.capability()
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)] // A default would be tested in place of the backend's own.
impl Store for Tracked {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let _pending = self.progress.begin(Call::new("set", [key]));
        self.backend.set(key, value).await
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        let _pending = self.progress.begin(Call::new("try_get", [key]));
        self.backend.try_get(key).await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let _pending = self.progress.begin(Call::new("add", [key]));
        self.backend.add(key, delta).await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        let _pending = self.progress.begin(Call::new("compare_set", [key]));
        self.backend.compare_set(key, expected, desired).await
    }

    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        let call = Call::new("wait_for", keys.iter().copied());
        let _pending = self.progress.begin(call.waiting());
        self.backend.wait_for(keys, timeout).await
    }

    async fn close(&self) -> Result<()> {
        let _pending = self.progress.begin(Call::new("close", []));
        self.backend.close().await
    }

    fn info(&self) -> &StoreInfo {
        self.backend.info()
    }

    async fn check(&self, keys: &[&str]) -> Result<bool> {
        let _pending = self
            .progress
            .begin(Call::new("check", keys.iter().copied()));
        self.backend.check(keys).await
    }

    async fn multi_get_for(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Bytes>> {
        let call = Call::new("multi_get_for", keys.iter().copied());
        let _pending = self.progress.begin(call.waiting());
        self.backend.multi_get_for(keys, timeout).await
    }

    async fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        let call = Call::new("multi_set", pairs.iter().map(|pair| pair.0));
        let _pending = self.progress.begin(call);
        self.backend.multi_set(pairs).await
    }

    fn as_key_counting(&self) -> Option<&dyn KeyCounting> {
        self.backend.as_key_counting().and(Some(self))
    }

    fn as_key_deletion(&self) -> Option<&dyn KeyDeletion> {
        self.backend.as_key_deletion().and(Some(self))
    }

    fn as_key_listing(&self) -> Option<&dyn KeyListing> {
        self.backend.as_key_listing().and(Some(self))
    }

    fn as_appending(&self) -> Option<&dyn Appending> {
        self.backend.as_appending().and(Some(self))
    }

    fn as_queues(&self) -> Option<&dyn Queues> {
        self.backend.as_queues().and(Some(self))
    }

    fn as_prefix_deletion(&self) -> Option<&dyn PrefixDeletion> {
        self.backend.as_prefix_deletion().and(Some(self))
    }

    fn as_leasing(&self) -> Option<&dyn Leasing> {
        self.backend.as_leasing().and(Some(self))
    }

    fn find_extension(&self, request: &ExtensionRequest) -> Option<Extension> {
        self.backend.find_extension(request)
    }

    fn inner(&self) -> Option<&dyn Store> {
        Some(&*self.backend)
    }
}

#[async_trait]
impl KeyCounting for Tracked {
    async fn num_keys(&self) -> Result<u64> {
        let _pending = self.progress.begin(Call::new("num_keys", []));
        self.backend
            .capability::<dyn KeyCounting>()?
            .num_keys()
            .await
    }
}

#[async_trait]
impl KeyDeletion for Tracked {
    async fn delete_key(&self, key: &str) -> Result<bool> {
        let _pending = self.progress.begin(Call::new("delete_key", [key]));
        let deletion = self.backend.capability::<dyn KeyDeletion>()?;
        deletion.delete_key(key).await
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl KeyListing for Tracked {
    async fn list_keys(&self, prefix: &str) -> Result<Vec<String>> {
        let _pending = self.progress.begin(Call::new("list_keys", [prefix]));
        let listing = self.backend.capability::<dyn KeyListing>()?;
        listing.list_keys(prefix).await
    }

    async fn count_keys(&self, prefix: &str) -> Result<u64> {
        let _pending = self.progress.begin(Call::new("count_keys", [prefix]));
        let listing = self.backend.capability::<dyn KeyListing>()?;
        listing.count_keys(prefix).await
    }
}

#[async_trait]
impl PrefixDeletion for Tracked {
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let _pending = self.progress.begin(Call::new("delete_prefix", [prefix]));
        let deletion = self.backend.capability::<dyn PrefixDeletion>()?;
        deletion.delete_prefix(prefix).await
    }
}

#[async_trait]
impl Appending for Tracked {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let _pending = self.progress.begin(Call::new("append", [key]));
        let appending = self.backend.capability::<dyn Appending>()?;
        appending.append(key, bytes).await
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl Queues for Tracked {
    async fn queue_push(&self, queue: &str, item: &[u8]) -> Result<()> {
        let _pending = self.progress.begin(Call::new("queue_push", [queue]));
        if self.info().limits().check_entry(queue, item).is_ok() {
            self.count_items(queue, 1);
        }
        self.queues()?.queue_push(queue, item).await
    }

    async fn queue_pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        let call = Call::new("queue_pop_for", [queue]);
        let _pending = self.progress.begin(call.waiting());
        let item = self.queues()?.queue_pop_for(queue, timeout).await?;
        self.count_items(queue, -1);
        Ok(item)
    }

    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let _pending = self.progress.begin(Call::new("queue_try_pop", [queue]));
        let item = self.queues()?.queue_try_pop(queue).await?;
        Ok(item.inspect(|_| self.count_items(queue, -1)))
    }

    async fn queue_len(&self, queue: &str) -> Result<u64> {
        let _pending = self.progress.begin(Call::new("queue_len", [queue]));
        self.queues()?.queue_len(queue).await
    }

    async fn queue_pop(&self, queue: &str) -> Result<Bytes> {
        let call = Call::new("queue_pop", [queue]);
        let _pending = self.progress.begin(call.waiting());
        let item = self.queues()?.queue_pop(queue).await?;
        self.count_items(queue, -1);
        Ok(item)
    }
}

#[async_trait]
impl Leasing for Tracked {
    async fn acquire_lease(
        &self,
        name: &str,
        value: &[u8],
        ttl: Duration,
    ) -> Result<Option<Lease>> {
        let _pending = self.progress.begin(Call::new("acquire_lease", [name]));
        let leasing = self.backend.capability::<dyn Leasing>()?;
        leasing.acquire_lease(name, value, ttl).await
    }

    async fn leases(&self, prefix: &str) -> Result<Leases> {
        let _pending = self.progress.begin(Call::new("leases", [prefix]));
        self.backend
            .capability::<dyn Leasing>()?
            .leases(prefix)
            .await
    }

    async fn leases_changed(&self, seen: &Leases, timeout: Duration) -> Result<Leases> {
        let call = Call::new("leases_changed", [seen.prefix()]);
        let _pending = self.progress.begin(call.waiting());
        let leasing = self.backend.capability::<dyn Leasing>()?;
        leasing.leases_changed(seen, timeout).await
    }
}
