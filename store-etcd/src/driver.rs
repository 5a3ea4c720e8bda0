//! The store's operations.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use store_core::backend::{self, Backoff, Deadline, Driven, Driver, QueueSource, Wake};
use store_core::internal::{
    self, Reconnection, TlsFiles, bad_url, reconnect_window, size_limits, written_in_parts,
};
use store_core::{Bytes, Error, Limits, Result, StoreUrl, async_trait};

use crate::EtcdStore;
use crate::client::Client;
use crate::layout::Layout;
use crate::members::Members;
use crate::messages::{Authenticate, Compare, KeyValue, Operation, Range};
use crate::watches::Watches;

const MAX_KEY_LEN: usize = 16 << 10;
const MAX_NAMESPACE_LEN: usize = 256;
/// etcd's 1.5 MiB for a request, less room for the key, twice, and for the guards.
const MAX_VALUE_LEN: usize = (1536 - 64) << 10;
/// Of etcd's 128 operations for a transaction, the guards take a few.
const KEYS_PER_TXN: usize = 120;
const BYTES_PER_TXN: usize = 1 << 20;
const TXNS_IN_FLIGHT: usize = 8;
const KEYS_PER_PAGE: i64 = 10_000;
const LONGEST_RACE_PAUSE: Duration = Duration::from_secs(1);

const LIMITS: Limits = size_limits(MAX_KEY_LEN, MAX_VALUE_LEN);

/// The driver of an [`EtcdStore`].
#[allow(missing_debug_implementations)] // No caller can get at one.
pub struct Etcd {
    client: Client,
    watches: Watches,
}

pub(crate) async fn open(url: StoreUrl) -> Result<EtcdStore> {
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
    let window = reconnect_window(&url)?;
    let tls = TlsFiles::from_url(&url, false)?;
    let info = url.finish()?.with_limits(LIMITS);

    let pems = TlsFiles::read(tls).await?;
    let (members, reconnection) = (
        Members::new(endpoints, login, pems)?,
        Reconnection::new(window),
    );
    let greeting = reconnection.persist(|| Client::greet(&members, &layout));
    let epoch = reconnection.open(&info, greeting).await?;
    let driver = Etcd {
        client: Client::new(members, reconnection, layout, epoch),
        watches: Watches::default(),
    };
    Ok(Driven::with_queues(driver, info))
}

/// What to do about something that was read.
enum Step<T> {
    Done(T),
    /// Make the change if the condition still holds, or else read again.
    Commit(Box<(Compare, Operation)>, T),
}

impl Etcd {
    /// Reads, decides and commits, until no other writer comes in between.
    async fn race<T>(
        &self,
        range: Range,
        decide: impl Fn(i64, Option<KeyValue>) -> Result<Step<T>>,
    ) -> Result<T> {
        let mut pauses = None::<Backoff>;
        loop {
            let started = Instant::now();
            let (revision, mut found) = self.client.read_one(range.clone()).await?;
            let (change, outcome) = match decide(revision, found.kvs.pop())? {
                Step::Done(outcome) => return Ok(outcome),
                Step::Commit(change, outcome) => (change, outcome),
            };
            let (condition, change) = *change;
            if self.client.commit(&[condition], &[change]).await? {
                return Ok(outcome);
            }
            // Someone else got through. Pausing for about a round's length thins the race out.
            let first = started.elapsed().max(Duration::from_millis(2));
            let pauses = pauses.get_or_insert_with(|| Backoff::new(first, LONGEST_RACE_PAUSE));
            pauses.pause().await;
        }
    }

    /// `decide` gives the outcome, and any new value. The comparison is by revision, so that two
    /// large values need not fit one request.
    async fn update<T>(
        &self,
        key: &str,
        decide: impl Fn(Option<Bytes>) -> Result<(T, Option<Bytes>)>,
    ) -> Result<T> {
        let key = self.client.layout.key(key);
        let step = |_, found: Option<KeyValue>| {
            let revision = found.as_ref().map_or(0, |found| found.mod_revision);
            Ok(match decide(found.map(|found| found.value))? {
                (outcome, None) => Step::Done(outcome),
                (outcome, Some(value)) => {
                    let unchanged = Compare::modified_at(key.clone(), revision);
                    let put = Operation::put(key.clone(), value, 0);
                    Step::Commit(Box::new((unchanged, put)), outcome)
                }
            })
        };
        self.race(Range::of(key.clone()), step).await
    }

