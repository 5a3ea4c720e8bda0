//! The log of a run's finishes: entries of any length, numbered by a counter.
//!
//! Now and then a finish folds the log into a *summary*, which is an entry too, and points the head
//! at it. So a summary whose writer died or lost a race is folded like any other entry. The more gaps
//! a summary has, the longer the next fold waits, which keeps the cost of each finish constant.

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use store_core::{Bytes, Result, Store};

use super::{holdings, recovery};
use crate::chunked::{self, Written};
use crate::encoding::{from_json, to_json};
use crate::errors::corrupt;
use crate::keys::{log_cleanup_error, read_json, remove, remove_prefix, run_all};
use crate::ranges::Ranges;

const LEAST_STRIDE: u64 = 128;
/// How many of a summary's ranges each finish pays for rewriting, at most.
const RANGES_PER_FINISH: u64 = 8;

#[derive(Serialize, Deserialize)]
struct Head {
    summary: u64,
    /// The entries at its multiples fold the log.
    stride: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Entry {
    finished: Ranges,
    /// For a summary, the entries that are in it, itself included. One whose writer died stays a gap.
    #[serde(default, skip_serializing_if = "Ranges::is_empty")]
    folded: Ranges,
    /// Those of them that were deleted before it was written.
    #[serde(default, skip_serializing_if = "Ranges::is_empty")]
    removed: Ranges,
}

/// The latest summary, with the items of the entries that came after it.
struct Reading {
    head: Bytes,
    summary: Entry,
    later_entries: Vec<u64>,
}

pub(super) struct Log<'a> {
    pub(super) store: &'a dyn Store,
    /// What the run's keys start with.
    pub(super) key_prefix: String,
    pub(super) has_ttl: bool,
}

fn parse_head(head: &[u8]) -> Result<Option<Head>> {
    (!head.is_empty()).then(|| from_json(head)).transpose()
}

impl Log<'_> {
    pub(super) fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}", self.key_prefix)
    }

    async fn len(&self) -> Result<u64> {
        let counted = read_json(self.store, &self.key("entries")).await?;
        Ok(counted.unwrap_or(0))
    }

    async fn next_number(&self) -> Result<u64> {
        u64::try_from(self.store.add(&self.key("entries"), 1).await?).map_err(|_| corrupt())
    }

    async fn head(&self) -> Result<Bytes> {
        let head = self.store.try_get(&self.key("head")).await?;
        Ok(head.unwrap_or_default())
    }

    async fn entry(&self, number: u64) -> Result<Option<Entry>> {
        let entry = chunked::read(self.store, &self.key(number)).await?;
        entry.as_deref().map(from_json).transpose()
    }

    async fn summary(&self, head: &[u8]) -> Result<Option<Entry>> {
        match parse_head(head)? {
            Some(head) => self.entry(head.summary).await,
            None => Ok(Some(Entry::default())),
        }
    }

    pub(super) async fn append(&self, finished: Ranges, written: &mut Written) -> Result<()> {
        let entry = to_json(&Entry {
            finished,
            ..Entry::default()
        });
        let number = self.next_number().await?;
        written.write(self.store, &self.key(number), &entry).await?;
        if number % LEAST_STRIDE == 0 {
            log_cleanup_error(self.fold_if_due(number, written).await);
        }
        Ok(())
    }

    /// The items of every entry that was written before this call.
    pub(super) async fn finished(&self) -> Result<RangeSet<u64>> {
        Ok(self.read(self.len().await?).await?.summary.finished.0)
    }

    async fn read(&self, len: u64) -> Result<Reading> {
        loop {
            // What is missing may have gone into a newer summary, and then the head has changed.
            let head = self.head().await?;
            let Some(mut summary) = self.summary(&head).await? else {
                if self.head().await? == head {
                    return Err(corrupt());
                }
                continue;
            };
            let unfolded = Vec::from_iter(summary.folded.missing_up_to(len));
            let entries =
                run_all(unfolded.iter().map(|&number| self.entry(number)).collect()).await?;
            if entries.iter().any(Option::is_none) && self.head().await? != head {
                continue;
            }
            let mut later_entries = Vec::new();
            for (number, entry) in unfolded.into_iter().zip(entries) {
                if let Some(entry) = entry {
                    summary.finished.0.extend(entry.finished.0);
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
        if parse_head(&self.head().await?)?
            .is_some_and(|head| len.checked_rem(head.stride) != Some(0))
        {
            return Ok(());
        }
        let Reading {
            head,
            mut summary,
            later_entries,
        } = self.read(len).await?;
        let earlier = parse_head(&head)?.map(|head| head.summary);

        // The writer of the last summary may have died before it had deleted these.
        summary
            .folded
            .0
            .remove(earlier.map_or(0..1, |number| number..number + 1));
        let left = (summary.folded.0.iter()).flat_map(|range| summary.removed.0.gaps(range));
        log_cleanup_error(self.remove_entries(left.flatten().collect()).await);
        summary.removed = summary.folded.clone();

        if self.head().await? != head {
            return Ok(());
        }
        let number = self.next_number().await?;
        let replaced = Vec::from_iter(later_entries.into_iter().chain(earlier));
        let folded = Ranges::from_iter(replaced.iter().copied().chain([number]));
        summary.folded.0.extend(folded.0);
        let stride = summary.finished.0.len() as u64 / RANGES_PER_FINISH;
        let next = to_json(&Head {
            summary: number,
            stride: stride.next_power_of_two().max(LEAST_STRIDE),
        });
        (written.write(self.store, &self.key(number), &to_json(&summary))).await?;
        let winner = self
            .store
            .compare_set(&self.key("head"), &head, &next)
            .await?;
        if winner.is_some_and(|winner| winner == next) {
            self.remove_entries(replaced).await?;
        }
        Ok(())
    }

    async fn remove_entries(&self, numbers: Vec<u64>) -> Result<()> {
        chunked::remove(
            self.store,
            numbers.into_iter().map(|number| self.key(number)),
        )
        .await
    }

    /// Deletes a run that has been replaced. Its workers delete what they write from then on.
    pub(super) async fn remove(&self) -> Result<()> {
        if self.store.as_key_deletion().is_none() {
            return Ok(());
        }
        let len = self.len().await?;
        // Without a summary, every entry is looked for.
        let summary = self.summary(&self.head().await?).await;
        let removed = summary.ok().flatten().unwrap_or_default().removed;
        chunked::remove(self.store, [self.key("start")].into_iter()).await?;
        if remove_prefix(self.store, &self.key_prefix).await {
            return Ok(());
        }
        self.remove_counters().await?;
        self.remove_entries(removed.missing_up_to(len).collect())
            .await
    }

    /// Deletes what a late worker may have put back, unless [`remove`](Self::remove) has yet to.
    pub(super) async fn remove_late(&self, mut written: Written) -> Result<()> {
        written.remove(self.store).await?;
        if !self.store.check(&[&self.key("start")]).await? {
            self.remove_counters().await?;
        }
        Ok(())
    }

    async fn remove_counters(&self) -> Result<()> {
        let mut names = vec!["cursor", "entries", "head"];
        if self.has_ttl {
            names.extend([holdings::COUNTER, recovery::KEY]);
        }
        let keys = Vec::from_iter(names.iter().map(|name| self.key(name)));
        remove(self.store, &keys).await
    }
}
