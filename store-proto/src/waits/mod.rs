//! The commands that wait for others: for names, at a barrier, or for a change of leases.

mod names;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use crate::caller::{Caller, SessionId};
use names::{WaiterId, Waiters};

/// Roughly what a parked command takes, beside the names that it awaits.
const PARKED_OVERHEAD: usize = 128;

/// The table of parked commands. It is told what happens in the store, and says which commands that ends.
#[derive(Debug, Default)]
pub struct Waits {
    /// In order, so that those of a session lie together.
    parked: BTreeMap<Caller, Parked>,
    names: Waiters<Caller>,
    /// Apart from the waiters on names, because only a barrier that completes releases its callers.
    barriers: HashMap<Arc<[u8]>, Barrier>,
    /// By prefix.
    lease_watchers: BTreeMap<Arc<[u8]>, BTreeSet<Caller>>,
    released: Vec<Released>,
}

#[derive(Debug)]
struct Parked {
    awaited: Awaited,
    since: Duration,
    /// About how much memory it took.
    bytes: usize,
}

#[derive(Debug)]
enum Awaited {
    Names(WaiterId),
    Barrier(Arc<[u8]>),
    /// A change of the leases under this prefix.
    Leases(Arc<[u8]>),
}

#[derive(Debug)]
struct Barrier {
    /// As the latest arrival said.
    expected: i64,
    callers: BTreeSet<Caller>,
}

/// A parked command that is over.
#[derive(Debug)]
pub struct Released {
    /// Whose it was.
    pub caller: Caller,
    /// What ended it.
    pub by: ReleasedBy,
}

/// What ended a parked command.
#[derive(Debug)]
pub enum ReleasedBy {
    /// A new key, or a change of leases.
    Change,
    /// The last arrival at its barrier.
    Barrier,
    /// An item of this queue, which woke this caller alone. If the caller takes none, pass the wake-up on.
    Item(Arc<[u8]>),
}

/// A parked command, for the status.
#[derive(Debug)]
pub struct Waiting<'w> {
    /// Whose it is.
    pub session: SessionId,
    /// When it was given.
    pub since: Duration,
    /// The numbers, as in [`Waits::awaited`], of the names that it may still lack. At a barrier there are none.
    pub lacked: &'w [u32],
}

/// A barrier at which somebody waits, for the status.
#[derive(Debug)]
pub struct OpenBarrier<'w> {
    /// Where its count is.
    pub key: &'w [u8],
    /// The world size, as the latest arrival gave it.
    pub expected: i64,
    /// Those who are there.
    pub waiting: Vec<Waiting<'w>>,
}

