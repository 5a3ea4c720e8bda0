//! Who waits for which names.
//!
//! A waiter lists the names that it lacks, but is on the wait list of only one of them. When that one
//! appears it moves on to the next that it still lacks. So the work for a waiter is bounded by its
//! own names, and a name that thousands await costs each of them four bytes.

use std::collections::BTreeSet;
use std::sync::Arc;

use hashbrown::{Equivalent, HashMap};
use slab::Slab;

use crate::name::Name;

/// Identifies a waiter. Later waiters have larger ids, and none is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct WaiterId(u64);

/// An index into [`Waiters::awaited`], kept narrow because there can be millions of them.
type NameId = u32;

/// Roughly what an awaited name takes beside its bytes.
const NAME_OVERHEAD: usize = 128;

#[derive(Debug)]
struct AwaitedName {
    name: Arc<[u8]>,
    /// How often it appears in the waiters' lists.
    uses: usize,
    /// The latest waiter that existed when the key was last created. That one and all before it
    /// have seen the key. It is 0 while the key has been missing all along.
    seen_up_to: WaiterId,
    wait_list: BTreeSet<WaiterId>,
}

#[derive(Debug)]
struct Waiter<W> {
    /// It is on the wait list of the last of these.
    missing: Vec<NameId>,
    token: W,
}

#[derive(Debug)]
pub(super) struct Waiters<W> {
    ids: HashMap<Arc<[u8]>, NameId>,
    awaited: Slab<AwaitedName>,
    waiting: HashMap<WaiterId, Waiter<W>>,
    latest: WaiterId,
    bytes: usize,
    woken: Vec<W>,
}

impl<W> Default for Waiters<W> {
    fn default() -> Self {
        Self {
            ids: HashMap::new(),
            awaited: Slab::new(),
            waiting: HashMap::new(),
            latest: WaiterId(0),
            bytes: 0,
            woken: Vec::new(),
        }
    }
}

impl<W> Waiters<W> {
    pub(super) fn names(&self) -> impl Iterator<Item = (NameId, &[u8], usize)> {
        (self.awaited.iter()).map(|(id, awaited)| (id as NameId, &*awaited.name, awaited.uses))
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The waiters woken since the last call, earliest first.
    pub(super) fn take_woken(&mut self) -> impl Iterator<Item = W> {
        self.woken.drain(..)
    }

    pub(super) fn lacked_by(&self, id: WaiterId) -> &[NameId] {
        self.waiting.get(&id).map_or(&[], |waiter| &waiter.missing)
    }

    pub(super) fn add<'a>(
        &mut self,
        names: impl Iterator<Item = &'a [u8]>,
        is_key: impl Fn(&[u8]) -> bool,
        has_item: impl Fn(&[u8]) -> bool,
        token: W,
    ) -> Option<WaiterId> {
        let mut missing = Vec::new();
        for name in names.filter(|name| !has_item(name)) {
            // Ranks list the same names in the same order, so a guess mostly spares both look-ups.
            let guess = missing.last().map_or(0, |id| id + 1);
            if let Some(awaited) = self.awaited.get_mut(guess as usize)
                && awaited.seen_up_to == WaiterId(0)
                && Name(name).equivalent(&awaited.name)
            {
                awaited.uses += 1;
                missing.push(guess);
            } else if !is_key(name) {
                missing.push(self.intern(name));
            }
        }
        missing.shrink_to_fit();
        let first = *missing.last()?;
        self.bytes += missing.capacity() * size_of::<NameId>();
        self.latest.0 += 1;
        self.awaited[first as usize].wait_list.insert(self.latest);
        self.waiting.insert(self.latest, Waiter { missing, token });
        Some(self.latest)
    }

    pub(super) fn remove(&mut self, id: WaiterId) -> bool {
        let Some(waiter) = self.waiting.remove(&id) else {
            return false;
        };
        if let Some(&current) = waiter.missing.last() {
            self.awaited[current as usize].wait_list.remove(&id);
        }
        self.bytes -= waiter.missing.capacity() * size_of::<NameId>();
        waiter
            .missing
            .into_iter()
            .for_each(|name| self.release(name));
        true
    }

    pub(super) fn key_created(&mut self, key: &[u8], has_item: impl Fn(&[u8]) -> bool) {
        let Some(&name) = self.ids.get(key) else {
            return;
        };
        let awaited = &mut self.awaited[name as usize];
        awaited.seen_up_to = self.latest;
        for id in std::mem::take(&mut awaited.wait_list) {
            self.advance(id, &has_item);
        }
    }

    /// Moves waiters off the queue's wait list until one of them is woken.
    pub(super) fn item_arrived(&mut self, queue: &[u8], has_item: impl Fn(&[u8]) -> bool) {
        while let Some(&name) = self.ids.get(queue)
            && let Some(id) = self.awaited[name as usize].wait_list.pop_first()
            && !self.advance(id, &has_item)
        {}
    }

    /// Puts a waiter that is on no wait list onto the next one, or wakes it and says so.
    fn advance(&mut self, id: WaiterId, has_item: impl Fn(&[u8]) -> bool) -> bool {
        let Some(mut waiter) = self.waiting.remove(&id) else {
            return false;
        };
        while let Some(&name) = waiter.missing.last() {
            let awaited = &mut self.awaited[name as usize];
            if awaited.seen_up_to < id && !has_item(&awaited.name) {
                awaited.wait_list.insert(id);
                self.waiting.insert(id, waiter);
                return false;
            }
            waiter.missing.pop();
            self.release(name);
        }
        self.bytes -= waiter.missing.capacity() * size_of::<NameId>();
        self.woken.push(waiter.token);
        true
    }

    #[inline]
    fn intern(&mut self, name: &[u8]) -> NameId {
        let Some(&id) = self.ids.get(&Name(name)) else {
            return self.intern_new(name);
        };
        self.awaited[id as usize].uses += 1;
        id
    }

    #[cold]
    fn intern_new(&mut self, name: &[u8]) -> NameId {
        self.bytes += name.len() + NAME_OVERHEAD;
        let name = Arc::<[u8]>::from(name);
        // Memory runs out long before four billion names are awaited at once.
        let id = self.awaited.insert(AwaitedName {
            name: Arc::clone(&name),
            uses: 1,
            seen_up_to: WaiterId(0),
            wait_list: BTreeSet::new(),
        }) as NameId;
        self.ids.insert(name, id);
        id
    }

    #[inline]
    fn release(&mut self, id: NameId) {
        let awaited = &mut self.awaited[id as usize];
        awaited.uses -= 1;
        if awaited.uses == 0 {
            self.forget(id);
        }
    }

    #[cold]
    fn forget(&mut self, id: NameId) {
        let name = self.awaited.remove(id as usize).name;
        self.bytes -= name.len() + NAME_OVERHEAD;
        self.ids.remove(&name);
    }

    #[cfg(test)]
    pub(super) fn holds_nothing(&self) -> bool {
        self.ids.is_empty() && self.awaited.is_empty() && self.waiting.is_empty() && self.bytes == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
