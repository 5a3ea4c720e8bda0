//! The reads, sets and adds that many clients make at once, merged into few requests to the upstream.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use store_core::backend::{borrowed, not_an_integer};
use store_core::{Bytes, ErrorKind, Queues, Result, StoreExt};
use store_proto::names::{JOIN_KEY, name};
use store_proto::server::Origin;
use store_proto::{Reply, parse_counter};
use tokio::time::Instant;

use super::batcher::{Batcher, Order};
use super::fetches::Fetches;
use super::gathering::{Gathering, NCCL_POLLED_KEY};
use super::source::Source;
use crate::stock;

/// A key weighs one, and so does each KiB. A batch of sets is about this heavy at most, so that none waits long
/// for those that it is merged with.
const BATCH_WEIGHT: usize = 100;
/// A heavier set goes alone.
const MERGED_WEIGHT: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Read {
    Get,
    Check,
    Presence,
    QueueLen,
}

type Reads = Batcher<(Read, Origin, Arc<[String]>), (), Reply>;

pub(super) struct Merged {
    source: Arc<Source>,
    fetches: Arc<Fetches>,
    reads: Reads,
    /// A relay's checks of [`NCCL_POLLED_KEY`]. Other servers hold nothing, and merge those as any read.
    polls: Option<Reads>,
    adds: Batcher<String, i64, i64>,
    /// By the number of their batch.
    sets: Batcher<usize, Vec<(String, Bytes)>, ()>,
    /// The weight of all sets that were merged so far. It gives each its batch.
    weight_of_sets: AtomicUsize,
}

impl Merged {
    pub(super) fn new(source: Arc<Source>, fetches: Arc<Fetches>) -> Self {
        let brief = match source.root() {
            Some(_) => Gathering::Brief { last_merged: None },
            None => Gathering::None,
        };
        let polls = source.root().map(|_| {
            let since = Instant::now();
            Batcher::new(Gathering::OnTheBeat { since }, Order::Overlapping)
        });
        Self {
            source,
            fetches,
            reads: Batcher::new(brief, Order::InTurn),
            polls,
            adds: Batcher::new(brief, Order::InTurn),
            sets: Batcher::new(brief, Order::Overlapping),
            weight_of_sets: 0.into(),
        }
    }

    pub(super) async fn read(
        self: &Arc<Self>,
        read: Read,
        origin: Origin,
        keys: Arc<[String]>,
    ) -> Result<Reply> {
        let this = Arc::clone(self);
        let send = move |(read, origin, keys): (_, _, Arc<[String]>), askers: Vec<()>| {
            let this = Arc::clone(&this);
            async move {
                vec![
                    this.source
                        .held(|| this.read_now(read, origin, &keys))
                        .await;
                    askers.len()
                ]
            }
        };
        let is_polled = |key: &str| key.rsplit('/').next() == Some(NCCL_POLLED_KEY);
        let batcher = match (read, &keys[..], &self.polls) {
            (Read::Check, [key], Some(polls)) if is_polled(key) => polls,
            _ => &self.reads,
        };
        batcher.submit((read, origin, keys), (), send).await
    }

    async fn read_now(&self, read: Read, origin: Origin, keys: &[String]) -> Result<Reply> {
        let store = self.source.store();
        Ok(match (read, keys, self.source.root()) {
            (Read::QueueLen, ..) => {
                let queue = keys.first().map_or("", String::as_str);
                Reply::Number(store.capability::<dyn Queues>()?.queue_len(queue).await? as i64)
            }
            (_, [key], Some(root)) if *key == name(JOIN_KEY) => {
                let joined = Some(root.ranks_joined().await?).filter(|joined| *joined != 0);
                match read {
                    Read::Get => {
                        Reply::Values([joined.map(|joined| joined.to_string().into())].into())
                    }
                    Read::Presence => Reply::Flags(vec![joined.is_some()]),
                    _ => Reply::Flag(joined.is_some()),
                }
            }
            (Read::Check, ..) => Reply::Flag(match origin {
                Origin::Native => store.check(&borrowed(keys)).await?,
                Origin::Stock | Origin::Taker => stock::check(store, &borrowed(keys)).await?,
            }),
            (Read::Presence, ..) => {
                let absent = store.absent(keys).await?;
                Reply::Flags(keys.iter().map(|key| !absent.contains(key)).collect())
            }
            (Read::Get, ..) => Reply::Values(self.fetches.page(&self.source, keys).await?.into()),
        })
    }

