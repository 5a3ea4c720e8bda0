//! The store's operations.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use redis::FromRedisValue;
use store_core::backend::{
    self, AppendSource, CountSource, Deadline, DeleteSource, Driven, Driver, LeaseSource,
    ListSource, PrefixDeleteSource, QueueSource, TlsFiles, Wake, written_in_parts,
};
use store_core::{Bytes, Error, Limits, Result, StoreUrl, async_trait};

use crate::client::{Client, WriteReply};
use crate::dial::Dialer;
use crate::discovery::Discovery;
use crate::failure::unexpected_reply;
use crate::layout::{Kind, Shard};
use crate::leases::RedisLeases;
use crate::renewal::{self, Renewer};
use crate::scan::scan;
use crate::settings::Settings;
use crate::subscriptions::Subscriptions;
use crate::takers;

/// Redis takes 512 MiB, but serves nobody else while a script copies a value.
const MAX_VALUE_LEN: usize = 64 << 20;
const MAX_KEY_LEN: usize = 64 << 10;
/// These limits keep each script of a long call short.
const KEYS_PER_SCRIPT: usize = 1000;
const BYTES_PER_SCRIPT: usize = 4 << 20;

const LIMITS: Limits = Limits::of_lengths(MAX_KEY_LEN, MAX_VALUE_LEN);

/// A store on Redis. It has every capability.
pub type RedisStore = Driven<Redis>;

/// The driver of a [`RedisStore`].
#[allow(missing_debug_implementations)] // No caller can get at one.
pub struct Redis {
    client: Arc<Client>,
    subscriptions: Arc<Subscriptions>,
    renewer: Mutex<Option<Renewer>>,
}

pub(crate) async fn open(url: StoreUrl) -> Result<RedisStore> {
    let mut settings = Settings::from_url(&url)?;
    let info = url.finish()?.with_limits(LIMITS);
    let pems = TlsFiles::read(settings.tls.take()).await?;
    let dialer = Dialer::new(pems, &settings);
    let mut client = Client::new(Discovery::new(settings, dialer));
    let reconnection = Arc::clone(&client.reconnection);
    let opening = async {
        client.load_epochs().await?;
        let Some(ttl) = client.settings().ttl else {
            return Ok(None);
        };
        renewal::renew(&client, ttl).await?;
        Renewer::start(&client, ttl).map(Some)
    };
    let renewer = reconnection.open(&info, opening).await?;
    let subscriptions = Subscriptions::new(client.settings().reconnect);
    let driver = Redis {
        client: Arc::new(client),
        subscriptions: Arc::new(subscriptions),
        renewer: Mutex::new(renewer),
    };
    Ok(Driven::new(driver, info))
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
            let batches = backend::batches(sizes, KEYS_PER_SCRIPT, BYTES_PER_SCRIPT).into_iter();
            (
                shard,
                batches.map(|batch| indices[batch].to_vec()).collect(),
            )
        });
        batched.collect()
    }

    /// A script may answer for only the first of its keys, since sizes are not known beforehand.
    async fn read_each<T>(&self, operation: &str, keys: &[&str]) -> Result<Vec<T>>
    where
        T: FromRedisValue + Default + Clone,
    {
        let plan = self.plan(keys.iter().map(|key| (*key, 0)));
        // The shards are read at once, so they share the bytes.
        let room = (BYTES_PER_SCRIPT / plan.len().max(1)).to_string();
        let arguments = &[room.as_bytes()];
        let reads = plan.into_iter().map(|(shard, batches)| async move {
            let name = |&index: &usize| self.client.layout().name(shard, Kind::Key, keys[index]);
            let (mut found, mut most) = (Vec::new(), KEYS_PER_SCRIPT);
            for mut unread in batches.iter().map(Vec::as_slice) {
                while !unread.is_empty() {
                    let names = unread.iter().take(most).map(name).collect();
                    let replies: Vec<T> =
                        self.client.ask(shard, operation, names, arguments).await?;
                    let (read, rest) = (unread.split_at_checked(replies.len()))
                        .filter(|(read, _)| !read.is_empty())
                        .ok_or_else(unexpected_reply)?;
                    found.extend(read.iter().copied().zip(replies));
                    // Among large values, the same names would be sent over and over.
                    (unread, most) = (rest, 2 * read.len());
                }
            }
            Ok::<_, Error>(found)
        });
        let mut replies = vec![T::default(); keys.len()];
        for (index, reply) in try_join_all(reads).await?.into_iter().flatten() {
            replies[index] = reply;
        }
        Ok(replies)
    }

    async fn change(&self, operation: &str, key: &str, arguments: &[&[u8]]) -> Result<WriteReply> {
        let (shard, name) = self.locate(Kind::Key, key);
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
        let listen = |key| async move {
            let listening =
                (self.subscriptions).listen(&self.client, self.locate(Kind::Key, key).1, None);
            Ok(listening.await?.map(drop))
        };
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
        let outcome = self.change("add", key, &[text.as_bytes()]).await?;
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
        let outcome = (self.change("compare_set", key, &[expected, desired])).await?;
        Ok(match outcome.is_done {
            true => Some(Bytes::copy_from_slice(desired)),
            false => (outcome.data.starts_with(b"=")).then(|| outcome.data.slice(1..)),
        })
    }

    fn offer_appending(self: Arc<Self>) -> Option<Arc<dyn AppendSource>> {
        Some(self)
    }

    fn offer_deletion(self: Arc<Self>) -> Option<Arc<dyn DeleteSource>> {
        Some(self)
    }

    fn offer_counting(self: Arc<Self>) -> Option<Arc<dyn CountSource>> {
        Some(self)
    }

    fn offer_listing(self: Arc<Self>) -> Option<Arc<dyn ListSource>> {
        Some(self)
    }

    fn offer_prefix_deletion(self: Arc<Self>) -> Option<Arc<dyn PrefixDeleteSource>> {
        Some(self)
    }

    fn offer_queues(self: Arc<Self>) -> Option<Arc<dyn QueueSource>> {
        Some(self)
    }

    fn offer_leases(self: Arc<Self>) -> Option<Arc<dyn LeaseSource>> {
        Some(Arc::new(RedisLeases {
            client: Arc::clone(&self.client),
            subscriptions: Arc::clone(&self.subscriptions),
        }))
    }

    async fn leave(&self) -> Result<()> {
        self.renewer.lock().take();
        // If this fails, another handle removes the receipts.
        Deadline::grace().run(self.client.remove_receipts()).await;
        self.subscriptions.disconnect();
        self.client.routes.disconnect();
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        (self.client.reconnection).explain(self.subscriptions.explain(error))
    }
}

