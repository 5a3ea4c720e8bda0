//! Keys and queues, and the memory that they take.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Bound, RangeInclusive};
use std::sync::Arc;

use bytes::Bytes;
use hashbrown::HashMap;

use super::budget::{Budget, ENTRY_OVERHEAD};
use crate::name::Name;

/// Keys and queues are stored apart. To a wait, as in PyTorch, a name is present if it is a key or
/// a queue with an item.
#[derive(Debug)]
pub(super) struct Entries {
    values: HashMap<Arc<[u8]>, Bytes>,
    /// The same keys, so that work on a prefix costs what its matches do.
    ordered: BTreeSet<Arc<[u8]>>,
    /// No queue here is empty.
    queues: BTreeMap<Box<[u8]>, VecDeque<Bytes>>,
    pub(super) budget: Budget,
    /// The range is taken away when a key within it is overwritten or deleted.
    unchanged: Option<RangeInclusive<Box<[u8]>>>,
}

impl Entries {
    pub(super) fn new(budget: Budget) -> Self {
        Self {
            values: HashMap::new(),
            ordered: BTreeSet::new(),
            queues: BTreeMap::new(),
            budget,
            unchanged: None,
        }
    }

    /// The value of `key`.
    #[inline]
    pub(super) fn get(&self, key: &[u8]) -> Option<&Bytes> {
        self.values.get(&Name(key))
    }

    /// Whether `name` is a key, or a queue with an item.
    pub(super) fn is_present(&self, name: &[u8]) -> bool {
        self.values.contains_key(&Name(name)) || self.queues.contains_key(name)
    }

    #[inline]
    pub(super) fn has_item(&self, queue: &[u8]) -> bool {
        self.queues.contains_key(queue)
    }

    pub(super) fn watch_for_changes(&mut self, first: &[u8], last: &[u8]) {
        self.unchanged = Some(first.into()..=last.into());
    }

    pub(super) fn is_unchanged(&self) -> bool {
        self.unchanged.is_some()
    }

    pub(super) fn key_count(&self) -> usize {
        self.values.len()
    }

    /// The keys that start with `prefix`, in order, from `first` on.
    pub(super) fn keys<'a>(
        &self,
        prefix: &'a [u8],
        first: &'a [u8],
    ) -> impl Iterator<Item = &Arc<[u8]>> {
        let from = self
            .ordered
            .range::<[u8], _>(starting_at(prefix.max(first)));
        from.take_while(move |key| key.starts_with(prefix))
    }

    /// The first queue whose name starts with `prefix`.
    pub(super) fn first_queue(&self, prefix: &[u8]) -> Option<&[u8]> {
        let (name, _) = self.queues.range::<[u8], _>(starting_at(prefix)).next()?;
        name.starts_with(prefix).then_some(name)
    }

    /// Each key and each queue, with the memory that it takes.
    pub(super) fn sizes(&self) -> impl Iterator<Item = (&[u8], usize)> {
        let size = |bytes: &[u8]| bytes.len() + ENTRY_OVERHEAD;
        let keys = (self.values.iter()).map(move |(key, value)| (&**key, size(key) + value.len()));
        keys.chain(self.queues.iter().map(move |(name, items)| {
            (
                &**name,
                size(name) + items.iter().map(|item| size(item)).sum::<usize>(),
            )
        }))
    }

    /// Stores a value, and gives the one that it replaces.
    pub(super) fn set(&mut self, key: &[u8], value: Bytes) -> Option<Bytes> {
        if let Some(stored) = self.values.get_mut(key) {
            self.budget.resize(key, stored.len(), value.len());
            let replaced = std::mem::replace(stored, value);
            self.note_change(key);
            return Some(replaced);
        }
        (self.budget).resize(key, 0, key.len() + value.len() + ENTRY_OVERHEAD);
        let name = Arc::from(key);
        self.ordered.insert(Arc::clone(&name));
        self.values.insert(name, value);
        None
    }

    #[inline]
    fn note_change(&mut self, key: &[u8]) {
        self.unchanged
            .take_if(|keys| (&**keys.start()..=&**keys.end()).contains(&key));
    }

    /// Extends a value, in place unless a reader still holds it. Says whether the key is new.
    pub(super) fn append(&mut self, key: &[u8], bytes: &[u8]) -> bool {
        let Some(stored) = self.values.get_mut(key) else {
            self.set(key, Bytes::copy_from_slice(bytes));
            return true;
        };
        let mut value = Vec::from(std::mem::take(stored));
        if value.capacity() - value.len() < bytes.len() {
            // Not by doubling, since the room to spare is not counted.
            value.reserve_exact(bytes.len() + value.len() / 8);
        }
        value.extend_from_slice(bytes);
        *stored = value.into();
        self.budget.resize(key, 0, bytes.len());
        self.note_change(key);
        false
    }

    /// Removes a key, and gives its value.
    pub(super) fn delete(&mut self, key: &[u8]) -> Option<Bytes> {
        let value = self.values.remove(key)?;
        self.ordered.remove(key);
        self.note_change(key);
        (self.budget).resize(key, key.len() + value.len() + ENTRY_OVERHEAD, 0);
        Some(value)
    }

    /// Adds an item to a queue.
    pub(super) fn push(&mut self, queue: &[u8], item: Bytes) {
        let items = self.queues.entry(queue.into()).or_default();
        self.budget.resize(queue, 0, item.len() + ENTRY_OVERHEAD);
        if items.is_empty() {
            self.budget.resize(queue, 0, queue.len() + ENTRY_OVERHEAD);
        }
        items.push_back(item);
    }

    /// Takes the front item of a queue.
    pub(super) fn pop(&mut self, queue: &[u8]) -> Option<Bytes> {
        let items = self.queues.get_mut(queue)?;
        let item = items.pop_front()?;
        self.budget.resize(queue, item.len() + ENTRY_OVERHEAD, 0);
        if items.is_empty() {
            self.budget.resize(queue, queue.len() + ENTRY_OVERHEAD, 0);
            self.queues.remove(queue);
        }
        Some(item)
    }

    /// The number of items in a queue.
    pub(super) fn queue_len(&self, queue: &[u8]) -> usize {
        self.queues.get(queue).map_or(0, VecDeque::len)
    }

    /// The number of queues that have an item.
    pub(super) fn queue_count(&self) -> usize {
        self.queues.len()
    }
}

fn starting_at(name: &[u8]) -> (Bound<&[u8]>, Bound<&[u8]>) {
    (Bound::Included(name), Bound::Unbounded)
}
