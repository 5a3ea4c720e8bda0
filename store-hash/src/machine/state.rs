//! The machine, and what each command does to it.

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::compare_matches;
use store_core::{Bytes, Result};

use super::command::{Caller, Command, Event, LeaseCommand, List, Page, Refusal, Reply};
use super::leases::{self, LeaseTable};
use super::parked::{Awaited, PARKED_OVERHEAD, Parked, Wait};
use super::rules::Rules;
use super::table::Table;
use super::writes::Writes;

/// Leases may take one part in so many on top of the data, so that a full store loses no member.
const LEASE_SHARE: usize = 32;

/// The contents of a store, and who waits there. `S` names a session.
#[derive(Debug)]
pub struct Machine<S> {
    pub(super) table: Table<Caller<S>>,
    pub(super) parked: Parked<S>,
    pub(super) leases: LeaseTable<S>,
    pub(super) constant: Option<&'static [u8]>,
    rules: Rules,
    events: Vec<Event<S>>,
}

/// The value of each key, looked up as it is asked for.
#[derive(Clone, Debug)]
pub struct Values<'m, S, L> {
    table: &'m Table<Caller<S>>,
    keys: L,
}

impl<'a, 'm, S, L: List<'a>> Iterator for Values<'m, S, L> {
    type Item = Option<&'m Bytes>;

    #[inline(always)] // An all-gather calls it for every pair of ranks.
    fn next(&mut self) -> Option<Self::Item> {
        Some(self.table.get(self.keys.next()?))
    }
}

impl<S: Copy + Ord> Machine<S> {
    /// An empty store.
    pub fn new(rules: Rules) -> Self {
        Self {
            table: Table::default(),
            parked: Parked::new(),
            leases: LeaseTable::new(rules.token_floor),
            constant: None,
            rules,
            events: Vec::new(),
        }
    }

    /// Gives it one key that reads like any other, but cannot be changed, and is neither counted nor listed.
    #[must_use]
    pub fn with_constant(mut self, key: &'static [u8], value: Bytes) -> Self {
        self.table.set(key, value);
        self.constant = Some(key);
        self
    }

    /// Carries out a command. `now` is the time since any fixed moment. Afterwards, take the
    /// [`events`](Self::events).
    #[inline]
    pub fn apply<'a, L: List<'a>>(
        &mut self,
        caller: Caller<S>,
        command: Command<'a, L>,
        now: Duration,
    ) -> Result<Reply<'_, Values<'_, S, L>>, Refusal> {
        let mut writes = Writes {
            table: &mut self.table,
            events: &mut self.events,
            rules: &self.rules,
            constant: self.constant,
        };
        Ok(match command {
            Command::Get(keys) => Reply::Values(Values {
                table: &self.table,
                keys,
            }),
            Command::Check(mut names) => Reply::Flag(names.all(|name| self.table.is_present(name))),
            Command::Presence(names) => {
                Reply::Flags(names.map(|name| self.table.is_present(name)).collect())
            }
            Command::Wait(names) => self.wait(caller, names, now),
            Command::Set(mut list) => {
                writes.set(std::iter::from_fn(move || list.next().zip(list.next())))?;
                self.release_woken(None);
                Reply::Done
            }
            Command::Append(key, bytes) => {
                writes.append(key, bytes)?;
                self.release_woken(None);
                Reply::Done
            }
            Command::CompareSet(key, expected, desired) => {
                if compare_matches(writes.table.get(key).map(|value| &value[..]), expected)
                    && self.constant != Some(key)
                {
                    writes.set(std::iter::once((key, desired)))?;
                    self.release_woken(None);
                }
                Reply::Value(self.table.get(key))
            }
            Command::Add(key, delta) => {
                let sum = writes.add(key, delta)?;
                self.release_woken(None);
                Reply::Number(sum)
            }
            Command::Delete(key) => Reply::Number(writes.delete(key)?.into()),
            Command::Count => Reply::Number(self.key_count() as i64),
            Command::List(page) => self.list(page),
            Command::CountPrefix(page) => {
                let mut keys = self.keys(page);
                Reply::Counted {
                    keys: keys.by_ref().take(page.len).count(),
                    next: keys.next(),
                }
            }
            Command::DeletePrefix(prefix, most) => {
                let (keys, has_more) = writes.delete_prefix(prefix, most);
                Reply::Deleted { keys, has_more }
            }
            Command::Push(queue, item) => {
                writes.push(queue, item)?;
                self.release_woken(Some(queue));
                Reply::Done
            }
            Command::Pop(queue) => Reply::Popped {
                len_before: writes.table.queue_len(queue),
                item: writes.pop(queue),
            },
            Command::QueueLen(queue) => Reply::Number(self.table.queue_len(queue) as i64),
            Command::Barrier(key, world_size) => {
                let arrived = writes.add(key, 1)?;
                self.release_woken(None);
                if arrived < world_size {
                    self.parked.arrive(caller, key, world_size, now);
                    return Ok(Reply::Parked);
                }
                let released = |caller| Event::Released {
                    caller,
                    queue: None,
                };
                self.events.extend(self.parked.release(key).map(released));
                Reply::Ready
            }
            Command::Lease(command) => return self.on_leases(caller, command, now),
        })
    }

    /// Has [`is_unchanged`](Self::is_unchanged) speak of the keys from `first` to `last`, as they are now.
    pub fn look_out_for_changes(&mut self, first: &[u8], last: &[u8]) {
        self.table.unchanged = Some(first.into()..=last.into());
    }

