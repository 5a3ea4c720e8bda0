//! Changes to the entries, within the table's rules, and the waits that they end.

use std::sync::Arc;

use bytes::Bytes;

use super::budget::ENTRY_OVERHEAD;
use super::entries::Entries;
use super::rules::Rules;
use crate::refusal::{RefusalKind, Refused};
use crate::waits::Waits;

pub(super) struct Writes<'t> {
    pub(super) entries: &'t mut Entries,
    pub(super) rules: &'t Rules,
    pub(super) waits: &'t mut Waits,
    pub(super) removed: &'t mut Vec<Bytes>,
}

impl Writes<'_> {
    pub(super) fn set<'a>(
        &mut self,
        pairs: impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone,
    ) -> Result<(), Refused> {
        self.admit_entries(pairs.clone().map(|(key, value)| (key, value.len())))?;
        for (key, value) in pairs {
            self.store(key, value);
        }
        Ok(())
    }

    pub(super) fn append(&mut self, key: &[u8], bytes: &[u8]) -> Result<(), Refused> {
        let stored = self.entries.get(key);
        let len = stored.map_or(0, Bytes::len) + bytes.len();
        let limit = self.rules.max_value_len;
        if len > limit {
            let cause = format!(
                "the append would make a value of {len} bytes, past the limit of {limit} bytes"
            );
            return Err(Refused::new(RefusalKind::TooLarge, cause));
        }
        // Such a value is copied, and its readers keep the old one.
        let in_use = stored.filter(|value| !value.is_unique()).cloned();
        self.admit_entries(std::iter::once((key, len)))?;
        if self.entries.append(key, bytes) {
            self.created(key);
        }
        self.removed(in_use);
        Ok(())
    }

    /// A counter that exists goes on in a full store.
    pub(super) fn add(&mut self, key: &[u8], delta: i64) -> Result<i64, Refused> {
        let stored = self.entries.get(key).map(|value| &value[..]);
        if stored.is_none() {
            (self.entries.budget).admit([key], key.len() + ENTRY_OVERHEAD)?;
        }
        let sum = (self.rules.add)(key, stored, delta)
            .map_err(|cause| Refused::new(RefusalKind::NotAnInteger, cause))?;
        self.store(key, itoa::Buffer::new().format(sum).as_bytes());
        Ok(sum)
    }

    pub(super) fn delete(&mut self, key: &[u8]) -> bool {
        let deleted = self.entries.delete(key);
        let existed = deleted.is_some();
        self.removed(deleted);
        existed
    }

    /// Gives the number of keys deleted, and whether it stopped at `most`.
    pub(super) fn delete_prefix(&mut self, prefix: &[u8], most: usize) -> (usize, bool) {
        let keys = self.entries.keys(prefix, prefix);
        let keys = Vec::from_iter(keys.take(most).map(Arc::clone));
        for key in &keys {
            let deleted = self.entries.delete(key);
            self.removed(deleted);
        }
        let mut left = most - keys.len();
        while left > 0
            && let Some(queue) = self.entries.first_queue(prefix).map(<[u8]>::to_vec)
        {
            while left > 0 && self.pop(&queue).is_some() {
                left -= 1;
            }
        }
        (keys.len(), left == 0)
    }

    pub(super) fn push(&mut self, queue: &[u8], item: &[u8]) -> Result<(), Refused> {
        (self.entries.budget).admit([queue], queue.len() + item.len() + 2 * ENTRY_OVERHEAD)?;
        self.entries.push(queue, Bytes::copy_from_slice(item));
        (self.waits).item_arrived(queue, |name| self.entries.has_item(name));
        Ok(())
    }

    pub(super) fn pop(&mut self, queue: &[u8]) -> Option<Bytes> {
        let item = self.entries.pop(queue);
        self.removed(item.clone());
        item
    }

    #[inline]
    fn store(&mut self, key: &[u8], value: &[u8]) {
        match self.entries.set(key, Bytes::copy_from_slice(value)) {
            // Nobody waits for a key that exists.
            replaced @ Some(_) => self.removed(replaced),
            None => self.created(key),
        }
    }

    fn created(&mut self, key: &[u8]) {
        (self.waits).key_created(key, |name| self.entries.has_item(name));
    }

    /// A short value is dropped here, which spares a counter's every step a report.
    #[inline]
    fn removed(&mut self, value: Option<Bytes>) {
        if let Some(value) = value.filter(|value| value.len() >= self.rules.report_removals_from) {
            self.removed.push(value);
        }
    }

    /// For keys, each with the length of its new value.
    fn admit_entries<'a>(
        &self,
        entries: impl Iterator<Item = (&'a [u8], usize)> + Clone,
    ) -> Result<(), Refused> {
        let if_new = |(key, len): (&[u8], usize)| key.len() + len + ENTRY_OVERHEAD;
        // Only near the limit is it worth looking up what they replace.
        let budget = &self.entries.budget;
        if budget.has_room(entries.clone().map(if_new).sum()) {
            return Ok(());
        }
        let growth = |(key, len): (&[u8], usize)| match self.entries.get(key) {
            Some(stored) => len.saturating_sub(stored.len()),
            None => if_new((key, len)),
        };
        budget.admit(
            entries.clone().map(|(key, _)| key),
            entries.map(growth).sum(),
        )
    }
}
