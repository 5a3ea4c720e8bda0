//! Keys, queues and the waiters on them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Bound, RangeInclusive};
use std::sync::Arc;

use hashbrown::HashMap;
use store_core::Bytes;

use super::name::Name;
use super::waiters::{WaiterId, Waiters};

/// Roughly what a key, a queue or an item takes beside its bytes.
pub(super) const ENTRY_OVERHEAD: usize = 160;

/// The contents of a store. `W` is whatever its owner needs in order to wake a waiter: after each
/// write, it collects them from [`take_woken`](Self::take_woken).
///
/// Keys and queues are stored apart. To a wait, as in PyTorch, a name is present if it is a key or
/// a queue with an item.
#[derive(Debug)]
pub(super) struct Table<W> {
    values: HashMap<Arc<[u8]>, Bytes>,
    /// The same keys, so that work on a prefix costs what its matches do.
    ordered: BTreeSet<Arc<[u8]>>,
    /// No queue here is empty.
    queues: BTreeMap<Box<[u8]>, VecDeque<Bytes>>,
    stored_bytes: usize,
    waiters: Waiters<W>,
    /// It is taken away when a key within it is overwritten or deleted.
    pub(super) unchanged: Option<RangeInclusive<Box<[u8]>>>,
}

impl<W> Default for Table<W> {
    fn default() -> Self {
        Self {
            values: HashMap::new(),
            ordered: BTreeSet::new(),
            queues: BTreeMap::new(),
            stored_bytes: 0,
            waiters: Waiters::default(),
            unchanged: None,
        }
    }
}

impl<W> Table<W> {
    /// The value of `key`.
    pub(super) fn get(&self, key: &[u8]) -> Option<&Bytes> {
        self.values.get(&Name(key))
    }

    /// Whether `name` is a key, or a queue with an item.
    pub(super) fn is_present(&self, name: &[u8]) -> bool {
        self.values.contains_key(&Name(name)) || self.queues.contains_key(name)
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
        self.stored_bytes += value.len();
        if let Some(stored) = self.values.get_mut(key) {
            self.stored_bytes -= stored.len();
            let replaced = std::mem::replace(stored, value);
            self.note_change(key);
            // Nobody waits for a key that exists.
            return Some(replaced);
        }
        self.stored_bytes += key.len() + ENTRY_OVERHEAD;
        let name = Arc::from(key);
        self.ordered.insert(Arc::clone(&name));
        self.values.insert(name, value);
        let has_item = |name: &[u8]| self.queues.contains_key(name);
        self.waiters.key_created(key, has_item);
        None
    }

    #[inline]
    fn note_change(&mut self, key: &[u8]) {
        self.unchanged
            .take_if(|keys| (&**keys.start()..=&**keys.end()).contains(&key));
    }

    /// Extends a value, in place unless a reader still holds it.
    pub(super) fn append(&mut self, key: &[u8], bytes: &[u8]) {
        let stored = self.values.get_mut(key).map(std::mem::take);
        let mut value = Vec::from(stored.unwrap_or_default());
        self.stored_bytes -= value.len();
        if value.capacity() - value.len() < bytes.len() {
            // Not by doubling, since the room to spare is not counted.
            value.reserve_exact(bytes.len() + value.len() / 8);
        }
        value.extend_from_slice(bytes);
        self.set(key, value.into());
    }

    /// Removes a key, and gives its value.
    pub(super) fn delete(&mut self, key: &[u8]) -> Option<Bytes> {
        let value = self.values.remove(key)?;
        self.ordered.remove(key);
        self.note_change(key);
        self.stored_bytes -= key.len() + value.len() + ENTRY_OVERHEAD;
        Some(value)
    }

    /// Adds an item to a queue, and wakes the earliest waiter that this satisfies.
    pub(super) fn push(&mut self, queue: &[u8], item: Bytes) {
        let items = self.queues.entry(queue.into()).or_default();
        self.stored_bytes += item.len() + ENTRY_OVERHEAD;
        if items.is_empty() {
            self.stored_bytes += queue.len() + ENTRY_OVERHEAD;
        }
        items.push_back(item);
        self.pass_on_wake(queue);
    }

    /// Wakes one more waiter if the queue has an item, in place of one that left without taking it.
    pub(super) fn pass_on_wake(&mut self, queue: &[u8]) {
        let has_item = |name: &[u8]| self.queues.contains_key(name);
        if has_item(queue) {
            self.waiters.item_arrived(queue, has_item);
        }
    }

    /// Takes the front item of a queue.
    pub(super) fn pop(&mut self, queue: &[u8]) -> Option<Bytes> {
        let items = self.queues.get_mut(queue)?;
        let item = items.pop_front()?;
        self.stored_bytes -= item.len() + ENTRY_OVERHEAD;
        if items.is_empty() {
            self.stored_bytes -= queue.len() + ENTRY_OVERHEAD;
            self.queues.remove(queue);
        }
        Some(item)
    }

