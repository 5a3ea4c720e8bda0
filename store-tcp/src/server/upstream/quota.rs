//! Keeps what a tenant stores in the upstream within its quota.
//!
//! The server counts what is there, and then follows its own clients' writes. Others may delete, so it counts
//! again before it refuses. No store lists its queues, so each has a note beside the data, with its mean item's length.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::{KeyDeletion, KeyListing, Queues, Result, Store, StoreExt};
use store_proto::server::Local;
use store_proto::{Command, Refused, Reply, names, parse_counter};
use tokio::sync::RwLock;
use tokio::time::Instant;

use super::backend::refusal;
use super::operations::OwnedCommand;
use super::source::Source;
use super::usage::{Queue, Usage};

/// Counting holds up the tenant's writes, so the next count waits so many times as long, and at least a second.
const PAUSE_FACTOR: u32 = 20;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const KEYS_AT_ONCE: usize = 64;

pub(super) struct Quota {
    notes: Arc<dyn Store>,
    limit: Mutex<Option<usize>>,
    /// `None` until it has been counted.
    usage: Mutex<Option<Usage>>,
    /// Writes share this while they are on their way, so that a count misses none.
    next_count: RwLock<Instant>,
}

impl Quota {
    pub(super) fn new(notes: Arc<dyn Store>) -> Self {
        Self {
            notes,
            limit: Mutex::default(),
            usage: Mutex::default(),
            next_count: RwLock::new(Instant::now()),
        }
    }

    /// Says whether there is now a limit that is new.
    pub(super) fn set_limit(&self, limit: Option<usize>) -> bool {
        let has_changed = std::mem::replace(&mut *self.limit.lock(), limit) != limit;
        self.usage.lock().take_if(|_| has_changed);
        has_changed && limit.is_some()
    }

    /// The bytes that are used, and the limit.
    pub(super) fn figures(&self) -> Option<(u64, u64)> {
        let used = (self.usage.lock().as_ref()).map_or(0, |usage| usage.budget.used());
        Some((used as u64, (*self.limit.lock())? as u64))
    }

    /// Awaits `carrying_out` if there is room for the `command`.
    pub(super) async fn within(
        &self,
        source: &Source,
        command: &OwnedCommand,
        carrying_out: impl Future<Output = Result<Reply>>,
    ) -> Result<Reply, Refused> {
        let mut has_counted = false;
        let sharing = loop {
            if !command.writes() || self.limit.lock().is_none() {
                break None;
            }
            let next_count = self.next_count.read().await;
            let charged = (self.usage.lock().as_mut()).map(|usage| usage.charge(command));
            match (charged, command) {
                (Some(Ok(Some(mean))), Command::Push(queue, _)) => {
                    let (name, mean) = (names::name(queue), mean.to_string());
                    let noting = source.held(|| self.notes.set(&name, mean.as_bytes()));
                    noting.await.map_err(refusal)?;
                    break Some(next_count);
                }
                // A barrier waits for other writes, which a count would hold up.
                (Some(Ok(_)), Command::Barrier(..)) => break None,
                (Some(Ok(_)), _) => break Some(next_count),
                (Some(Err(refused)), _) if has_counted || Instant::now() < *next_count => {
                    return Err(refused);
                }
                _ => drop(next_count),
            }
            self.count(source).await.map_err(refusal)?;
            has_counted = true;
        };
        let reply = carrying_out.await.map_err(refusal)?;
        if let (Some(usage), Some(_)) = (&mut *self.usage.lock(), sharing) {
            usage.settle(command, &reply);
        }
        Ok(reply)
    }

    /// It does nothing if a count is fresh.
    pub(super) async fn count(&self, source: &Source) -> Result<()> {
        let (mut next_count, began) = (self.next_count.write().await, Instant::now());
        let is_due = began >= *next_count || self.usage.lock().is_none();
        let Some(limit) = self.limit.lock().filter(|_| is_due) else {
            return Ok(());
        };
        let usage = source
            .held(|| self.read_usage(source.store(), limit))
            .await?;
        *self.usage.lock() = Some(usage).filter(|_| *self.limit.lock() == Some(limit));
        *next_count = Instant::now() + SHORTEST_PAUSE.max(PAUSE_FACTOR * began.elapsed());
        Ok(())
    }

    async fn read_usage(&self, store: &dyn Store, limit: usize) -> Result<Usage> {
        let mut usage = Usage::new(Local::share_of_data(limit));
        let all = store.capability::<dyn KeyListing>()?.list_keys("").await?;
        for some in all.chunks(KEYS_AT_ONCE) {
            for (name, value) in some.iter().zip(store.try_multi_get(some).await?) {
                let len = value.map(|value| value.len());
                (names::key(name).iter()).for_each(|key| usage.set_key(key, len));
            }
        }
        for name in (self.notes.capability::<dyn KeyListing>()?.list_keys("")).await? {
            let len = store.capability::<dyn Queues>()?.queue_len(&name).await? as usize;
            let (Some(key), 1..) = (names::key(&name), len) else {
                (self
                    .notes
                    .capability::<dyn KeyDeletion>()?
                    .delete_key(&name))
                .await?;
                continue;
            };
            let mean = self.notes.try_get(&name).await?;
            let noted = mean.and_then(|mean| parse_counter(&mean)?.try_into().ok());
            let bytes = len.saturating_mul(noted.unwrap_or(0)).min(2 * limit);
            let known = self.usage.lock().as_ref().map(|known| known.queue(&key));
            let known = known.filter(|known| known.len == len);
            usage.set_queue(&key, known.unwrap_or(Queue { len, bytes, noted }));
        }
        Ok(usage)
    }
}
