//! Changes to the table, within the machine's rules.

use std::sync::Arc;

use store_core::{Bytes, Result};

use super::command::{Caller, Event, Refusal};
use super::rules::Rules;
use super::table::{ENTRY_OVERHEAD, Table};

pub(super) struct Writes<'m, S> {
    pub(super) table: &'m mut Table<Caller<S>>,
    pub(super) events: &'m mut Vec<Event<S>>,
    pub(super) rules: &'m Rules,
    pub(super) constant: Option<&'static [u8]>,
}

impl<S> Writes<'_, S> {
    pub(super) fn set<'a>(
        &mut self,
        pairs: impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone,
    ) -> Result<(), Refusal> {
        self.admit_entries(pairs.clone().map(|(key, value)| (key, value.len())))?;
        for (key, value) in pairs {
            let replaced = self.table.set(key, Bytes::copy_from_slice(value));
            self.removed(replaced);
        }
        Ok(())
    }

    pub(super) fn append(&mut self, key: &[u8], bytes: &[u8]) -> Result<(), Refusal> {
        let stored = self.table.get(key);
        let len = stored.map_or(0, Bytes::len) + bytes.len();
        let limit = self.rules.max_value_len;
        if len > limit {
            return Err(Refusal::TooLong { len, limit });
        }
        // Such a value is copied, and its readers keep the old one.
        let in_use = stored.filter(|value| !value.is_unique()).cloned();
        self.admit_entries(std::iter::once((key, len)))?;
        self.table.append(key, bytes);
        self.removed(in_use);
        Ok(())
    }

    /// A counter that exists goes on in a full store.
    pub(super) fn add(&mut self, key: &[u8], delta: i64) -> Result<i64, Refusal> {
        self.check_writable(key)?;
        let stored = self.table.get(key).map(|value| &value[..]);
        if stored.is_none() {
            self.admit(key.len() + ENTRY_OVERHEAD)?;
        }
        let sum = (self.rules.add)(key, stored, delta).map_err(Refusal::NotAnInteger)?;
        let text = Bytes::copy_from_slice(itoa::Buffer::new().format(sum).as_bytes());
        let replaced = self.table.set(key, text);
        self.removed(replaced);
        Ok(sum)
    }

    pub(super) fn delete(&mut self, key: &[u8]) -> Result<bool, Refusal> {
        self.check_writable(key)?;
        let deleted = self.table.delete(key);
        let existed = deleted.is_some();
        self.removed(deleted);
        Ok(existed)
    }

    /// Gives the number of keys deleted, and whether it stopped at `most`.
    pub(super) fn delete_prefix(&mut self, prefix: &[u8], most: usize) -> (usize, bool) {
        let keys = (self.table.keys(prefix, prefix)).filter(|key| self.constant != Some(key));
        let keys = Vec::from_iter(keys.take(most).map(Arc::clone));
        for key in &keys {
            let deleted = self.table.delete(key);
            self.removed(deleted);
        }
        let mut left = most - keys.len();
        while left > 0
            && let Some(queue) = self.table.first_queue(prefix).map(<[u8]>::to_vec)
        {
            while left > 0 && self.pop(&queue).is_some() {
                left -= 1;
            }
        }
        (keys.len(), left == 0)
    }

    pub(super) fn push(&mut self, queue: &[u8], item: &[u8]) -> Result<(), Refusal> {
        self.admit(queue.len() + item.len() + 2 * ENTRY_OVERHEAD)?;
        self.table.push(queue, Bytes::copy_from_slice(item));
        Ok(())
    }

    pub(super) fn pop(&mut self, queue: &[u8]) -> Option<Bytes> {
        let item = self.table.pop(queue);
        self.removed(item.clone());
        item
    }

    /// A short one is dropped here, which spares a counter's every step an event.
    #[inline]
    fn removed(&mut self, value: Option<Bytes>) {
        if let Some(value) = value.filter(|value| value.len() >= self.rules.report_removals_from) {
            self.events.push(Event::Removed(value));
        }
    }

    fn check_writable(&self, key: &[u8]) -> Result<(), Refusal> {
        match self.constant == Some(key) {
            true => Err(Refusal::Constant),
            false => Ok(()),
        }
    }

    fn admit(&self, growth: usize) -> Result<(), Refusal> {
        let limit = self.rules.max_data;
        match growth > 0 && self.table.stored_bytes() + growth > limit {
            true => Err(Refusal::Full(limit)),
            false => Ok(()),
        }
    }

    /// For keys, each with the length of its new value.
    fn admit_entries<'a>(
        &self,
        entries: impl Iterator<Item = (&'a [u8], usize)> + Clone,
    ) -> Result<(), Refusal> {
        (entries.clone()).try_for_each(|(key, _)| self.check_writable(key))?;
        let if_new = |(key, len): (&[u8], usize)| key.len() + len + ENTRY_OVERHEAD;
        // Only near the limit is it worth looking up what they replace.
        self.admit(entries.clone().map(if_new).sum()).or_else(|_| {
            let growth = |(key, len): (&[u8], usize)| match self.table.get(key) {
                Some(stored) => len.saturating_sub(stored.len()),
                None => if_new((key, len)),
            };
            self.admit(entries.map(growth).sum())
        })
    }
}