    /// The number of items in a queue.
    pub(super) fn queue_len(&self, queue: &[u8]) -> usize {
        self.queues.get(queue).map_or(0, VecDeque::len)
    }

    /// Registers `waiter` until each of `names` has been present. Gives `None`, and keeps nothing,
    /// if they all are already.
    pub(super) fn wait<'a>(
        &mut self,
        names: impl Iterator<Item = &'a [u8]>,
        waiter: W,
    ) -> Option<WaiterId> {
        let is_key = |name: &[u8]| self.values.contains_key(&Name(name));
        let has_item = |name: &[u8]| self.queues.contains_key(name);
        self.waiters.add(names, is_key, has_item, waiter)
    }

    /// Removes a waiter. It is false if the waiter was woken or removed before.
    pub(super) fn cancel(&mut self, id: WaiterId) -> bool {
        self.waiters.remove(id)
    }

    /// The waiters woken since the last call, earliest first.
    pub(super) fn take_woken(&mut self) -> impl Iterator<Item = W> {
        self.waiters.woken.drain(..)
    }

    /// The number of queues that have an item.
    pub(super) fn queue_count(&self) -> usize {
        self.queues.len()
    }

    /// The memory that keys, values and queues take.
    pub(super) fn stored_bytes(&self) -> usize {
        self.stored_bytes
    }

    /// The memory that the waiters' lists take.
    pub(super) fn waiting_bytes(&self) -> usize {
        self.waiters.bytes
    }

    /// The names that are awaited and missing, each with a number of its own and its count of waiters.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (u32, &[u8], usize)> {
        (self.waiters.names()).filter(|(_, name, _)| !self.is_present(name))
    }

    /// The numbers of the names that a waiter may still lack. It is on the wait list of the last.
    pub(super) fn lacked_by(&self, id: WaiterId) -> &[u32] {
        self.waiters.lacked_by(id)
    }
}

fn starting_at(name: &[u8]) -> (Bound<&[u8]>, Bound<&[u8]>) {
    (Bound::Included(name), Bound::Unbounded)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(table: &mut Table<u32>, names: &str, waiter: u32) -> WaiterId {
        let names = names.split(' ').map(str::as_bytes);
        table.wait(names, waiter).unwrap()
    }

    fn set(table: &mut Table<u32>, key: &str) -> Vec<u32> {
        table.set(key.as_bytes(), Bytes::new());
        table.take_woken().collect()
    }

    #[test]
    fn a_key_counts_if_it_existed_at_some_moment_of_the_wait() {
        for (fleeting, last) in [("a", "b"), ("b", "a")] {
            let mut table = Table::default();
            wait(&mut table, "a b", 1);
            assert_eq!(set(&mut table, fleeting), []);
            table.delete(fleeting.as_bytes());
            wait(&mut table, "a b", 2);
            assert_eq!(set(&mut table, last), [1]);
            assert_eq!(set(&mut table, fleeting), [2]);
            assert!(table.waiters.holds_nothing());
        }
    }

    #[test]
    fn a_cancelled_waiter_is_forgotten_with_its_names() {
        let mut table = Table::default();
        let cancelled = wait(&mut table, "a a b c", 1);
        let woken = wait(&mut table, "c c", 2);
        assert!(table.cancel(cancelled));
        assert_eq!(set(&mut table, "c"), [2]);
        assert!(!table.cancel(cancelled) && !table.cancel(woken));
        assert!(table.waiters.holds_nothing());
    }

    #[test]
    fn a_push_wakes_the_earliest_waiter_that_it_satisfies() {
        let mut table = Table::default();
        wait(&mut table, "k q", 1);
        wait(&mut table, "q", 2);
        wait(&mut table, "q", 3);
        table.push(b"q", Bytes::new());
        assert_eq!(table.take_woken().collect::<Vec<_>>(), [2]);
        table.pass_on_wake(b"q");
        assert_eq!(table.take_woken().collect::<Vec<_>>(), [3]);
        assert_eq!(set(&mut table, "k"), [1]);
    }

    #[test]
    fn a_name_that_others_still_list_is_not_awaited_once_it_is_there() {
        let mut table = Table::default();
        wait(&mut table, "a b c", 1);
        assert_eq!(set(&mut table, "b"), []);
        let later = wait(&mut table, "a b c", 2);
        assert_eq!(table.lacked_by(later).len(), 2);
        assert_eq!(set(&mut table, "a"), []);
        assert_eq!(set(&mut table, "c"), [1, 2]);
    }

    #[test]
    fn a_write_looks_only_at_the_waiters_on_its_key() {
        let mut waiters = Waiters::default();
        for n in 0..1000_u32 {
            let number = n.to_le_bytes();
            let names = [&b"other"[..], &number];
            waiters.add(names.into_iter(), |_| false, |_| false, n);
        }
        let looks = std::cell::Cell::new(0);
        waiters.key_created(&7_u32.to_le_bytes(), |_| {
            looks.set(looks.get() + 1);
            false
        });
        assert_eq!(looks.get(), 1);
    }
}
