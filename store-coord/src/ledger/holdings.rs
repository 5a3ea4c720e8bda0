//! What each worker of a run with a ttl holds. Workers are numbered by a counter, so nothing is listed.

use std::sync::Arc;
use std::time::Duration;

use rangemap::RangeSet;
use store_core::backend::nonce;
use store_core::{Bytes, Result, Store, StoreExt};

use super::journal::{Journal, replay};
use super::keys::RunKeys;
use crate::chunked::{self, chunk_key, chunk_len};
use crate::keys::{KEYS_PER_LOOKUP, read_json, remove, run_all};
use crate::parts::Liveness;

/// So many workers are looked for at a time, whatever the counter says.
const WORKERS_PER_READ: u64 = 1 << 16;
/// Every claim writes the head, so past this length its text moves to a chunk.
const LONGEST_HEAD: usize = 1024;
const NONCE_LEN: usize = 16;

#[derive(PartialEq)]
pub(super) enum Holding {
    /// The worker is in the middle of a claim, so any item may be its own.
    Changing,
    /// The worker's items, some of which may be finished.
    Items(RangeSet<u64>),
}

#[derive(Clone)]
pub(super) struct Holdings {
    pub(super) liveness: Liveness,
    keys: RunKeys,
}

fn worker_id(number: u64) -> String {
    format!("{number:016x}")
}

impl Holdings {
    pub(super) fn new(store: Arc<dyn Store>, keys: RunKeys, ttl: Duration) -> Self {
        Self {
            liveness: Liveness::new(store, keys.liveness_prefix(), ttl),
            keys,
        }
    }

    fn store(&self) -> &dyn Store {
        &*self.liveness.store
    }

    pub(super) async fn new_worker(&self) -> Result<String> {
        let number = self.store().add(&self.keys.worker_counter(), 1).await?;
        Ok(worker_id(number.unsigned_abs()))
    }

    /// The ids of all workers that there have been, in batches.
    pub(super) async fn workers(&self) -> Result<impl Iterator<Item = Vec<String>> + use<>> {
        let count: u64 = read_json(self.store(), &self.keys.worker_counter())
            .await?
            .unwrap_or(0);
        let firsts = (1..=count).step_by(WORKERS_PER_READ as usize);
        Ok(firsts.map(move |first| {
            let numbers = (first..=count).take(WORKERS_PER_READ as usize);
            numbers.map(worker_id).collect()
        }))
    }

    pub(super) async fn begin_change(&self, worker: &str) -> Result<()> {
        chunked::write(self.store(), &self.keys.holding(worker), b"").await
    }

    /// Writes the journal. [`begin_change`](Self::begin_change) must come first, since chunks are not replaced in one step.
    pub(super) async fn end_change(&self, worker: &str, journal: &mut Journal) -> Result<()> {
        let (store, key) = (self.store(), self.keys.holding(worker));
        let chunk_len = chunk_len(store);
        if journal.tail.len() + NONCE_LEN > chunk_len.min(LONGEST_HEAD) {
            for bytes in std::mem::take(&mut journal.tail).chunks(chunk_len) {
                journal.chunks += 1;
                journal.last_chunk = journal.last_chunk.max(journal.chunks);
                store.set(&chunk_key(&key, journal.chunks), bytes).await?;
            }
        }
        self.remove_chunks_after(journal.chunks, worker, journal)
            .await?;
        // The nonce makes each head differ from the last.
        let nonce = nonce();
        let head = [
            &journal.chunks.to_le_bytes(),
            &nonce.as_bytes()[..NONCE_LEN],
            &journal.tail,
        ];
        store.set(&key, &head.concat()).await
    }

    /// Other workers find chunks only from the first on, so they miss any that a worker added after it was written off.
    pub(super) async fn remove_chunks_after(
        &self,
        chunk: u32,
        worker: &str,
        journal: &mut Journal,
    ) -> Result<()> {
        while journal.last_chunk > chunk {
            remove(
                self.store(),
                &[chunk_key(&self.keys.holding(worker), journal.last_chunk)],
            )
            .await?;
            journal.last_chunk -= 1;
        }
        Ok(())
    }

    /// The holdings of the `workers` that have neither left nor been written off.
    pub(super) async fn read(&self, workers: Vec<String>) -> Result<Vec<(String, Holding)>> {
        let keys = Vec::from_iter(workers.iter().map(|worker| self.keys.holding(worker)));
        let heads = self.store().try_multi_get(&keys).await?;
        let reads = workers.into_iter().zip(heads).filter_map(|(worker, head)| {
            let head = head.filter(|head| !head.is_empty())?;
            Some(async move {
                let holding = self.items(&self.keys.holding(&worker), head).await?;
                Ok((worker, holding.map_or(Holding::Changing, Holding::Items)))
            })
        });
        run_all(reads.collect()).await
    }

    pub(super) async fn read_all(&self) -> Result<Vec<(String, Holding)>> {
        let mut all = Vec::new();
        for workers in self.workers().await? {
            all.extend(self.read(workers).await?);
        }
        Ok(all)
    }

    /// Gives `None` during a change, or if a change tore the holding. A living worker then writes it again.
    async fn items(&self, key: &str, head: Bytes) -> Result<Option<RangeSet<u64>>> {
        let (Some(chunks), Some(tail)) = (head.first_chunk(), head.get(4 + NONCE_LEN..)) else {
            return Ok(None);
        };
        let (chunks, mut text) = (u32::from_le_bytes(*chunks), Vec::new());
        for first in (1..=chunks).step_by(KEYS_PER_LOOKUP) {
            let keys = Vec::from_iter(
                (first..=chunks)
                    .take(KEYS_PER_LOOKUP)
                    .map(|chunk| chunk_key(key, chunk)),
            );
            for chunk in self.store().try_multi_get(&keys).await? {
                let Some(bytes) = chunk else { return Ok(None) };
                text.extend(bytes);
            }
        }
        if chunks > 0 && self.store().try_get(key).await?.as_ref() != Some(&head) {
            return Ok(None);
        }
        Ok(replay(&[&text, tail].concat()))
    }

    /// Deletes the holdings of these workers. From then on, nobody holds their items.
    pub(super) async fn remove(&self, workers: &[&str]) -> Result<()> {
        let store = self.store();
        let keys = Vec::from_iter(workers.iter().map(|worker| self.keys.holding(worker)));
        if store.as_key_deletion().is_none() {
            let emptying = keys.iter().map(|key| store.set(key, b""));
            return run_all(emptying.collect()).await.map(drop);
        }
        // The signs of life go first, because a worker is found by its holding.
        self.liveness.forget(workers).await?;
        chunked::remove(store, keys.into_iter()).await
    }
}
