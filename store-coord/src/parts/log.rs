//! A log to which many processes write. Each takes a number from a counter, and then writes the entry of
//! that number. A writer may be slow or die in between, so a reader finds gaps, and must look at them again.

use std::collections::BTreeSet;

use store_core::{Bytes, Result, Store};

use crate::chunked;
use crate::errors::corrupt;
use crate::keys::{read_json, run_all};

/// So many new entries are read at a time, whatever the counter says.
const MOST_READ: u64 = 1 << 20;

/// A log's keys, and how far one reader has come. Entries are numbered from 1.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Log {
    /// What the entries' keys start with.
    prefix: String,
    counter: String,
    /// The highest number that has been looked for.
    len: u64,
    /// The numbers up to that whose entries have not come.
    gaps: BTreeSet<u64>,
}

impl Log {
    pub(crate) fn new(prefix: String, counter: String) -> Self {
        Self {
            prefix,
            counter,
            ..Self::default()
        }
    }

    pub(crate) fn entry_key(&self, number: u64) -> String {
        format!("{}{number}", self.prefix)
    }

    pub(crate) fn counter_key(&self) -> &str {
        &self.counter
    }

    /// Takes the number for a new entry.
    pub(crate) async fn take_number(&self, store: &dyn Store) -> Result<u64> {
        u64::try_from(store.add(&self.counter, 1).await?).map_err(|_| corrupt())
    }

    /// How many numbers have been taken.
    pub(crate) async fn count(&self, store: &dyn Store) -> Result<u64> {
        Ok(read_json(store, &self.counter).await?.unwrap_or(0))
    }

    /// The highest number that has been looked for.
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// Makes the numbers up to `count` gaps, until they are [filled](Self::fill).
    pub(crate) fn extend_to(&mut self, count: u64) {
        let len = count.clamp(self.len, self.len.saturating_add(MOST_READ));
        self.gaps.extend(self.len + 1..=len);
        self.len = len;
    }

    /// The numbers whose entries have not come, in order.
    pub(crate) fn gaps(&self) -> impl DoubleEndedIterator<Item = u64> {
        self.gaps.iter().copied()
    }

    pub(crate) fn gap_count(&self) -> usize {
        self.gaps.len()
    }

    pub(crate) fn fill(&mut self, number: u64) {
        self.gaps.remove(&number);
    }

    /// The entries of these numbers, which are [`chunked`] values.
    pub(crate) async fn read_entries(
        &self,
        store: &dyn Store,
        numbers: &[u64],
    ) -> Result<Vec<Option<Bytes>>> {
        let keys = Vec::from_iter(numbers.iter().map(|number| self.entry_key(*number)));
        run_all(keys.iter().map(|key| chunked::read(store, key)).collect()).await
    }

    /// Deletes whatever is there of these entries, if the store can.
    pub(crate) async fn remove_entries(
        &self,
        store: &dyn Store,
        numbers: impl Iterator<Item = u64> + Send,
    ) -> Result<()> {
        chunked::remove(store, numbers.map(|number| self.entry_key(number))).await
    }
}
