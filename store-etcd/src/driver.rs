//! The store's operations.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use store_core::backend::{
    self, AppendSource, CountSource, Deadline, DeleteSource, Driven, Driver, LeaseSource,
    ListSource, PrefixDeleteSource, QueueSource, Reconnection, TlsFiles, Wake, bad_url,
    written_in_parts,
};
use store_core::{Bytes, Error, Limits, Result, StoreUrl, async_trait};

use crate::client::Client;
use crate::failure::is_full;
use crate::layout::Layout;
use crate::leases::{EtcdLeases, find_min_ttl};
use crate::members::Members;
use crate::messages::{Authenticate, Compare, Delete, KeyValue, NO_DELETIONS, Operation, Range};
use crate::prefixes;
use crate::queue_heads::QueueHeads;
use crate::race::WriteRace;
use crate::takers;
use crate::url::reject_inner_schemes;
use crate::watches::Watches;

const MAX_KEY_LEN: usize = 16 << 10;
const MAX_NAMESPACE_LEN: usize = 256;
/// etcd's 1.5 MiB for a request, less room for the key, three times, and for the guards.
const MAX_VALUE_LEN: usize = (1536 - 64) << 10;
/// Of etcd's 128 operations for a transaction, the guards take a few.
const KEYS_PER_TXN: usize = 120;
const BYTES_PER_TXN: usize = 1 << 20;
const TXNS_IN_FLIGHT: usize = 8;

const LIMITS: Limits = Limits::of_lengths(MAX_KEY_LEN, MAX_VALUE_LEN);

/// A store on etcd. It has every capability.
pub type EtcdStore = Driven<Etcd>;

/// The driver of an [`EtcdStore`].
#[allow(missing_debug_implementations)] // No caller can get at one.
pub struct Etcd {
    client: Arc<Client>,
    watches: Arc<Watches>,
    queue_heads: QueueHeads,
    min_lease_ttl: Duration,
}

pub(crate) async fn open(url: StoreUrl) -> Result<EtcdStore> {
    reject_inner_schemes(&url)?;
    url.reject_path()?;
    let endpoints = url.endpoints(Some(2379))?;
    let login = match (url.username(), url.password()) {
        (None, None) => None,
        (Some(name), Some(password)) => Some(Authenticate {
            name: name.to_owned(),
            password: password.to_owned(),
        }),
        _ => {
            return Err(bad_url(
                "etcd needs both user and password; write etcd://USER:PASSWORD@HOST",
            ));
        }
    };
    let namespace = url.option("namespace").unwrap_or("rankstore");
    if !(1..=MAX_NAMESPACE_LEN).contains(&namespace.len())
        || format!("{namespace}/").contains("/v1/")
    {
        return Err(bad_url(
            "namespace must have 1 to 256 bytes, and no /v1 in it",
        ));
    }
    let layout = Layout::new(namespace);
    let reconnection = Reconnection::from_url(&url)?;
    let tls = TlsFiles::from_url(&url, false)?;
    let info = url.finish()?.with_limits(LIMITS);

    let pems = TlsFiles::read(tls).await?;
    let members = Members::new(endpoints, login, pems)?;
    let loading = reconnection.retry(|| async {
        let history = Client::load_history(&members, &layout).await?;
        Ok((history, find_min_ttl(&members).await?))
    });
    let (history, min_lease_ttl) = reconnection.open(&info, loading).await?;
    let driver = Etcd {
        client: Arc::new(Client::new(members, reconnection, layout, history)),
        queue_heads: QueueHeads::default(),
        watches: Arc::default(),
        min_lease_ttl,
    };
    Ok(Driven::new(driver, info))
}