    pub(super) async fn set(self: &Arc<Self>, pairs: Vec<(String, Bytes)>) -> Result<()> {
        let bytes: usize = pairs
            .iter()
            .map(|(key, value)| key.len() + value.len())
            .sum();
        let weight = pairs.len() + (bytes >> 10);
        if weight > MERGED_WEIGHT {
            return self.set_now(&[pairs]).await;
        }
        let batch = self.weight_of_sets.fetch_add(weight, Ordering::Relaxed) / BATCH_WEIGHT;
        let this = Arc::clone(self);
        let send = move |_, all: Vec<Vec<(String, Bytes)>>| {
            let this = Arc::clone(&this);
            async move {
                let mut outcomes = Vec::new();
                match this.set_now(&all).await {
                    // What the upstream refuses must not fail the others.
                    Err(error) if all.len() > 1 && !error.outcome_unknown() => {
                        for own in all.chunks(1) {
                            outcomes.push(this.set_now(own).await);
                        }
                    }
                    outcome => outcomes.resize(all.len(), outcome),
                }
                outcomes
            }
        };
        self.sets.submit(batch, pairs, send).await
    }

    async fn set_now(&self, all: &[Vec<(String, Bytes)>]) -> Result<()> {
        let pairs = Vec::from_iter(
            all.iter()
                .flatten()
                .map(|(key, value)| (&**key, &value[..])),
        );
        self.source
            .held(|| self.source.store().multi_set(&pairs))
            .await
    }

    /// Sums wrap, as in PyTorch, so none of those that are merged can fail by itself.
    pub(super) async fn add(self: &Arc<Self>, key: String, delta: i64) -> Result<i64> {
        let this = Arc::clone(self);
        let send = move |key: String, deltas: Vec<i64>| {
            let this = Arc::clone(&this);
            async move {
                let sum = deltas.iter().copied().fold(0, i64::wrapping_add);
                let mut total = this
                    .source
                    .held(|| this.add_now(&key, sum))
                    .await
                    .map(|after| after.wrapping_sub(sum));
                let totals = deltas.into_iter().map(|delta| {
                    total = total.clone().map(|total| total.wrapping_add(delta));
                    total.clone()
                });
                totals.collect()
            }
        };
        self.adds.submit(key, delta, send).await
    }

    async fn add_now(&self, key: &str, delta: i64) -> Result<i64> {
        let is_join = key == name(JOIN_KEY);
        let sum = match self.source.root().filter(|_| is_join) {
            Some(root) => root.join(delta).await,
            None => self.source.store().add(key, delta).await,
        };
        match sum {
            Ok(sum) if is_join => self.source.note_ranks_joined(sum),
            Err(error) if error.kind() == ErrorKind::NotAnInteger && !error.outcome_unknown() => {
                return self.add_leniently(key, delta).await;
            }
            _ => {}
        }
        sum
    }

    /// For a value such as `12abc`, or a sum that overflows, which only PyTorch's rules allow.
    async fn add_leniently(&self, key: &str, delta: i64) -> Result<i64> {
        loop {
            let value = self.source.store().try_get(key).await?;
            let count = value.as_deref().map_or(Some(0), parse_counter);
            let count = count.ok_or_else(|| not_an_integer(key))?;
            // Two servers that wrote the same sum could not tell whose it was, so the store adds where it can.
            let (wrapped, has_overflowed) = count.overflowing_add(delta);
            let desired = if has_overflowed { wrapped } else { count }.to_string();
            let before = value.unwrap_or_default();
            let after = (self
                .source
                .store()
                .compare_set(key, &before, desired.as_bytes()))
            .await?;
            if has_overflowed && after.is_some_and(|after| after == desired) {
                return Ok(wrapped);
            }
            match self.source.store().add(key, delta).await {
                Err(error) if error.kind() == ErrorKind::NotAnInteger => {}
                sum => return sum,
            }
        }
    }
}
