//! The contents of a store, and what each command does to them.

mod budget;
mod entries;
mod leases;
mod memberships;
mod rules;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::caller::Caller;
use crate::command::{Command, LeaseCommand, List, Page};
use crate::fields::SIZE_LEN;
use crate::refusal::Refused;
use crate::reply::{Reply, Values};
use crate::waits::Waits;
pub use budget::{Budget, ENTRY_OVERHEAD};
use entries::Entries;
use leases::LeaseTable;
pub use rules::{Rules, token_floor};
use writes::Writes;

/// Leases may take one part in so many on top of the data, so that a full store loses no member.
const LEASE_SHARE: usize = 32;

/// Keys, queues and leases. It knows no protocol, holds no waker and reads no clock.
#[derive(Debug)]
pub struct Table {
    entries: Entries,
    leases: LeaseTable,
    rules: Rules,
}

/// The value of each key, looked up as it is asked for.
#[derive(Clone, Debug)]
pub struct Lookup<'t, L> {
    entries: &'t Entries,
    keys: L,
}

impl<L: Iterator<Item: AsRef<[u8]>> + Clone> Values for Lookup<'_, L> {
    #[inline(always)] // An all-gather looks up a key for every pair of ranks.
    fn each(&self) -> impl Iterator<Item = Option<&Bytes>> {
        self.keys.clone().map(|key| self.entries.get(key.as_ref()))
    }
}

impl Table {
    /// An empty store.
    pub fn new(rules: Rules) -> Self {
        Self {
            entries: Entries::new(Budget::new(rules.max_data)),
            leases: LeaseTable::new(rules.token_floor, rules.max_data / LEASE_SHARE),
            rules,
        }
    }

    /// Replaces the rules' `max_data`. What is stored stays, also if it is more.
    pub(crate) fn set_max_data(&mut self, max_data: usize) {
        self.entries.budget.set_share(max_data);
        self.leases.budget.set_share(max_data / LEASE_SHARE);
    }