impl Etcd {
    fn race(&self, action: &str, name: &str) -> WriteRace<'_> {
        WriteRace::new(&self.client, self.client.layout.turn(action, name))
    }

    /// `decide` gives the outcome, and any new value. The comparison is by revision, so that two
    /// large values need not fit one request.
    async fn update<T>(
        &self,
        key: &str,
        decide: impl Fn(Option<Bytes>) -> Result<(T, Option<Bytes>)>,
    ) -> Result<T> {
        let (mut race, key) = (self.race("update", key), self.client.layout.key(key));
        loop {
            let found = race.read(Range::of(key.clone())).await?.1.kvs.pop();
            let revision = found.as_ref().map_or(0, |found| found.mod_revision);
            let (outcome, value) = match decide(found.map(|found| found.value)) {
                Ok((outcome, Some(value))) => (outcome, value),
                unchanged => {
                    race.withdraw().await;
                    return Ok(unchanged?.0);
                }
            };
            let unchanged = Compare::modified_at(key.clone(), revision);
            let put = Operation::put(key.clone(), value, 0);
            if race.commit(unchanged, put).await? {
                return Ok(outcome);
            }
        }
    }

    /// Deletes what `race` has found, and gives its value, unless it is time to read again.
    async fn take(&self, race: &mut WriteRace<'_>, found: KeyValue) -> Result<Option<Bytes>> {
        let unchanged = Compare::modified_at(found.key.clone(), found.mod_revision);
        match (race.commit(unchanged, Operation::delete(found.key.clone()))).await {
            Err(error) if is_full(&error) && !error.outcome_unknown() => {
                let delete = Delete {
                    prev_kv: true,
                    ..Delete::of(Range::of(found.key))
                };
                let mut deleted = self.client.delete_once(delete).await?.prev_kvs;
                Ok(deleted.pop().map(|deleted| deleted.value))
            }
            is_deleted => Ok(is_deleted?.then_some(found.value)),
        }
    }

    /// Gives a revision at or before all of the reads too.
    async fn read_each(&self, keys: &[&str], keys_only: bool) -> Result<(i64, Vec<Option<Bytes>>)> {
        let sizes = keys.iter().map(|key| key.len());
        let reads = backend::batches(sizes, KEYS_PER_TXN, BYTES_PER_TXN)
            .into_iter()
            .map(|batch| {
                let ranges = keys[batch].iter().map(|key| Range {
                    keys_only,
                    ..Range::of(self.client.layout.key(key))
                });
                self.client.read(ranges.collect())
            });
        let readings: Vec<_> = stream::iter(Vec::from_iter(reads))
            .buffered(TXNS_IN_FLIGHT)
            .try_collect()
            .await?;
        let revision = readings.iter().map(|reading| reading.revision).min();
        let ranges = readings.into_iter().flat_map(|reading| reading.ranges);
        let values = ranges.map(|mut range| range.kvs.pop().map(|found| found.value));
        Ok((revision.unwrap_or(0), values.collect()))
    }

    async fn count_under(&self, prefix: Bytes) -> Result<u64> {
        let range = Range {
            count_only: true,
            ..Range::under(prefix)
        };
        Ok(self.client.read_one(range).await?.1.count.unsigned_abs())
    }
}

#[async_trait]
impl Driver for Etcd {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        Ok(self.read_each(keys, false).await?.1)
    }

    async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
        let (_, values) = self.read_each(keys, true).await?;
        Ok(values.iter().map(Option::is_some).collect())
    }

    /// The wait watches one missing key at a time, chosen at random, which halves the rest on average.
    async fn until_present(&self, keys: &[&str]) -> Result<()> {
        let mut missing = keys.to_vec();
        loop {
            let (revision, values) = self.read_each(&missing, true).await?;
            let mut values = values.iter();
            missing.retain(|_| !matches!(values.next(), Some(Some(_))));
            let Some(key) = fastrand::choice(&missing) else {
                return Ok(());
            };
            let range = Range::of(self.client.layout.key(key));
            (self
                .watches
                .until_change(&self.client, &range, revision, &[NO_DELETIONS]))
            .await?;
        }
    }

    async fn write(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        // A transaction may not put one key twice.
        let last: HashMap<_, _> = (pairs.iter().map(|(key, _)| *key).zip(0..)).collect();
        let kept = pairs
            .iter()
            .zip(0..)
            .filter(|((key, _), index)| last[key] == *index);
        let pairs: Vec<_> = kept.map(|(pair, _): (_, usize)| *pair).collect();
        let sizes = pairs.iter().map(|(key, value)| key.len() + value.len());
        let batches = backend::batches(sizes, KEYS_PER_TXN, BYTES_PER_TXN);
        let requests = batches.len();
        let pairs = &pairs;
        let commit = |batch: std::ops::Range<usize>| async move {
            let puts = Vec::from_iter(pairs[batch].iter().map(|(key, value)| {
                Operation::put(
                    self.client.layout.key(key),
                    Bytes::copy_from_slice(value),
                    0,
                )
            }));
            self.client.write(&puts).await.map(drop)
        };
        let writing = stream::iter(batches)
            .map(Ok)
            .try_for_each_concurrent(TXNS_IN_FLIGHT, commit);
        written_in_parts(requests, writing.await)
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let decide = |current: Option<Bytes>| {
            let sum = backend::add_to_counter(key, current.as_deref(), delta)?;
            let is_unchanged = delta == 0 && current.is_some();
            Ok((sum, (!is_unchanged).then(|| sum.to_string().into())))
        };
        self.update(key, decide).await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        let desired = Some(Bytes::copy_from_slice(desired));
        let decide = |current: Option<Bytes>| {
            Ok(
                match backend::compare_matches(current.as_deref(), expected) {
                    true => (desired.clone(), desired.clone()),
                    false => (current, None),
                },
            )
        };
        self.update(key, decide).await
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
        Some(Arc::new(EtcdLeases {
            client: Arc::clone(&self.client),
            watches: Arc::clone(&self.watches),
            min_ttl: self.min_lease_ttl,
        }))
    }

    async fn leave(&self) -> Result<()> {
        // If this fails, the lease expires.
        (Deadline::grace().run(self.client.receipts.revoke(&self.client.members))).await;
        self.watches.disconnect();
        self.client.members.disconnect();
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        self.client.reconnection.explain(error)
    }
}

