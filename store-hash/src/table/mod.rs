//! Keys, queues and the waiters on them, with no I/O, locks or clock.

mod name;
mod waiters;

use std::collections::VecDeque;

use hashbrown::HashMap;
use store_core::Bytes;
use store_core::backend::compare_matches;

use name::Name;
pub use waiters::WaiterId;
use waiters::Waiters;

/// Roughly what a key, a queue or an item takes beside its bytes.
pub const ENTRY_OVERHEAD: usize = 160;

/// The contents of a store. `W` is whatever its owner needs in order to wake a waiter: after each
/// write, it collects them from [`take_woken`](Self::take_woken).
///
/// Keys and queues are stored apart. To a wait, as in PyTorch, a name is present if it is a key or
/// a queue with an item.
#[derive(Debug)]
pub struct Table<W> {
    values: HashMap<Box<[u8]>, Bytes>,
    /// No queue here is empty.
    queues: HashMap<Vec<u8>, VecDeque<Bytes>>,
    stored_bytes: usize,
    waiters: Waiters<W>,
}

impl<W> Default for Table<W> {
    fn default() -> Self {
        Self {
            values: HashMap::new(),
            queues: HashMap::new(),
            stored_bytes: 0,
            waiters: Waiters::default(),
        }
    }
}

impl<W> Table<W> {
    /// The value of `key`.
    pub fn get(&self, key: &[u8]) -> Option<&Bytes> {
        self.values.get(&Name(key))
    }

    /// Whether `name` is a key, or a queue with an item.
    pub fn is_present(&self, name: &[u8]) -> bool {
        self.values.contains_key(&Name(name)) || self.queues.contains_key(name)
    }

    /// All keys, in no order.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.values.keys().map(|key| &**key)
    }

    /// Stores a value, and gives the one that it replaces.
    pub fn set(&mut self, key: &[u8], value: Bytes) -> Option<Bytes> {
        self.stored_bytes += value.len();
        if let Some(stored) = self.values.get_mut(key) {
            self.stored_bytes -= stored.len();
            // Nobody waits for a key that exists.
            return Some(std::mem::replace(stored, value));
        }
        self.stored_bytes += key.len() + ENTRY_OVERHEAD;
        self.values.insert(key.into(), value);
        let has_item = |name: &[u8]| self.queues.contains_key(name);
        self.waiters.key_created(key, has_item);
        None
    }

    /// Stores `desired` if the value is as `expected`, and gives the value afterwards.
    pub fn compare_set(&mut self, key: &[u8], expected: &[u8], desired: &[u8]) -> Option<&Bytes> {
        if compare_matches(self.get(key).map(|value| &value[..]), expected) {
            self.set(key, Bytes::copy_from_slice(desired));
        }
        self.get(key)
    }

    /// Extends a value, in place unless a reader still holds it.
    pub fn append(&mut self, key: &[u8], bytes: &[u8]) {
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
    pub fn delete(&mut self, key: &[u8]) -> Option<Bytes> {
        let value = self.values.remove(key)?;
        self.stored_bytes -= key.len() + value.len() + ENTRY_OVERHEAD;
        Some(value)
    }

    /// Adds an item to a queue, and wakes the earliest waiter that this satisfies.
    pub fn push(&mut self, queue: &[u8], item: Bytes) {
        let items = self.queues.entry_ref(queue).or_default();
        self.stored_bytes += item.len() + ENTRY_OVERHEAD;
        if items.is_empty() {
            self.stored_bytes += queue.len() + ENTRY_OVERHEAD;
        }
        items.push_back(item);
        self.pass_on_wake(queue);
    }

    /// Wakes one more waiter if the queue has an item, in place of one that left without taking it.
    pub fn pass_on_wake(&mut self, queue: &[u8]) {
        let has_item = |name: &[u8]| self.queues.contains_key(name);
        if has_item(queue) {
            self.waiters.item_arrived(queue, has_item);
        }
    }

    /// Takes the front item of a queue.
    pub fn pop(&mut self, queue: &[u8]) -> Option<Bytes> {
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
    pub fn queue_len(&self, queue: &[u8]) -> usize {
        self.queues.get(queue).map_or(0, VecDeque::len)
    }

    /// Registers `waiter` until each of `names` has been present. Gives `None`, and keeps nothing,
    /// if they all are already.
    pub fn wait<'a>(
        &mut self,
        names: impl Iterator<Item = &'a [u8]>,
        waiter: W,
    ) -> Option<WaiterId> {
        let is_present =
            |name: &[u8]| self.values.contains_key(&Name(name)) || self.queues.contains_key(name);
        self.waiters.add(names, is_present, waiter)
    }

    /// Removes a waiter. It is false if the waiter was woken or removed before.
    pub fn cancel(&mut self, id: WaiterId) -> bool {
        self.waiters.remove(id)
    }

    /// The waiters woken since the last call, earliest first.
    pub fn take_woken(&mut self) -> impl Iterator<Item = W> {
        self.waiters.woken.drain(..)
    }

    /// The number of queues that have an item.
    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    /// The memory that keys, values and queues take.
    pub fn stored_bytes(&self) -> usize {
        self.stored_bytes
    }

    /// The memory that the waiters' lists take.
    pub fn waiting_bytes(&self) -> usize {
        self.waiters.bytes
    }

    /// The names that are awaited and missing, each with a number of its own and its count of waiters.
    pub fn awaited(&self) -> impl Iterator<Item = (u32, &[u8], usize)> {
        (self.waiters.names()).filter(|(_, name, _)| !self.is_present(name))
    }

    /// The numbers of the names that a waiter may still lack. It is in line at the last.
    pub fn lacked_by(&self, id: WaiterId) -> &[u32] {
        self.waiters.lacked_by(id)
    }

    /// The number of waiters not yet woken.
    pub fn waiter_count(&self) -> usize {
        self.waiters.len()
    }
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
    fn a_write_looks_only_at_the_waiters_on_its_key() {
        let mut waiters = Waiters::default();
        for n in 0..1000_u32 {
            waiters.add([&b"other"[..], &n.to_le_bytes()].into_iter(), |_| false, n);
        }
        let looks = std::cell::Cell::new(0);
        waiters.key_created(&7_u32.to_le_bytes(), |_| {
            looks.set(looks.get() + 1);
            false
        });
        assert_eq!(looks.get(), 1);
    }
}