    /// Carries out a command. `now` is the time since any fixed moment.
    ///
    /// A command that must wait for others is parked in `waits`, and has no reply yet. Those that this one
    /// ends are released there. Long values that leave the table go to `removed`, since replies may still
    /// refer to them.
    #[inline]
    pub fn apply<'a, L: List<'a>>(
        &mut self,
        caller: Caller,
        command: Command<&'a [u8], L>,
        now: Duration,
        waits: &mut Waits,
        removed: &mut Vec<Bytes>,
    ) -> Result<Option<Reply<Lookup<'_, L>>>, Refused> {
        let mut writes = Writes {
            entries: &mut self.entries,
            rules: &self.rules,
            waits,
            removed,
        };
        Ok(Some(match command {
            Command::Get(keys) => Reply::Values(Lookup {
                entries: &self.entries,
                keys,
            }),
            Command::Check(mut names) => Reply::Flag(names.all(|name| self.is_present(name))),
            Command::Presence(names) => {
                Reply::Flags(names.map(|name| self.is_present(name)).collect())
            }
            Command::Wait(names) => {
                let is_key = |name: &[u8]| self.entries.get(name).is_some();
                let has_item = |name: &[u8]| self.entries.has_item(name);
                let is_parked = waits.await_names(caller, names, is_key, has_item, now);
                return Ok((!is_parked).then_some(Reply::Ready));
            }
            Command::Set(mut list) => {
                writes.set(std::iter::from_fn(move || list.next().zip(list.next())))?;
                Reply::Done
            }
            Command::Append(key, bytes) => {
                writes.append(key, bytes)?;
                Reply::Done
            }
            Command::CompareSet(key, expected, desired) => {
                // An empty expected value also matches a missing key.
                if writes.entries.get(key).map_or(&[][..], |value| value) == expected {
                    writes.set(std::iter::once((key, desired)))?;
                }
                Reply::Value(self.entries.get(key).cloned())
            }
            Command::Add(key, delta) => Reply::Number(writes.add(key, delta)?),
            Command::Delete(key) => Reply::Number(writes.delete(key).into()),
            Command::Count => Reply::Number(self.key_count() as i64),
            Command::List(page) => {
                let keys = self.entries.keys(page.prefix, page.first).cloned();
                let (keys, next) = cut(keys, page, |key| SIZE_LEN + key.len());
                Reply::Keys { keys, next }
            }
            Command::CountPrefix(page) => {
                let mut keys = self.entries.keys(page.prefix, page.first);
                Reply::Counted {
                    keys: keys.by_ref().take(page.len).count(),
                    next: keys.next().cloned(),
                }
            }
            Command::DeletePrefix(prefix, most) => {
                let (keys, has_more) = writes.delete_prefix(prefix, most);
                Reply::Deleted { keys, has_more }
            }
            Command::Push(queue, item) => {
                writes.push(queue, item)?;
                Reply::Done
            }
            Command::Pop(queue) => Reply::Popped {
                len_before: writes.entries.queue_len(queue),
                item: writes.pop(queue),
            },
            Command::QueueLen(queue) => Reply::Number(self.entries.queue_len(queue) as i64),
            Command::Barrier(key, world_size) => {
                if writes.add(key, 1)? < world_size {
                    waits.await_barrier(caller, key, world_size, now);
                    return Ok(None);
                }
                waits.barrier_completed(key);
                Reply::Ready
            }
            Command::Lease(command) => return self.apply_to_leases(caller, command, now, waits),
        }))
    }

    fn apply_to_leases<V>(
        &mut self,
        caller: Caller,
        command: LeaseCommand<&[u8]>,
        now: Duration,
        waits: &mut Waits,
    ) -> Result<Option<Reply<V>>, Refused> {
        let (leases, end) = (&mut self.leases, |ttl| now.saturating_add(ttl));
        leases.expire(now, waits);
        Ok(Some(match command {
            LeaseCommand::Acquire(name, holder, _, ttl) if leases.is_held(name) => {
                Reply::Number(leases.renew(name, holder, end(ttl)).unwrap_or(0) as i64)
            }
            LeaseCommand::Acquire(name, holder, value, ttl) => {
                leases.budget.admit([name], leases::cost(name, value))?;
                let token = leases.grant(name, value, holder, end(ttl), waits);
                leases.tell_budgets(name, &mut self.entries.budget);
                Reply::Number(token as i64)
            }
            LeaseCommand::Renew(name, holder, ttl) => {
                Reply::Flag(leases.renew(name, holder, end(ttl)).is_some())
            }
            LeaseCommand::Release(name, holder) => {
                leases.release(name, holder, waits);
                Reply::Done
            }
            LeaseCommand::List(page) => {
                let held = (leases.under(page.prefix, page.first))
                    .map(|(name, token, value)| (Arc::clone(name), token, value.clone()));
                let (leases, next) = cut(held, page, |(name, _, value)| {
                    4 * SIZE_LEN + name.len() + value.len()
                });
                let next = next.map(|(name, ..)| name);
                Reply::Leases { leases, next }
            }
            LeaseCommand::Watch(prefix, seen) if leases.digest(prefix) != seen => Reply::Ready,
            LeaseCommand::Watch(prefix, _) => {
                waits.await_leases(caller, prefix, now);
                return Ok(None);
            }
        }))
    }

    /// Ends the leases that have run out.
    pub(crate) fn expire_leases(&mut self, now: Duration, waits: &mut Waits) {
        self.leases.expire(now, waits);
    }

    /// When `expire_leases` next has something to do.
    pub fn next_lease_end(&self) -> Option<Duration> {
        self.leases.next_end()
    }

    /// Releases another waiter if the queue has an item, in place of one that did not take it.
    pub fn pass_on(&self, queue: &[u8], waits: &mut Waits) {
        if self.entries.has_item(queue) {
            waits.item_arrived(queue, |name| self.entries.has_item(name));
        }
    }

    /// Has [`is_unchanged`](Self::is_unchanged) speak of the keys from `first` to `last`, as they are now.
    pub(crate) fn watch_for_changes(&mut self, first: &[u8], last: &[u8]) {
        self.entries.watch_for_changes(first, last);
    }

    /// Whether none of those keys has been overwritten or deleted since.
    pub(crate) fn is_unchanged(&self) -> bool {
        self.entries.is_unchanged()
    }

    /// The value of `key`.
    pub fn get(&self, key: &[u8]) -> Option<&Bytes> {
        self.entries.get(key)
    }

    /// Whether `name` is a key, or a queue with an item.
    #[inline]
    pub fn is_present(&self, name: &[u8]) -> bool {
        self.entries.is_present(name)
    }

    /// The number of keys.
    pub fn key_count(&self) -> usize {
        self.entries.key_count()
    }

    /// The number of queues that have an item.
    pub fn queue_count(&self) -> usize {
        self.entries.queue_count()
    }

    /// The number of leases.
    pub fn lease_count(&self) -> usize {
        self.leases.len()
    }

    /// The memory that keys, values, queues and leases take.
    #[inline]
    pub(crate) fn stored_bytes(&self) -> usize {
        self.entries.budget.used() + self.leases.budget.used()
    }

    /// Each key and each queue, with its share of that memory.
    pub fn sizes(&self) -> impl Iterator<Item = (&[u8], usize)> {
        self.entries.sizes()
    }
}