impl Waits {
    /// Parks a command until each of `names` has been present, and says whether any is not.
    pub(crate) fn await_names<'a>(
        &mut self,
        caller: Caller,
        names: impl Iterator<Item = &'a [u8]>,
        is_key: impl Fn(&[u8]) -> bool,
        has_item: impl Fn(&[u8]) -> bool,
        now: Duration,
    ) -> bool {
        let before = self.names.bytes();
        let Some(waiter) = self.names.add(names, is_key, has_item, caller) else {
            return false;
        };
        let bytes = self.names.bytes() - before;
        self.park(caller, Awaited::Names(waiter), bytes, now);
        true
    }

    pub(crate) fn await_barrier(
        &mut self,
        caller: Caller,
        key: &[u8],
        expected: i64,
        now: Duration,
    ) {
        // One copy of the key, however many wait.
        let known = self.barriers.get_key_value(key);
        let key = known.map_or_else(|| key.into(), |(key, _)| Arc::clone(key));
        let barrier = self.barriers.entry(Arc::clone(&key)).or_insert(Barrier {
            expected,
            callers: BTreeSet::new(),
        });
        barrier.expected = expected;
        barrier.callers.insert(caller);
        self.park(caller, Awaited::Barrier(key), 0, now);
    }

    pub(crate) fn await_leases(&mut self, caller: Caller, prefix: &[u8], now: Duration) {
        let name = Arc::from(prefix);
        let watchers = self.lease_watchers.entry(Arc::clone(&name)).or_default();
        watchers.insert(caller);
        self.park(caller, Awaited::Leases(name), prefix.len(), now);
    }

    fn park(&mut self, caller: Caller, awaited: Awaited, bytes: usize, since: Duration) {
        let parked = Parked {
            awaited,
            since,
            bytes: bytes + PARKED_OVERHEAD,
        };
        self.parked.insert(caller, parked);
    }

    #[inline]
    pub(crate) fn key_created(&mut self, key: &[u8], has_item: impl Fn(&[u8]) -> bool) {
        self.names.key_created(key, has_item);
        self.release_woken(|| ReleasedBy::Change);
    }

    /// Releases the earliest waiter that an item of `queue` satisfies.
    pub(crate) fn item_arrived(&mut self, queue: &[u8], has_item: impl Fn(&[u8]) -> bool) {
        self.names.item_arrived(queue, has_item);
        self.release_woken(|| ReleasedBy::Item(queue.into()));
    }

    fn release_woken(&mut self, by: impl Fn() -> ReleasedBy) {
        for caller in self.names.take_woken() {
            self.parked.remove(&caller);
            self.released.push(Released { caller, by: by() });
        }
    }

    pub(crate) fn barrier_completed(&mut self, key: &[u8]) {
        let callers = self.barriers.remove(key).map(|barrier| barrier.callers);
        (callers.into_iter().flatten())
            .for_each(|caller| self.release(caller, ReleasedBy::Barrier));
    }

    pub(crate) fn lease_changed(&mut self, name: &[u8]) {
        for len in 0..=name.len() {
            let watchers = self.lease_watchers.remove(&name[..len]);
            (watchers.into_iter().flatten())
                .for_each(|caller| self.release(caller, ReleasedBy::Change));
        }
    }

    fn release(&mut self, caller: Caller, by: ReleasedBy) {
        self.parked.remove(&caller);
        self.released.push(Released { caller, by });
    }

    /// Whether [`take_released`](Self::take_released) would give any.
    #[inline]
    pub(crate) fn has_released(&self) -> bool {
        !self.released.is_empty()
    }

    /// The commands that have ended since the last call, earliest first.
    #[inline]
    pub fn take_released(&mut self) -> Vec<Released> {
        std::mem::take(&mut self.released)
    }

    /// Ends a parked command without releasing it, and says whether there was one.
    pub fn cancel(&mut self, caller: Caller) -> bool {
        let Some(parked) = self.parked.remove(&caller) else {
            return false;
        };
        match parked.awaited {
            Awaited::Names(waiter) => drop(self.names.remove(waiter)),
            Awaited::Barrier(key) => {
                if let Some(barrier) = self.barriers.get_mut(&key)
                    && barrier.callers.remove(&caller)
                    && barrier.callers.is_empty()
                {
                    self.barriers.remove(&key);
                }
            }
            Awaited::Leases(prefix) => {
                if let Some(watchers) = self.lease_watchers.get_mut(&prefix)
                    && watchers.remove(&caller)
                    && watchers.is_empty()
                {
                    self.lease_watchers.remove(&prefix);
                }
            }
        }
        true
    }

    /// Cancels those of `callers` that are parked. It leaves arrivals at barriers, unless it is told to
    /// include them.
    pub(crate) fn cancel_all(&mut self, callers: RangeInclusive<Caller>, includes_barriers: bool) {
        let is_chosen =
            |parked: &Parked| includes_barriers || !matches!(parked.awaited, Awaited::Barrier(_));
        let chosen = (self.parked.range(callers)).filter(|(_, parked)| is_chosen(parked));
        for caller in Vec::from_iter(chosen.map(|(caller, _)| *caller)) {
            self.cancel(caller);
        }
    }

    /// Whether this caller has a command parked.
    pub(crate) fn is_parked(&self, caller: Caller) -> bool {
        self.parked.contains_key(&caller)
    }

    /// The memory that parked commands take.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.names.bytes() + self.parked.len() * PARKED_OVERHEAD
    }

    /// About a session's share of that memory.
    pub(crate) fn bytes_of(&self, session: SessionId) -> usize {
        let parked = self
            .parked
            .range(session.caller(0)..=session.caller(u64::MAX));
        parked.map(|(_, parked)| parked.bytes).sum()
    }

    /// Whether a session has few waits, which take no more than `bytes`. It is quick however many they are.
    pub(crate) fn are_few(&self, session: SessionId, bytes: usize) -> bool {
        const FEW: usize = 64;
        let mut parked = (self.parked).range(session.caller(0)..=session.caller(u64::MAX));
        let first: usize = (parked.by_ref().take(FEW).map(|(_, parked)| parked.bytes)).sum();
        first <= bytes && parked.next().is_none()
    }

    /// The names that waiters list, each with a number of its own and its count of waiters. A name stays
    /// listed after it has come, while a waiter lacks another.
    pub fn awaited(&self) -> impl Iterator<Item = (u32, &[u8], usize)> {
        self.names.names()
    }

    /// Every parked command. Those of one session come together.
    pub fn waiting(&self) -> impl Iterator<Item = Waiting<'_>> {
        (self.parked.iter()).map(|(caller, parked)| self.describe(*caller, parked))
    }

    /// The barriers at which somebody waits, in no order.
    pub fn barriers(&self) -> impl Iterator<Item = OpenBarrier<'_>> {
        self.barriers.iter().map(|(key, barrier)| OpenBarrier {
            key,
            expected: barrier.expected,
            waiting: (barrier.callers.iter())
                .filter_map(|caller| Some(self.describe(*caller, self.parked.get(caller)?)))
                .collect(),
        })
    }

    /// The number of those barriers.
    pub fn barrier_count(&self) -> usize {
        self.barriers.len()
    }

    fn describe(&self, caller: Caller, parked: &Parked) -> Waiting<'_> {
        Waiting {
            session: caller.session,
            since: parked.since,
            lacked: match parked.awaited {
                Awaited::Names(waiter) => self.names.lacked_by(waiter),
                Awaited::Barrier(_) | Awaited::Leases(_) => &[],
            },
        }
    }

    #[cfg(test)]
    pub(crate) fn holds_nothing(&self) -> bool {
        self.names.holds_nothing() && self.parked.is_empty()
    }
}
