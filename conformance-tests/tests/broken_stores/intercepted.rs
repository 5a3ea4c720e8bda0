//! A store that turns each call into a value, so that one flaw can be put into any method.

use std::sync::Arc;
use std::time::Duration;

use store_core::{
    Appending, Bytes, KeyCounting, KeyDeletion, KeyListing, PrefixDeletion, Queues, Result, Store,
    StoreExt, StoreInfo, async_trait,
};

use crate::method_flaws::Handle;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Set,
    MultiSet,
    Add,
    CompareSet,
    Append,
    Delete,
    TryGet,
    Check,
    Wait,
    MultiGet,
    Count,
    List,
    CountPrefix,
    DeletePrefix,
    Push,
    Pop,
    TryPop,
    Len,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: Method,
    pub keys: Vec<String>,
    /// For `compare_set`, the desired value and then the expected one.
    pub values: Vec<Bytes>,
    pub delta: i64,
    pub timeout: Duration,
}

/// Each method fills in what it returns. A boolean is a number.
#[derive(Debug, Default)]
pub struct Reply {
    pub values: Vec<Bytes>,
    pub keys: Vec<String>,
    pub number: i64,
}

impl Request {
    fn new(method: Method, keys: &[&str], values: &[&[u8]]) -> Self {
        Self {
            method,
            keys: keys.iter().map(|&key| key.to_owned()).collect(),
            values: values.iter().copied().map(Bytes::copy_from_slice).collect(),
            delta: 0,
            timeout: Duration::MAX,
        }
    }

    /// Makes the call on a sound store.
    pub async fn apply(&self, store: &Arc<dyn Store>) -> Result<Reply> {
        let keys = Vec::from_iter(self.keys.iter().map(String::as_str));
        let (values, timeout) = (&self.values, self.timeout);
        let queues = store.capability::<dyn Queues>()?;
        let mut reply = Reply::default();
        match self.method {
            Method::Set => store.set(keys[0], &values[0]).await?,
            Method::MultiSet => {
                let pairs = keys.into_iter().zip(values.iter().map(|value| &value[..]));
                store.multi_set(&Vec::from_iter(pairs)).await?;
            }
            Method::Add => reply.number = store.add(keys[0], self.delta).await?,
            Method::CompareSet => reply
                .values
                .extend(store.compare_set(keys[0], &values[1], &values[0]).await?),
            Method::Append => {
                store
                    .as_appending()
                    .unwrap()
                    .append(keys[0], &values[0])
                    .await?
            }
            Method::Delete => {
                reply.number = store
                    .as_key_deletion()
                    .unwrap()
                    .delete_key(keys[0])
                    .await?
                    .into()
            }
            Method::TryGet => reply.values.extend(store.try_get(keys[0]).await?),
            Method::Check => reply.number = store.check(&keys).await?.into(),
            Method::Wait => store.wait_for(&keys, timeout).await?,
            Method::MultiGet => reply.values = store.multi_get_for(&keys, timeout).await?,
            Method::Count => {
                reply.number = store.as_key_counting().unwrap().num_keys().await? as i64
            }
            Method::List => reply.keys = store.as_key_listing().unwrap().list_keys(keys[0]).await?,
            Method::CountPrefix => {
                reply.number = store.as_key_listing().unwrap().count_keys(keys[0]).await? as i64
            }
            Method::DeletePrefix => {
                let deletion = store.as_prefix_deletion().unwrap();
                reply.number = deletion.delete_prefix(keys[0]).await? as i64
            }
            Method::Push => queues.queue_push(keys[0], &values[0]).await?,
            Method::Pop => reply
                .values
                .push(queues.queue_pop_for(keys[0], timeout).await?),
            Method::TryPop => reply.values.extend(queues.queue_try_pop(keys[0]).await?),
            Method::Len => reply.number = queues.queue_len(keys[0]).await? as i64,
        }
        Ok(reply)
    }
}

#[derive(Debug)]
pub struct Intercepted(pub Handle);

impl Intercepted {
    async fn call(&self, method: Method, keys: &[&str], values: &[&[u8]]) -> Result<Reply> {
        self.0.answer(Request::new(method, keys, values)).await
    }

    async fn wait(&self, method: Method, keys: &[&str], timeout: Duration) -> Result<Reply> {
        let request = Request::new(method, keys, &[]);
        self.0.answer(Request { timeout, ..request }).await
    }
}

#[async_trait]
impl Store for Intercepted {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call(Method::Set, &[key], &[value]).await.map(drop)
    }

    async fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        let (keys, values): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        self.call(Method::MultiSet, &keys, &values).await.map(drop)
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        Ok(self.call(Method::TryGet, &[key], &[]).await?.values.pop())
    }

    async fn check(&self, keys: &[&str]) -> Result<bool> {
        Ok(self.call(Method::Check, keys, &[]).await?.number == 1)
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let request = Request::new(Method::Add, &[key], &[]);
        Ok(self.0.answer(Request { delta, ..request }).await?.number)
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        Ok(self
            .call(Method::CompareSet, &[key], &[desired, expected])
            .await?
            .values
            .pop())
    }

    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        self.wait(Method::Wait, keys, timeout).await.map(drop)
    }

    async fn multi_get_for(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Bytes>> {
        Ok(self.wait(Method::MultiGet, keys, timeout).await?.values)
    }

    async fn close(&self) -> Result<()> {
        self.0.close().await
    }

    fn info(&self) -> &StoreInfo {
        self.0.store.info()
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

    fn as_prefix_deletion(&self) -> Option<&dyn PrefixDeletion> {
        Some(self)
    }

    fn as_queues(&self) -> Option<&dyn Queues> {
        Some(self)
    }
}

#[async_trait]
impl KeyCounting for Intercepted {
    async fn num_keys(&self) -> Result<u64> {
        Ok(self.call(Method::Count, &[], &[]).await?.number as u64)
    }
}

#[async_trait]
impl KeyDeletion for Intercepted {
    async fn delete_key(&self, key: &str) -> Result<bool> {
        Ok(self.call(Method::Delete, &[key], &[]).await?.number == 1)
    }
}

#[async_trait]
impl KeyListing for Intercepted {
    async fn list_keys(&self, prefix: &str) -> Result<Vec<String>> {
        Ok(self.call(Method::List, &[prefix], &[]).await?.keys)
    }

    async fn count_keys(&self, prefix: &str) -> Result<u64> {
        Ok(self.call(Method::CountPrefix, &[prefix], &[]).await?.number as u64)
    }
}

#[async_trait]
impl PrefixDeletion for Intercepted {
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        Ok(self
            .call(Method::DeletePrefix, &[prefix], &[])
            .await?
            .number as u64)
    }
}

#[async_trait]
impl Appending for Intercepted {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.call(Method::Append, &[key], &[bytes]).await.map(drop)
    }
}

#[async_trait]
impl Queues for Intercepted {
    async fn queue_push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.call(Method::Push, &[queue], &[item]).await.map(drop)
    }

    async fn queue_pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        Ok(self
            .wait(Method::Pop, &[queue], timeout)
            .await?
            .values
            .remove(0))
    }

    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        Ok(self.call(Method::TryPop, &[queue], &[]).await?.values.pop())
    }

    async fn queue_len(&self, queue: &str) -> Result<u64> {
        Ok(self.call(Method::Len, &[queue], &[]).await?.number as u64)
    }
}
