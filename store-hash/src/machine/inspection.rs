//! Looking at a machine without changing it.

use std::time::Duration;

use store_core::Bytes;

use super::command::Caller;
use super::parked::{Awaited, PARKED_OVERHEAD};
use super::state::Machine;

/// A parked command.
#[derive(Debug)]
pub struct Waiting<'m, S> {
    /// Whose it is.
    pub session: S,
    /// When it was given.
    pub since: Duration,
    /// The numbers, as in [`Machine::awaited`], of the names that it may still lack. At a barrier there are none.
    pub lacked: &'m [u32],
}

/// A barrier at which somebody waits.
#[derive(Debug)]
pub struct OpenBarrier<'m, S> {
    /// Where its count is.
    pub key: &'m [u8],
    /// The world size, as the latest arrival gave it.
    pub expected: i64,
    /// Those who are there.
    pub waiting: Vec<Waiting<'m, S>>,
}

impl<S: Copy + Ord> Machine<S> {
    /// The value of `key`.
    pub fn get(&self, key: &[u8]) -> Option<&Bytes> {
        self.table.get(key)
    }

    /// The number of keys.
    pub fn key_count(&self) -> usize {
        self.table.key_count() - usize::from(self.constant.is_some())
    }

    /// The number of queues that have an item.
    pub fn queue_count(&self) -> usize {
        self.table.queue_count()
    }

    /// The number of barriers at which somebody waits.
    pub fn barrier_count(&self) -> usize {
        self.parked.barriers.len()
    }

    /// The memory that keys, values, queues and leases take.
    #[inline]
    pub fn stored_bytes(&self) -> usize {
        self.table.stored_bytes() + self.leases.bytes
    }

    /// The number of leases.
    pub fn lease_count(&self) -> usize {
        self.leases.len()
    }

    /// When [`expire_leases`](Self::expire_leases) next has something to do.
    pub fn next_lease_end(&self) -> Option<Duration> {
        self.leases.next_end()
    }

    /// Each key and each queue, with its share of that.
    pub fn sizes(&self) -> impl Iterator<Item = (&[u8], usize)> {
        (self.table.sizes()).filter(|(name, _)| self.constant != Some(name))
    }

    /// The memory that parked commands take.
    #[inline]
    pub fn waiting_bytes(&self) -> usize {
        self.table.waiting_bytes() + self.parked.waits.len() * PARKED_OVERHEAD
    }

    /// About a session's share of that.
    pub fn waiting_bytes_of(&self, session: S) -> usize {
        self.parked.of(session).map(|(_, wait)| wait.bytes).sum()
    }

    /// Whether this caller has a command parked.
    pub fn is_parked(&self, caller: Caller<S>) -> bool {
        self.parked.waits.contains_key(&caller)
    }

    /// The names that are awaited and missing, each with a number of its own and its count of waiters.
    pub fn awaited(&self) -> impl Iterator<Item = (u32, &[u8], usize)> {
        self.table.awaited()
    }

    /// Every parked command. Those of one session come together.
    pub fn waiting(&self) -> impl Iterator<Item = Waiting<'_, S>> {
        self.parked.waits.iter().map(|(caller, wait)| Waiting {
            session: caller.session,
            since: wait.since,
            lacked: match wait.awaited {
                Awaited::Names(waiter) => self.table.lacked_by(waiter),
                Awaited::Barrier(_) | Awaited::Leases(_) => &[],
            },
        })
    }

    /// The barriers at which somebody waits, in no order.
    pub fn barriers(&self) -> impl Iterator<Item = OpenBarrier<'_, S>> {
        self.parked.barriers.iter().map(|(key, barrier)| {
            let waiting = barrier.callers.iter().filter_map(|caller| {
                Some(Waiting {
                    session: caller.session,
                    since: self.parked.waits.get(caller)?.since,
                    lacked: &[],
                })
            });
            OpenBarrier {
                key,
                expected: barrier.expected,
                waiting: waiting.collect(),
            }
        })
    }
}
