//! The store's operations.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use redis::FromRedisValue;
use store_core::backend::{self, Deadline, Driven, Driver, QueueSource, Wake};
use store_core::internal::{self, TlsFiles, size_limits, written_in_parts};
use store_core::{Bytes, Error, Limits, Result, StoreUrl, async_trait};

use crate::RedisStore;
use crate::client::{Client, Outcome};
use crate::dial::Dialler;
use crate::failure::unexpected_reply;
use crate::feed::Subscriptions;
use crate::keeper::{self, Keeper};
use crate::layout::{Kind, Shard};
use crate::routes::Atlas;
use crate::settings::Settings;

/// Redis takes 512 MiB, but serves nobody else while a script copies a value.
const MAX_VALUE_LEN: usize = 64 << 20;
const MAX_KEY_LEN: usize = 64 << 10;
/// These keep each script of a long call short.
const KEYS_PER_SCRIPT: usize = 1000;
const BYTES_PER_SCRIPT: usize = 4 << 20;

const LIMITS: Limits = size_limits(MAX_KEY_LEN, MAX_VALUE_LEN);

/// The driver of a [`RedisStore`].
#[allow(missing_debug_implementations)] // No caller can get at one.
pub struct Redis {
    client: Client,
    subscriptions: Subscriptions,
    keeper: Mutex<Option<Keeper>>,
}

pub(crate) async fn open(url: StoreUrl) -> Result<RedisStore> {
    let mut settings = Settings::from_url(&url)?;
    let info = url.finish()?.with_limits(LIMITS);
    let pems = TlsFiles::read(settings.tls.take()).await?;
    let mut client = Client::new(Atlas::new(settings, Dialler::new(pems)), Vec::new());
    let reconnection = Arc::clone(&client.reconnection);
    let opening = async {
        client.greet().await?;
        let Some(ttl) = client.settings().ttl else {
            return Ok(None);
        };
        keeper::renew(&client, ttl).await?;
        Keeper::start(&client, ttl).map(Some)
    };
    let keeper = reconnection.open(&info, opening).await?;
    let driver = Redis {
        client,
        subscriptions: Subscriptions::default(),
        keeper: Mutex::new(keeper),
    };
    Ok(Driven::with_queues(driver, info))
}

impl Redis {
    fn locate(&self, kind: Kind, name: &str) -> (Shard, String) {
        let shard = self.client.layout().shard_of(name);
        (shard, self.client.layout().name(shard, kind, name))
    }

    /// For each shard, the indices of its keys, in batches. An entry is a key and its value's size.
    fn plan<'k>(
        &self,
        entries: impl Iterator<Item = (&'k str, usize)>,
    ) -> Vec<(Shard, Vec<Vec<usize>>)> {
        let mut shards = BTreeMap::<Shard, (Vec<usize>, Vec<usize>)>::new();
        for (index, (key, value_len)) in entries.enumerate() {
            let (indices, sizes) = shards
                .entry(self.client.layout().shard_of(key))
                .or_default();
            indices.push(index);
            sizes.push(key.len() + value_len);
        }
        let batched = shards.into_iter().map(|(shard, (indices, sizes))| {
            let batches = internal::batches(sizes, KEYS_PER_SCRIPT, BYTES_PER_SCRIPT).into_iter();
            (
                shard,
                batches.map(|batch| indices[batch].to_vec()).collect(),
            )
        });
        batched.collect()
    }

    async fn read_each<T>(&self, operation: &str, keys: &[&str]) -> Result<Vec<T>>
    where
        T: FromRedisValue + Default + Clone,
    {
        let plan = self.plan(keys.iter().map(|key| (*key, 0)));
        let reads = plan.into_iter().map(|(shard, batches)| async move {
            let mut found = Vec::new();
            for batch in batches {
                let name =
                    |&index: &usize| self.client.layout().name(shard, Kind::Key, keys[index]);
                let names = batch.iter().map(name).collect();
                let replies: Vec<T> = self.client.ask(shard, operation, names, &[]).await?;
                found.extend(batch.into_iter().zip(replies));
            }
            Ok::<_, Error>(found)
        });
        let mut replies = vec![T::default(); keys.len()];
        for (index, reply) in try_join_all(reads).await?.into_iter().flatten() {
            replies[index] = reply;
        }
        Ok(replies)
    }

