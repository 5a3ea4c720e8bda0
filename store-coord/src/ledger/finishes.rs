//! The log of a run's finishes: entries of any length, numbered by a counter.
//!
//! Now and then a finish folds the log into a *summary*, which is an entry too, and points the head
//! at it. So a summary whose writer died or lost a race is folded like any other entry. The more gaps
//! a summary has, the longer the next fold waits, which keeps the cost of each finish constant.

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use store_core::{Result, Store};

use super::keys::RunKeys;
use crate::chunked::{self, Written};
use crate::encoding::{from_json, to_json};
use crate::errors::corrupt;
use crate::keys::log_cleanup_error;
use crate::parts::{Log, Record};
use crate::ranges::Ranges;

const LEAST_STRIDE: u64 = 128;
/// How many of a summary's ranges each finish pays for rewriting, at most.
const RANGES_PER_FINISH: u64 = 8;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Head {
    /// The number of the latest summary, or 0 before the first.
    summary: u64,
    /// The entries whose numbers are multiples of this fold the log.
    stride: u64,
}

impl Default for Head {
    fn default() -> Self {
        Self {
            summary: 0,
            stride: LEAST_STRIDE,
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Entry {
    finished: Ranges,
    /// For a summary, the entries that are in it, itself included. An entry whose writer died stays a gap.
    #[serde(default, skip_serializing_if = "Ranges::is_empty")]
    folded: Ranges,
    /// The folded entries that were deleted before this summary was written.
    #[serde(default, skip_serializing_if = "Ranges::is_empty")]
    removed: Ranges,
}

/// The latest summary, with the items of the entries that came after it.
struct Reading {
    head: Record<Head>,
    summary: Entry,
    later_entries: Vec<u64>,
}

pub(super) struct Finishes<'a> {
    store: &'a dyn Store,
    log: Log,
    head_key: String,
}

impl<'a> Finishes<'a> {
    pub(super) fn new(store: &'a dyn Store, keys: &RunKeys) -> Self {
        Self {
            store,
            log: keys.finishes(),
            head_key: keys.head(),
        }
    }

    async fn head(&self) -> Result<Record<Head>> {
        Record::read_or_default(self.store, &self.head_key).await
    }

    async fn has_moved_from(&self, head: &Head) -> Result<bool> {
        Ok(*self.head().await? != *head)
    }

    /// Gives `None` if the summary has been deleted.
    async fn summary(&self, head: &Head) -> Result<Option<Entry>> {
        if head.summary == 0 {
            return Ok(Some(Entry::default()));
        }
        let summary = chunked::read(self.store, &self.log.entry_key(head.summary)).await?;
        summary.as_deref().map(from_json).transpose()
    }

    pub(super) async fn append(&self, finished: Ranges, written: &mut Written) -> Result<()> {
        let entry = to_json(&Entry {
            finished,
            ..Entry::default()
        });
        let number = self.log.take_number(self.store).await?;
        written
            .write(self.store, &self.log.entry_key(number), &entry)
            .await?;
        if number % LEAST_STRIDE == 0 {
            log_cleanup_error(self.fold_if_due(number, written).await);
        }
        Ok(())
    }

    /// The items of every entry that was written before this call.
    pub(super) async fn items(&self) -> Result<RangeSet<u64>> {
        let len = self.log.count(self.store).await?;
        Ok(self.read(len).await?.summary.finished.0)
    }

    async fn read(&self, len: u64) -> Result<Reading> {
        loop {
            // What is missing may have gone into a newer summary, and then the head has moved.
            let head = self.head().await?;
            let Some(mut summary) = self.summary(&head).await? else {
                if self.has_moved_from(&head).await? {
                    continue;
                }
                return Err(corrupt());
            };
            let unfolded = Vec::from_iter(summary.folded.missing_up_to(len));
            let entries = self.log.read_entries(self.store, &unfolded).await?;
            if entries.contains(&None) && self.has_moved_from(&head).await? {
                continue;
            }
            let mut later_entries = Vec::new();
            for (number, entry) in unfolded.into_iter().zip(entries) {
                if let Some(entry) = entry {
                    summary
                        .finished
                        .0
                        .extend(from_json::<Entry>(&entry)?.finished.0);
                    later_entries.push(number);
                }
            }
            return Ok(Reading {
                head,
                summary,
                later_entries,
            });
        }
    }

    async fn fold_if_due(&self, len: u64, written: &mut Written) -> Result<()> {
        let (store, log) = (self.store, &self.log);
        if len.checked_rem(self.head().await?.stride) != Some(0) {
            return Ok(());
        }
        let Reading {
            head,
            mut summary,
            later_entries: mut replaced,
        } = self.read(len).await?;
        if head.summary > 0 {
            summary.folded.0.remove(head.summary..head.summary + 1);
            replaced.push(head.summary);
        }

        // The writer of the last summary may have died before it had deleted these entries.
        let left = (summary.folded.0.iter()).flat_map(|range| summary.removed.0.gaps(range));
        let left = Vec::from_iter(left.flatten());
        log_cleanup_error(log.remove_entries(store, left.into_iter()).await);
        summary.removed = summary.folded.clone();

        if self.has_moved_from(&head).await? {
            return Ok(());
        }
        let number = log.take_number(store).await?;
        let folded = Ranges::from_iter(replaced.iter().copied().chain([number]));
        summary.folded.0.extend(folded.0);
        let stride = summary.finished.0.len() as u64 / RANGES_PER_FINISH;
        let next = Head {
            summary: number,
            stride: stride.next_power_of_two().max(LEAST_STRIDE),
        };
        (written.write(store, &log.entry_key(number), &to_json(&summary))).await?;
        let winner = Record::replace(store, &self.head_key, head.bytes(), &next).await?;
        if winner.is_some_and(|winner| *winner == next) {
            log.remove_entries(store, replaced.into_iter()).await?;
        }
        Ok(())
    }

    /// The numbers of the entries that may still be in the store.
    pub(super) async fn stored_entries(&self) -> Result<impl Iterator<Item = u64> + use<>> {
        let (len, head) = (self.log.count(self.store).await?, self.head().await?);
        // If the summary cannot be read, any entry may be there.
        let summary = self.summary(&head).await.ok().flatten().unwrap_or_default();
        Ok(summary.removed.missing_up_to(len))
    }
}