    /// Deletes the first key in `range`, and gives its value.
    async fn take_first(&self, range: Range) -> Result<Option<Bytes>> {
        let step = |_, found: Option<KeyValue>| {
            Ok(found.map_or(Step::Done(None), |found| {
                let unchanged = Compare::modified_at(found.key.clone(), found.mod_revision);
                let change = Box::new((unchanged, Operation::delete(found.key)));
                Step::Commit(change, Some(found.value))
            }))
        };
        self.race(Range { limit: 1, ..range }, step).await
    }

    /// Gives a revision at or before all of the reads too.
    async fn read_each(&self, keys: &[&str], keys_only: bool) -> Result<(i64, Vec<Option<Bytes>>)> {
        let sizes = keys.iter().map(|key| key.len());
        let reads = internal::batches(sizes, KEYS_PER_TXN, BYTES_PER_TXN)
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

    /// Gives the revision that was read too.
    async fn count_under(&self, prefix: Bytes) -> Result<(i64, u64)> {
        let range = Range {
            count_only: true,
            ..Range::under(prefix)
        };
        let (revision, found) = self.client.read_one(range).await?;
        Ok((revision, found.count.unsigned_abs()))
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

    /// It watches one missing key at a time, chosen at random, which halves the rest on average.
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
            (self.watches.until_change(&self.client, &range, revision)).await?;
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
        let batches = internal::batches(sizes, KEYS_PER_TXN, BYTES_PER_TXN);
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
            self.client.commit(&[], &puts).await.map(drop)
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

    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let decide = |current: Option<Bytes>| {
            let longer = [&current.unwrap_or_default()[..], bytes].concat();
            LIMITS.check_value_len(longer.len())?;
            Ok(((), Some(longer.into())))
        };
        self.update(key, decide).await
    }

    async fn delete(&self, key: &str) -> Result<bool> {
        let range = Range {
            keys_only: true,
            ..Range::of(self.client.layout.key(key))
        };
        Ok(self.take_first(range).await?.is_some())
    }

    async fn count(&self) -> Result<u64> {
        Ok(self.count_under(self.client.layout.key("")).await?.1)
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let stem_len = self.client.layout.key("").len();
        let mut page = Range {
            keys_only: true,
            limit: KEYS_PER_PAGE,
            ..Range::under(self.client.layout.key(prefix))
        };
        let mut keys = Vec::new();
        loop {
            let (_, found) = self.client.read_one(page.clone()).await?;
            let names = found
                .kvs
                .iter()
                .filter_map(|entry| entry.key.get(stem_len..));
            keys.extend(names.flat_map(|name| String::from_utf8(name.to_vec())));
            match found.kvs.last() {
                Some(last) if found.more => page.key = [&last.key[..], b"\0"].concat().into(),
                _ => return Ok(keys),
            }
        }
    }

    async fn leave(&self) -> Result<()> {
        // If this fails, the lease expires.
        (Deadline::grace().run(self.client.receipts.revoke(&self.client.members))).await;
        self.watches.hang_up();
        self.client.members.hang_up();
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        self.client.reconnection.explain(error)
    }
}

impl QueueSource for Etcd {
    async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        let layout = &self.client.layout;
        let (item, range_end) = (
            Bytes::copy_from_slice(item),
            Range::under(layout.queue(queue)).range_end,
        );
        let step = |revision, _| {
            let key = layout.item(queue, revision);
            let is_last = Compare {
                range_end: range_end.clone(),
                ..Compare::has_version(key.clone(), 0)
            };
            let put = Operation::put(key, item.clone(), 0);
            Ok(Step::Commit(Box::new((is_last, put)), ()))
        };
        // Only the revision matters, so any small read will do.
        self.race(Range::of(layout.epoch()), step).await
    }

    async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        self.take_first(Range::under(self.client.layout.queue(queue)))
            .await
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        Ok(self.count_under(self.client.layout.queue(queue)).await?.1)
    }

    async fn until_item(self: &Arc<Self>, queue: &str) -> Result<Wake> {
        let prefix = self.client.layout.queue(queue);
        if let (revision, 0) = self.count_under(prefix.clone()).await? {
            let items = Range::under(prefix);
            (self.watches.until_change(&self.client, &items, revision)).await?;
        }
        Ok(Wake::default())
    }
}