    async fn change(
        &self,
        operation: &str,
        kind: Kind,
        name: &str,
        arguments: &[&[u8]],
    ) -> Result<Outcome> {
        let (shard, name) = self.locate(kind, name);
        (self.client.write(shard, operation, vec![name], arguments)).await
    }
}

fn number<T: std::str::FromStr>(text: &[u8]) -> Result<T> {
    let number = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(unexpected_reply)
}

#[async_trait]
impl Driver for Redis {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        self.read_each("get", keys).await
    }

    async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
        self.read_each("exists", keys).await
    }

    async fn until_present(&self, keys: &[&str]) -> Result<()> {
        let presence = |keys: Vec<_>| async move { self.presence(&keys).await };
        let listen = |key| (self.subscriptions).listen(&self.client, self.locate(Kind::Key, key).1);
        backend::until_present(keys, presence, listen).await
    }

    async fn write(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        let plan = self.plan(pairs.iter().map(|(key, value)| (*key, value.len())));
        let requests = plan.iter().map(|(_, batches)| batches.len()).sum();
        let writes = plan.into_iter().map(|(shard, batches)| async move {
            for batch in batches {
                let (names, values): (_, Vec<_>) = (batch.into_iter().map(|index| pairs[index]))
                    .map(|(key, value)| (self.client.layout().name(shard, Kind::Key, key), value))
                    .unzip();
                self.client.write(shard, "set", names, &values).await?;
            }
            Ok::<_, Error>(())
        });
        written_in_parts(requests, try_join_all(writes).await)
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let text = delta.to_string();
        let outcome = self
            .change("add", Kind::Key, key, &[text.as_bytes()])
            .await?;
        if !outcome.is_done {
            backend::add_to_counter(key, Some(&outcome.data), delta)?;
            return Err(backend::not_an_integer(key));
        }
        number(&outcome.data)
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        let outcome = (self.change("compare_set", Kind::Key, key, &[expected, desired])).await?;
        Ok(match outcome.is_done {
            true => Some(Bytes::copy_from_slice(desired)),
            false => (outcome.data.starts_with(b"=")).then(|| outcome.data.slice(1..)),
        })
    }

    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let limit = MAX_VALUE_LEN.to_string();
        let outcome = (self.change("append", Kind::Key, key, &[bytes, limit.as_bytes()])).await?;
        match outcome.is_done {
            true => Ok(()),
            false => LIMITS.check_value_len(number(&outcome.data)?),
        }
    }

    async fn delete(&self, key: &str) -> Result<bool> {
        Ok(self.change("delete", Kind::Key, key, &[]).await?.is_done)
    }

    async fn count(&self) -> Result<u64> {
        Ok(self.client.scan(&[Kind::Key], "").await?.len() as u64)
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let names = self.client.scan(&[Kind::Key], prefix).await?;
        let keys = names
            .iter()
            .filter_map(|name| self.client.layout().split(name));
        let mut keys: Vec<_> = keys.map(|(_, key)| key.to_owned()).collect();
        keys.sort_unstable();
        Ok(keys)
    }

    async fn leave(&self) -> Result<()> {
        self.keeper.lock().take();
        // If this fails, they expire.
        Deadline::grace().run(self.client.remove_receipts()).await;
        self.subscriptions.hang_up();
        self.client.routes.hang_up();
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        self.client.reconnection.explain(error)
    }
}

impl QueueSource for Redis {
    async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.change("push", Kind::Queue, queue, &[item])
            .await
            .map(drop)
    }

    async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let outcome = self.change("pop", Kind::Queue, queue, &[]).await?;
        Ok(outcome.is_done.then_some(outcome.data))
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        let (shard, name) = self.locate(Kind::Queue, queue);
        self.client.ask(shard, "length", vec![name], &[]).await
    }

    /// Redis keeps no empty list, so a first item is announced as a new key is.
    async fn until_item(self: &Arc<Self>, queue: &str) -> Result<Wake> {
        let (_, channel) = self.locate(Kind::Queue, queue);
        let woken = self.subscriptions.listen(&self.client, channel).await?;
        if self.len(queue).await? == 0 {
            woken.await;
        }
        Ok(Wake::default())
    }
}
