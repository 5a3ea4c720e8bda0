//! Who waits for which names.
//!
//! A waiter lists the names that it lacks, but stands in line at only one of them. When that one
//! appears it moves on to the next that it still lacks. So the work for a waiter is bounded by its
//! own names, and a name that thousands await costs each of them four bytes.

use std::collections::BTreeSet;
use std::sync::Arc;

use hashbrown::HashMap;
use slab::Slab;

use super::name::Name;

/// Identifies a waiter. Later waiters have larger ids, and none is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaiterId(u64);

/// An index into [`Waiters::awaited`], kept narrow because there can be millions of them.
type NameId = u32;

/// Roughly what an awaited name takes beside its bytes.
const NAME_OVERHEAD: usize = 128;

#[derive(Debug)]
struct Awaited {
    name: Arc<[u8]>,
    /// How often it appears in the waiters' lists.
    uses: usize,
    /// The latest waiter that existed when the key was last created. That one and all before it
    /// have seen the key.
    seen_up_to: WaiterId,
    line: BTreeSet<WaiterId>,
}

#[derive(Debug)]
struct Waiter<W> {
    /// It stands in line at the last of these.
    lacks: Vec<NameId>,
    token: W,
}

#[derive(Debug)]
pub(super) struct Waiters<W> {
    ids: HashMap<Arc<[u8]>, NameId>,
    awaited: Slab<Awaited>,
    waiting: HashMap<WaiterId, Waiter<W>>,
    latest: WaiterId,
    pub(super) bytes: usize,
    pub(super) woken: Vec<W>,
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
    pub(super) fn len(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = (NameId, &[u8], usize)> {
        (self.awaited.iter()).map(|(id, awaited)| (id as NameId, &*awaited.name, awaited.uses))
    }

    pub(super) fn lacked_by(&self, id: WaiterId) -> &[NameId] {
        self.waiting.get(&id).map_or(&[], |waiter| &waiter.lacks)
    }

    pub(super) fn add<'a>(
        &mut self,
        names: impl Iterator<Item = &'a [u8]>,
        is_present: impl Fn(&[u8]) -> bool,
        token: W,
    ) -> Option<WaiterId> {
        let mut lacks = Vec::new();
        for name in names {
            if !is_present(name) {
                lacks.push(self.hold(name));
            }
        }
        lacks.shrink_to_fit();
        let first_stop = *lacks.last()?;
        self.bytes += lacks.capacity() * size_of::<NameId>();
        self.latest.0 += 1;
        self.awaited[first_stop as usize].line.insert(self.latest);
        self.waiting.insert(self.latest, Waiter { lacks, token });
        Some(self.latest)
    }

    pub(super) fn remove(&mut self, id: WaiterId) -> bool {
        let Some(waiter) = self.waiting.remove(&id) else {
            return false;
        };
        if let Some(&stop) = waiter.lacks.last() {
            self.awaited[stop as usize].line.remove(&id);
        }
        self.bytes -= waiter.lacks.capacity() * size_of::<NameId>();
        waiter.lacks.into_iter().for_each(|name| self.release(name));
        true
    }

    pub(super) fn key_created(&mut self, key: &[u8], has_item: impl Fn(&[u8]) -> bool) {
        let Some(&name) = self.ids.get(key) else {
            return;
        };
        let awaited = &mut self.awaited[name as usize];
        awaited.seen_up_to = self.latest;
        for id in std::mem::take(&mut awaited.line) {
            self.move_on(id, &has_item);
        }
    }

    /// Moves waiters out of the queue's line until one of them is woken.
    pub(super) fn item_arrived(&mut self, queue: &[u8], has_item: impl Fn(&[u8]) -> bool) {
        while let Some(&name) = self.ids.get(queue)
            && let Some(id) = self.awaited[name as usize].line.pop_first()
            && !self.move_on(id, &has_item)
        {}
    }

    /// Puts a waiter that is in no line into the next one, or wakes it and says so.
    fn move_on(&mut self, id: WaiterId, has_item: impl Fn(&[u8]) -> bool) -> bool {
        let Some(mut waiter) = self.waiting.remove(&id) else {
            return false;
        };
        while let Some(&name) = waiter.lacks.last() {
            let awaited = &mut self.awaited[name as usize];
            if awaited.seen_up_to < id && !has_item(&awaited.name) {
                awaited.line.insert(id);
                self.waiting.insert(id, waiter);
                return false;
            }
            waiter.lacks.pop();
            self.release(name);
        }
        self.bytes -= waiter.lacks.capacity() * size_of::<NameId>();
        self.woken.push(waiter.token);
        true
    }

    #[inline]
    fn hold(&mut self, name: &[u8]) -> NameId {
        let Some(&id) = self.ids.get(&Name(name)) else {
            return self.hold_new(name);
        };
        self.awaited[id as usize].uses += 1;
        id
    }

    #[cold]
    fn hold_new(&mut self, name: &[u8]) -> NameId {
        self.bytes += name.len() + NAME_OVERHEAD;
        let name = Arc::<[u8]>::from(name);
        // Memory runs out long before four billion names are awaited at once.
        let id = self.awaited.insert(Awaited {
            name: Arc::clone(&name),
            uses: 1,
            seen_up_to: WaiterId(0),
            line: BTreeSet::new(),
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