    /// Whether none of those keys has been overwritten or deleted since.
    pub fn is_unchanged(&self) -> bool {
        self.table.unchanged.is_some()
    }

    /// Ends the leases that have run out. Afterwards, take the [`events`](Self::events).
    pub fn expire_leases(&mut self, now: Duration) {
        self.leases.expire(now);
        for caller in self.leases.woken.drain(..) {
            self.parked.waits.remove(&caller);
            self.events.push(Event::Released {
                caller,
                queue: None,
            });
        }
    }

    fn on_leases<V>(
        &mut self,
        caller: Caller<S>,
        command: LeaseCommand<'_>,
        now: Duration,
    ) -> Result<Reply<'_, V>, Refusal> {
        self.expire_leases(now);
        let reply = match command {
            LeaseCommand::Acquire(name, holder, _, ttl) if self.leases.is_held(name) => {
                Reply::Number(
                    self.leases
                        .renew(name, holder, now.saturating_add(ttl))
                        .unwrap_or(0) as i64,
                )
            }
            LeaseCommand::Acquire(name, holder, value, ttl) => {
                let share = self.rules.max_data / LEASE_SHARE;
                if self.leases.bytes + leases::cost(name, value) > share {
                    return Err(Refusal::Full(share));
                }
                Reply::Number(
                    self.leases
                        .grant(name, value, holder, now.saturating_add(ttl))
                        as i64,
                )
            }
            LeaseCommand::Renew(name, holder, ttl) => Reply::Flag(
                self.leases
                    .renew(name, holder, now.saturating_add(ttl))
                    .is_some(),
            ),
            LeaseCommand::Release(name, holder) => {
                self.leases.release(name, holder);
                Reply::Done
            }
            LeaseCommand::List(page) => {
                let mut leases = self.leases.under(page.prefix, page.first);
                return Ok(Reply::Leases {
                    leases: leases.by_ref().take(page.len).collect(),
                    next: leases.next().map(|(name, ..)| name),
                });
            }
            LeaseCommand::Watch(prefix, seen) if self.leases.digest(prefix) != seen => Reply::Ready,
            LeaseCommand::Watch(prefix, _) => {
                let (prefix, bytes) = (Arc::from(prefix), PARKED_OVERHEAD + prefix.len());
                self.leases.watch(Arc::clone(&prefix), caller);
                self.parked.waits.insert(
                    caller,
                    Wait {
                        awaited: Awaited::Leases(prefix),
                        since: now,
                        bytes,
                    },
                );
                Reply::Parked
            }
        };
        // For the watchers whom this command woke.
        self.expire_leases(now);
        Ok(reply)
    }

    /// What has happened since the last call, earliest first.
    #[inline]
    pub fn events(&mut self) -> impl Iterator<Item = Event<S>> {
        self.events.drain(..)
    }

    /// Ends a parked command without an event, and says whether there was one.
    pub fn cancel(&mut self, caller: Caller<S>) -> bool {
        let awaited = self.parked.remove(caller);
        match &awaited {
            Some(Awaited::Names(waiter)) => drop(self.table.cancel(*waiter)),
            Some(Awaited::Leases(prefix)) => self.leases.unwatch(prefix, caller),
            Some(Awaited::Barrier(_)) | None => {}
        }
        awaited.is_some()
    }

    /// Wakes another waiter if the queue has an item, in place of one that did not take it.
    pub fn pass_on(&mut self, queue: &[u8]) {
        self.table.pass_on_wake(queue);
        self.release_woken(Some(queue));
    }

    /// Cancels a session's waits. Its arrivals at barriers stay parked, since giving those again would
    /// count them twice.
    pub fn cancel_waits(&mut self, session: S) {
        self.cancel_where(session, |awaited| !matches!(awaited, Awaited::Barrier(_)));
    }

    /// Cancels all that a session has parked.
    pub fn end_session(&mut self, session: S) {
        self.cancel_where(session, |_| true);
    }

    fn cancel_where(&mut self, session: S, is_chosen: impl Fn(&Awaited) -> bool) {
        let chosen = (self.parked.of(session)).filter(|(_, wait)| is_chosen(&wait.awaited));
        for caller in Vec::from_iter(chosen.map(|(caller, _)| *caller)) {
            self.cancel(caller);
        }
    }

    fn wait<'a, V>(
        &mut self,
        caller: Caller<S>,
        names: impl List<'a>,
        now: Duration,
    ) -> Reply<'_, V> {
        let before = self.table.waiting_bytes();
        let Some(waiter) = self.table.wait(names, caller) else {
            return Reply::Ready;
        };
        let wait = Wait {
            awaited: Awaited::Names(waiter),
            since: now,
            bytes: self.table.waiting_bytes() - before + PARKED_OVERHEAD,
        };
        self.parked.waits.insert(caller, wait);
        Reply::Parked
    }

    fn keys<'m>(&'m self, page: Page<'_>) -> impl Iterator<Item = &'m [u8]> {
        let keys = self.table.keys(page.prefix, page.first).map(|key| &**key);
        keys.filter(|key| self.constant != Some(key))
    }

    fn list<V>(&self, page: Page<'_>) -> Reply<'_, V> {
        let mut keys = self.keys(page);
        Reply::Keys {
            keys: keys.by_ref().take(page.len).collect(),
            next: keys.next(),
        }
    }

    #[inline]
    fn release_woken(&mut self, queue: Option<&[u8]>) {
        for caller in self.table.take_woken() {
            self.parked.waits.remove(&caller);
            let queue = queue.map(Arc::from);
            self.events.push(Event::Released { caller, queue });
        }
    }
}