/// The first of `all` that fit `page`, and the one after them.
fn cut<T>(
    all: impl Iterator<Item = T>,
    page: Page<&[u8]>,
    size: impl Fn(&T) -> usize,
) -> (Vec<T>, Option<T>) {
    let (mut fitting, mut bytes) = (Vec::new(), 0);
    for item in all {
        if fitting.len() == page.len || bytes > page.bytes {
            return (fitting, Some(item));
        }
        bytes += size(&item);
        fitting.push(item);
    }
    (fitting, None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SessionId;

    struct Store(Table, Waits);

    fn caller(request: u64) -> Caller {
        SessionId::Connection(0).caller(request)
    }

    impl Store {
        fn new() -> Self {
            let table = Table::new(Rules {
                add: |_, _, _| Err(String::new()),
                max_value_len: usize::MAX,
                max_data: usize::MAX,
                report_removals_from: usize::MAX,
                token_floor: 0,
            });
            Self(table, Waits::default())
        }

        fn released(&mut self) -> Vec<u64> {
            (self
                .1
                .take_released()
                .iter()
                .map(|released| released.caller.request))
            .collect()
        }

        /// Gives the requests that the command released.
        fn run<'a>(&mut self, request: u64, command: Command<&'a str, &'a str>) -> Vec<u64> {
            let command = command.map(str::as_bytes, |list| list.split(' ').map(str::as_bytes));
            let (now, removed) = (Duration::ZERO, &mut Vec::new());
            (self
                .0
                .apply(caller(request), command, now, &mut self.1, removed))
            .unwrap();
            self.released()
        }

        fn wait(&mut self, names: &str, request: u64) {
            self.run(request, Command::Wait(names));
            assert!(self.1.is_parked(caller(request)));
        }

        fn set(&mut self, key: &str) -> Vec<u64> {
            self.run(0, Command::Set(&format!("{key} value")))
        }
    }

    #[test]
    fn a_key_counts_if_it_existed_at_some_moment_of_the_wait() {
        for (fleeting, last) in [("a", "b"), ("b", "a")] {
            let mut store = Store::new();
            store.wait("a b", 1);
            assert_eq!(store.set(fleeting), []);
            store.run(0, Command::Delete(fleeting));
            store.wait("a b", 2);
            assert_eq!(store.set(last), [1]);
            assert_eq!(store.set(fleeting), [2]);
            assert!(store.1.holds_nothing());
        }
    }

    #[test]
    fn a_cancelled_waiter_is_forgotten_with_its_names() {
        let mut store = Store::new();
        store.wait("a a b c", 1);
        store.wait("c c", 2);
        assert!(store.1.cancel(caller(1)));
        assert_eq!(store.set("c"), [2]);
        assert!(!store.1.cancel(caller(1)) && !store.1.cancel(caller(2)));
        assert!(store.1.holds_nothing());
    }

    #[test]
    fn a_push_wakes_the_earliest_waiter_that_it_satisfies() {
        let mut store = Store::new();
        store.wait("k q", 1);
        store.wait("q", 2);
        store.wait("q", 3);
        assert_eq!(store.run(0, Command::Push("q", "")), [2]);
        store.0.pass_on(b"q", &mut store.1);
        assert_eq!(store.released(), [3]);
        assert_eq!(store.set("k"), [1]);
    }

    #[test]
    fn a_name_that_others_still_list_is_not_awaited_once_it_is_there() {
        let mut store = Store::new();
        store.wait("a b c", 1);
        assert_eq!(store.set("b"), []);
        store.wait("a b c", 2);
        assert_eq!(store.1.waiting().last().unwrap().lacked.len(), 2);
        assert_eq!(store.set("a"), []);
        assert_eq!(store.set("c"), [1, 2]);
    }
}
