//! An upstream that holds chosen calls, and knows how much of what it gave out is still in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use store_core::backend::{Driven, Driver, ListSource, QueueSource, Wake};
use store_core::{Bytes, Queues, Registry, Result, Store, async_trait};
use store_hash::HashStore;
use store_tcp::{Server, ServerBuilder};
use tokio::sync::watch;

/// Calls on names that start with `held` wait until it is opened.
#[derive(Clone, Default)]
pub struct Gated {
    pub data: Arc<HashStore>,
    pub usage: Arc<Usage>,
    is_open: watch::Sender<bool>,
    /// The names in the calls that have come to the gate.
    arrived: watch::Sender<usize>,
}

#[derive(Default)]
pub struct Usage {
    now: AtomicUsize,
    pub peak: AtomicUsize,
}

impl Usage {
    pub fn now(&self) -> usize {
        self.now.load(SeqCst)
    }
}

/// It stands for the copy that a store across a network would make.
struct Loan(Bytes, Arc<Usage>);

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.1.now.fetch_sub(self.0.len(), SeqCst);
    }
}

impl Gated {
    pub fn behind(&self, builder: ServerBuilder) -> Server {
        let (mut registry, gated) = (Registry::new(), self.clone());
        registry.register("gated", move |url| {
            let gated = gated.clone();
            async move { Ok(Driven::new(gated, url.finish()?)) }
        });
        let builder = builder.upstream(registry, "gated://".parse().unwrap());
        builder.bind("127.0.0.1:0").unwrap()
    }

    pub fn open(&self) {
        self.is_open.send_replace(true);
    }

    pub fn arrived(&self) -> usize {
        *self.arrived.borrow()
    }

    pub async fn until_one_is_held(&self) {
        let mut arrived = self.arrived.subscribe();
        arrived.wait_for(|count| *count > 0).await.unwrap();
    }

    async fn pass(&self, names: &[&str]) {
        if names.iter().any(|name| name.starts_with("held")) {
            self.arrived.send_modify(|count| *count += names.len());
            let mut is_open = self.is_open.subscribe();
            is_open.wait_for(|is_open| *is_open).await.unwrap();
        }
    }

    fn lend(&self, value: Bytes) -> Bytes {
        let before = self.usage.now.fetch_add(value.len(), SeqCst);
        self.usage.peak.fetch_max(before + value.len(), SeqCst);
        Bytes::from_owner(Loan(value, Arc::clone(&self.usage)))
    }
}

#[async_trait]
impl Driver for Gated {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        self.pass(keys).await;
        let values = keys.iter().map(|key| self.data.peek(key));
        Ok(values.map(|value| Some(self.lend(value?))).collect())
    }

    async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
        Ok(keys
            .iter()
            .map(|key| self.data.peek(key).is_some())
            .collect())
    }

    async fn until_present(&self, keys: &[&str]) -> Result<()> {
        self.data.wait_for(keys, std::time::Duration::MAX).await
    }

    async fn write(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        self.pass(&Vec::from_iter(pairs.iter().map(|(key, _)| *key)))
            .await;
        self.data.multi_set(pairs).await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.pass(&[key]).await;
        self.data.add(key, delta).await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        self.data.compare_set(key, expected, desired).await
    }

    fn offer_listing(self: Arc<Self>) -> Option<Arc<dyn ListSource>> {
        Some(self)
    }

    fn offer_queues(self: Arc<Self>) -> Option<Arc<dyn QueueSource>> {
        Some(self)
    }

    async fn leave(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl ListSource for Gated {
    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let keys = self
            .data
            .as_key_listing()
            .unwrap()
            .list_keys(prefix)
            .await?;
        let bytes = keys.iter().map(|key| size_of::<String>() + key.len()).sum();
        self.usage.peak.fetch_max(bytes, SeqCst);
        Ok(keys)
    }

    async fn count_prefix(&self, prefix: &str) -> Result<u64> {
        self.data.as_key_listing().unwrap().count_keys(prefix).await
    }
}

#[async_trait]
impl QueueSource for Gated {
    async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.data.queue_push(queue, item).await
    }

    /// The item has left its queue by the time that this is held.
    async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let item = self.data.queue_try_pop(queue).await;
        self.pass(&[queue]).await;
        item
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        self.pass(&[queue]).await;
        self.data.queue_len(queue).await
    }

    async fn until_item(&self, _: &str) -> Result<Wake> {
        Ok(Wake::default())
    }
}
