//! The commands that are not answered yet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use super::command::Caller;
use super::waiters::WaiterId;

/// Roughly what a parked command takes, beside the names that it awaits.
pub(super) const PARKED_OVERHEAD: usize = 128;

#[derive(Debug)]
pub(super) enum Awaited {
    Names(WaiterId),
    Barrier(Arc<[u8]>),
    /// A change of those under this prefix.
    Leases(Arc<[u8]>),
}

#[derive(Debug)]
pub(super) struct Wait {
    pub(super) awaited: Awaited,
    pub(super) since: Duration,
    /// About how much memory it took.
    pub(super) bytes: usize,
}

#[derive(Debug)]
pub(super) struct Barrier<S> {
    /// As the latest arrival said.
    pub(super) expected: i64,
    pub(super) callers: BTreeSet<Caller<S>>,
}

#[derive(Debug)]
pub(super) struct Parked<S> {
    /// In order, so that those of a session lie together.
    pub(super) waits: BTreeMap<Caller<S>, Wait>,
    /// Apart from the table's waiters, because only a barrier that completes releases them.
    pub(super) barriers: HashMap<Arc<[u8]>, Barrier<S>>,
}

impl<S: Copy + Ord> Parked<S> {
    pub(super) fn new() -> Self {
        Self {
            waits: BTreeMap::new(),
            barriers: HashMap::new(),
        }
    }

    pub(super) fn of(&self, session: S) -> impl Iterator<Item = (&Caller<S>, &Wait)> {
        let caller = |request| Caller { session, request };
        self.waits.range(caller(0)..=caller(u64::MAX))
    }

    pub(super) fn arrive(&mut self, caller: Caller<S>, key: &[u8], expected: i64, now: Duration) {
        // One copy of the key, however many wait.
        let known = self.barriers.get_key_value(key);
        let key = known.map_or_else(|| key.into(), |(key, _)| Arc::clone(key));
        let barrier = self.barriers.entry(Arc::clone(&key)).or_insert(Barrier {
            expected,
            callers: BTreeSet::new(),
        });
        barrier.expected = expected;
        barrier.callers.insert(caller);
        let wait = Wait {
            awaited: Awaited::Barrier(key),
            since: now,
            bytes: PARKED_OVERHEAD,
        };
        self.waits.insert(caller, wait);
    }

    /// Ends a barrier, and gives those who were at it.
    pub(super) fn release(&mut self, key: &[u8]) -> impl Iterator<Item = Caller<S>> {
        let callers = self.barriers.remove(key).map(|barrier| barrier.callers);
        (callers.into_iter().flatten()).inspect(|caller| drop(self.waits.remove(caller)))
    }

    pub(super) fn remove(&mut self, caller: Caller<S>) -> Option<Awaited> {
        let awaited = self.waits.remove(&caller)?.awaited;
        if let Awaited::Barrier(key) = &awaited
            && let Some(barrier) = self.barriers.get_mut(key)
            && barrier.callers.remove(&caller)
            && barrier.callers.is_empty()
        {
            self.barriers.remove(key);
        }
        Some(awaited)
    }
}
