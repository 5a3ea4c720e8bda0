//! Carries out a request on the upstream, with the replies that PyTorch's server would give.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use store_core::backend::not_an_integer;
use store_core::internal::borrowed;
use store_core::{Appending, Bytes, ErrorKind, KeyDeletion, Queues, Result, StoreExt};

use super::request::{Asker, Outcome, Read, Request};
use super::state::Upstream;
use crate::protocol::names::name;
use crate::protocol::{JOIN_KEY, parse_counter};

/// A key weighs one, and so does each KiB. A batch of sets is about this heavy at most, so that none waits long
/// for those that it is merged with.
const BATCH_WEIGHT: usize = 100;
/// A heavier set goes alone.
const MERGED_WEIGHT: usize = 16;

impl Upstream {
    pub(in crate::server) async fn carry_out(
        self: &Arc<Self>,
        request: Request,
        asker: Asker,
    ) -> Result<Outcome> {
        let (store, queues) = (&*self.store, || self.store.capability::<dyn Queues>());
        Ok(match request {
            Request::Read(read, keys) => self.read(read, asker, keys).await?,
            Request::Wait(mut names)
                if asker == Asker::Stock && names.len() == 1 && queues().is_ok() =>
            {
                (self.wait_in_line(names.remove(0)).await).map(|()| Outcome::Ready)?
            }
            Request::Wait(names) => self.wait(&names, asker).await.map(|()| Outcome::Ready)?,
            Request::Barrier(key, world_size) => self
                .barrier(key, world_size)
                .await
                .map(|()| Outcome::Ready)?,
            Request::Set(pairs) => self.set(pairs).await.map(|()| Outcome::Done)?,
            Request::Add(key, delta) => Outcome::Number(self.add(key, delta).await?),
            Request::Append(key, bytes) => {
                let appending = store.capability::<dyn Appending>()?;
                self.held(|| appending.append(&key, &bytes))
                    .await
                    .map(|()| Outcome::Done)?
            }
            Request::CompareSet(key, expected, desired) => {
                let after = self
                    .held(|| store.compare_set(&key, &expected, &desired))
                    .await?;
                let after = after.map(|value| self.fetches.counted(value));
                Outcome::Value(after.or((asker == Asker::Stock).then_some(expected)))
            }
            Request::Delete(key) => {
                let deletion = store.capability::<dyn KeyDeletion>()?;
                Outcome::Number(self.held(|| deletion.delete_key(&key)).await?.into())
            }
            Request::Count => Outcome::Number(self.held(|| self.count(asker)).await?),
            Request::List(prefix) => {
                Outcome::Keys(self.held(|| self.list(prefix.as_deref())).await?)
            }
            Request::CountPrefix(prefix) => {
                Outcome::Number(self.held(|| self.count_prefix(&prefix)).await?)
            }
            Request::DeletePrefix(prefix) => Outcome::Number(self.delete_prefix(&prefix).await?),
            Request::Push(queue, item) => {
                let queues = queues()?;
                self.held(|| queues.queue_push(&queue, &item))
                    .await
                    .map(|()| Outcome::Done)?
            }
            Request::Pop(queue) => {
                let queues = queues()?;
                let item = self.held(|| queues.queue_try_pop(&queue)).await?;
                self.lines.note_pop(&queue);
                self.tickets.note_pop(&queue);
                let left = match (asker, &item) {
                    // Nothing may fail now that the item is taken.
                    (Asker::Stock, Some(_)) => queues.queue_len(&queue).await.unwrap_or(0),
                    _ => 0,
                };
                let len_before = usize::from(item.is_some()) + left as usize;
                Outcome::Popped(item.map(|item| self.fetches.counted(item)), len_before)
            }
        })
    }

    pub(super) async fn read(
        self: &Arc<Self>,
        read: Read,
        asker: Asker,
        keys: Arc<[String]>,
    ) -> Result<Outcome> {
        let this = Arc::clone(self);
        let send = move |(read, asker, keys): (_, _, Arc<[String]>), askers: Vec<()>| {
            let this = Arc::clone(&this);
            async move { vec![this.held(|| this.read_now(read, asker, &keys)).await; askers.len()] }
        };
        self.reads.submit((read, asker, keys), (), send).await
    }

    async fn read_now(&self, read: Read, asker: Asker, keys: &[String]) -> Result<Outcome> {
        let store = &*self.store;
        Ok(match (read, keys, &self.root) {
            (Read::QueueLen, ..) => {
                let queue = keys.first().map_or("", String::as_str);
                Outcome::Number(store.capability::<dyn Queues>()?.queue_len(queue).await? as i64)
            }
            (_, [key], Some(root)) if *key == name(JOIN_KEY) => {
                let joined = Some(root.ranks_joined().await?).filter(|joined| *joined != 0);
                match read {
                    Read::Get => {
                        Outcome::Values([joined.map(|joined| joined.to_string().into())].into())
                    }
                    Read::Presence => Outcome::Flags(vec![joined.is_some()]),
                    _ => Outcome::Flag(joined.is_some()),
                }
            }
            (Read::Check, ..) => Outcome::Flag(self.are_present(&borrowed(keys), asker).await?),
            (Read::Presence, ..) => Outcome::Flags(self.presence(keys).await?),
            (Read::Get, ..) => Outcome::Values(self.fetches.page(store, keys).await?.into()),
        })
    }

    async fn set(self: &Arc<Self>, pairs: Vec<(String, Bytes)>) -> Result<()> {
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
        self.held(|| self.store.multi_set(&pairs)).await
    }

    /// Sums wrap, as in PyTorch, so none of those that are merged can fail by itself.
    pub(super) async fn add(self: &Arc<Self>, key: String, delta: i64) -> Result<i64> {
        let this = Arc::clone(self);
        let send = move |key: String, deltas: Vec<i64>| {
            let this = Arc::clone(&this);
            async move {
                let sum = deltas.iter().copied().fold(0, i64::wrapping_add);
                let mut total = this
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
        let sum = match self.root.as_ref().filter(|_| is_join) {
            Some(root) => root.join(delta).await,
            None => self.store.add(key, delta).await,
        };
        match sum {
            Ok(sum) if is_join => self.ranks_joined.store(sum, Ordering::Relaxed),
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
            let value = self.store.try_get(key).await?;
            let count = value.as_deref().map_or(Some(0), parse_counter);
            let count = count.ok_or_else(|| not_an_integer(key))?;
            // Two servers that wrote the same sum could not tell whose it was, so the store adds where it can.
            let (wrapped, has_overflowed) = count.overflowing_add(delta);
            let desired = if has_overflowed { wrapped } else { count }.to_string();
            let before = value.unwrap_or_default();
            let after = (self.store.compare_set(key, &before, desired.as_bytes())).await?;
            if has_overflowed && after.is_some_and(|after| after == desired) {
                return Ok(wrapped);
            }
            match self.store.add(key, delta).await {
                Err(error) if error.kind() == ErrorKind::NotAnInteger => {}
                sum => return sum,
            }
        }
    }
}