#[async_trait]
impl AppendSource for Etcd {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let decide = |current: Option<Bytes>| {
            let longer = [&current.unwrap_or_default()[..], bytes].concat();
            LIMITS.check_value_len(longer.len())?;
            Ok(((), Some(longer.into())))
        };
        self.update(key, decide).await
    }
}

#[async_trait]
impl DeleteSource for Etcd {
    async fn delete(&self, key: &str) -> Result<bool> {
        let (mut race, key) = (self.race("update", key), self.client.layout.key(key));
        while let Some(found) = race
            .read(Range::presence_of(key.clone()))
            .await?
            .1
            .kvs
            .pop()
        {
            if self.take(&mut race, found).await?.is_some() {
                return Ok(true);
            }
        }
        race.withdraw().await;
        Ok(false)
    }
}

#[async_trait]
impl CountSource for Etcd {
    async fn count(&self) -> Result<u64> {
        self.count_prefix("").await
    }
}

#[async_trait]
impl ListSource for Etcd {
    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let prefix_len = self.client.layout.key("").len();
        let names = prefixes::names_under(&self.client, self.client.layout.key(prefix)).await?;
        let keys = names.iter().filter_map(|name| name.get(prefix_len..));
        Ok(keys
            .flat_map(|key| String::from_utf8(key.to_vec()))
            .collect())
    }

    async fn count_prefix(&self, prefix: &str) -> Result<u64> {
        self.count_under(self.client.layout.key(prefix)).await
    }
}

#[async_trait]
impl PrefixDeleteSource for Etcd {
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        prefixes::delete_prefix(&self.client, prefix).await
    }
}

#[async_trait]
impl QueueSource for Etcd {
    async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        let layout = &self.client.layout;
        let (item, range_end) = (
            Bytes::copy_from_slice(item),
            Range::under(layout.queue(queue)).range_end,
        );
        let mut race = self.race("push", queue);
        loop {
            // Only the revision matters, so any small read will do.
            let (revision, _) = race.read(Range::presence_of(layout.epoch())).await?;
            let key = layout.item(queue, revision);
            let is_last = Compare {
                range_end: range_end.clone(),
                ..Compare::has_version(key.clone(), 0)
            };
            let put = Operation::put(key, item.clone(), 0);
            if race.commit(is_last, put).await? {
                return Ok(());
            }
        }
    }

    async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let (mut race, layout) = (self.race("pop", queue), &self.client.layout);
        while let Some(head) = self.queue_heads.find(&mut race, layout, queue).await? {
            if let Some(item) = self.take(&mut race, head).await? {
                return Ok(Some(item));
            }
        }
        race.withdraw().await;
        Ok(None)
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        self.count_under(self.client.layout.queue(queue)).await
    }

    async fn until_item(&self, queue: &str) -> Result<Wake> {
        takers::until_item(&self.client, &self.watches, queue).await
    }
}