#[async_trait]
impl AppendSource for Redis {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let limit = MAX_VALUE_LEN.to_string();
        let outcome = (self.change("append", key, &[bytes, limit.as_bytes()])).await?;
        match outcome.is_done {
            true => Ok(()),
            false => LIMITS.check_value_len(number(&outcome.data)?),
        }
    }
}

#[async_trait]
impl DeleteSource for Redis {
    async fn delete(&self, key: &str) -> Result<bool> {
        Ok(self.change("delete", key, &[]).await?.is_done)
    }
}

#[async_trait]
impl CountSource for Redis {
    async fn count(&self) -> Result<u64> {
        Ok(scan(&self.client, &[Kind::Key], "").await?.len() as u64)
    }
}

#[async_trait]
impl ListSource for Redis {
    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let names = scan(&self.client, &[Kind::Key], prefix).await?;
        let keys = names
            .iter()
            .filter_map(|name| self.client.layout().split(name));
        let mut keys: Vec<_> = keys.map(|(_, key)| key.to_owned()).collect();
        keys.sort_unstable();
        Ok(keys)
    }
}

#[async_trait]
impl PrefixDeleteSource for Redis {
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let layout = self.client.layout();
        let mut groups = BTreeMap::<(Shard, bool), Vec<String>>::new();
        for name in scan(&self.client, &[Kind::Key, Kind::Queue], prefix).await? {
            let shard = layout.split(&name).map(|(shard, _)| shard);
            if let Some(shard) = shard.filter(|shard| layout.shards().contains(shard)) {
                let is_key = name.starts_with(&layout.name(shard, Kind::Key, ""));
                groups.entry((shard, is_key)).or_default().push(name);
            }
        }
        let batches = |names: &[String]| {
            backend::batches(
                names.iter().map(String::len),
                KEYS_PER_SCRIPT,
                BYTES_PER_SCRIPT,
            )
        };
        let requests = groups.values().map(|names| batches(names).len()).sum();
        let deletions = groups
            .into_iter()
            .map(|((shard, is_key), names)| async move {
                let mut deleted = 0;
                for batch in batches(&names) {
                    let names = names[batch].to_vec();
                    let outcome = self.client.write(shard, "delete_all", names, &[]).await?;
                    deleted += number::<u64>(&outcome.data)?;
                }
                Ok(if is_key { deleted } else { 0 })
            });
        let counts = try_join_all(deletions).await;
        let deleted = counts.iter().flatten().sum();
        written_in_parts(requests, counts).map(|()| deleted)
    }
}

#[async_trait]
impl QueueSource for Redis {
    async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        let (shard, names) = self.client.layout().queue(queue);
        (self.client.write(shard, "push", names, &[item]).await).map(drop)
    }

    async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let (shard, names) = self.client.layout().queue(queue);
        let outcome = self.client.write(shard, "pop", names, &[]).await?;
        Ok(outcome.is_done.then_some(outcome.data))
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        let (shard, name) = self.locate(Kind::Queue, queue);
        self.client.ask(shard, "length", vec![name], &[]).await
    }

    async fn until_item(&self, queue: &str) -> Result<Wake> {
        takers::until_item(&self.client, &self.subscriptions, queue).await
    }
}
