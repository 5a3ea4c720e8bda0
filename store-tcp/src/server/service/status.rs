//! Finds the service's part of the [`Status`].

use std::cmp::Reverse;
use std::time::Duration;

use hashbrown::HashMap;
use store_hash::machine::Waiting;

use super::local::Service;
use super::peer::SessionId;
use super::summary::{ClientStats, pattern, shape, shown};
use crate::protocol::{KEY_PREFIX, parse_counter};
use crate::status::{AwaitedGroup, AwaitedKey, Barrier, Memory, Prefix, Relay, Status};

/// Of groups of keys, barriers, prefixes and hosts.
const MOST_SHOWN: usize = 50;
const KEYS_SHOWN: usize = 10;
/// Of a long wait, this many keys decide the groups that it counts in. That keeps a status quick when
/// ten thousand clients each await ten thousand keys.
const KEYS_SAMPLED: usize = 128;

/// Those who wait for the same thing.
#[derive(Default)]
struct Crowd<'a> {
    stats: ClientStats<'a>,
    /// The waits of a session come together, and it counts once.
    last_counted: Option<SessionId>,
}

/// Awaited keys of one shape.
#[derive(Default)]
struct Group<'a> {
    /// Each with its number of waiters.
    keys: Vec<(&'a [u8], usize)>,
    crowd: Crowd<'a>,
}

impl Service {
    /// The figures that take little time to find.
    pub(in crate::server) fn figures(&mut self, now: Duration) -> Status {
        self.memory.sweep(true);
        let mut waiting = Vec::from_iter(self.machine.waiting().map(|waiting| waiting.session));
        waiting.dedup();
        Status {
            sessions: self.sessions.len() as u64,
            requests: self.requests,
            keys: self.machine.key_count() as u64,
            queues: self.machine.queue_count() as u64,
            leases: self.machine.lease_count() as u64,
            upstream: self
                .forwarding
                .as_ref()
                .map(|forwarding| forwarding.upstream.status(forwarding.len())),
            ranks_joined: self.ranks_joined(),
            waiting_clients: waiting.len() as u64,
            barrier_count: self.machine.barrier_count() as u64,
            memory: Memory {
                data: self.machine.stored_bytes() as u64,
                waits: self.machine.waiting_bytes() as u64,
                buffers: (self.memory.buffer_bytes() + self.fetched_bytes()) as u64,
                sessions: self.sessions.bytes() as u64,
                limit: self.memory.limit as u64,
            },
            refused_writes: self.memory.refused_writes,
            seconds_since_refused_write: (self.memory.last_refusal)
                .map(|last| now.saturating_sub(last).as_secs()),
            ..Status::default()
        }
    }

    /// Adds who is there, who waits for what, and what holds the memory. The largest come first.
    pub(in crate::server) fn add_details(&self, status: &mut Status, now: Duration) {
        let groups = self.awaited_groups(now);
        status.awaited_group_count = groups.len() as u64;
        status.awaited = groups.into_iter().take(MOST_SHOWN).map(describe).collect();
        status.barriers = self.open_barriers(now);
        (status.prefix_count, status.prefixes) = self.prefixes();
        let mut ranks = ClientStats::default();
        for (_, session) in self.sessions.iter() {
            if session.peer().is_some() && session.label.rank.is_some() {
                ranks.add(session.address, Some(&session.label));
            }
        }
        let relays = self
            .sessions
            .iter()
            .map(|(_, session)| session)
            .filter(|session| session.joined.is_some());
        let mut relays = Vec::from_iter(relays);
        relays.sort_unstable_by_key(|session| (session.joined, &session.label.host));
        status.relay_count = relays.len() as u64;
        let relays = relays.into_iter().take(MOST_SHOWN);
        status.relays = relays
            .map(|session| Relay {
                host: session.label.host.clone(),
                address: session.address.to_canonical().to_string(),
                ranks: session.joined.unwrap_or(0),
            })
            .collect();
        status.ranks = ranks.clients(MOST_SHOWN);
    }

    fn count<'a>(&'a self, waiting: &Waiting<'_, SessionId>, now: Duration, crowd: &mut Crowd<'a>) {
        let stats = &mut crowd.stats;
        stats.longest_wait = stats.longest_wait.max(now.saturating_sub(waiting.since));
        if crowd.last_counted.replace(waiting.session) == Some(waiting.session) {
            return;
        }
        match waiting.session {
            SessionId::Connection(peer) => stats.add(self.peers[peer].address.ip(), None),
            SessionId::Native(key) => {
                if let Some(session) = self.sessions.get(key) {
                    stats.add(session.address, Some(&session.label));
                }
            }
        }
    }

    fn awaited_groups(&self, now: Duration) -> Vec<Group<'_>> {
        let (mut groups, mut by_shape, mut by_name) =
            (Vec::<Group>::new(), HashMap::new(), HashMap::new());
        for (name, key, waiters) in self.machine.awaited() {
            let group = *by_shape.entry(shape(key)).or_insert_with(|| {
                groups.push(Group::default());
                groups.len() - 1
            });
            groups[group].keys.push((key, waiters));
            by_name.insert(name, group);
        }
        for waiting in self.machine.waiting() {
            let names = waiting.lacked.iter().rev().take(KEYS_SAMPLED);
            for &group in names.filter_map(|name| by_name.get(name)) {
                self.count(&waiting, now, &mut groups[group].crowd);
            }
        }
        groups.sort_unstable_by_key(|Group { crowd, .. }| {
            Reverse((crowd.stats.clients, crowd.stats.longest_wait))
        });
        groups
    }

    fn open_barriers(&self, now: Duration) -> Vec<Barrier> {
        let mut barriers = Vec::from_iter(self.machine.barriers());
        barriers.sort_unstable_by_key(|barrier| (Reverse(barrier.waiting.len()), barrier.key));
        let described = barriers.into_iter().take(MOST_SHOWN).map(|barrier| {
            let mut crowd = Crowd::default();
            (barrier.waiting.iter()).for_each(|waiting| self.count(waiting, now, &mut crowd));
            let arrived = self
                .machine
                .get(barrier.key)
                .and_then(|count| parse_counter(count));
            Barrier {
                key: shown(barrier.key),
                arrived: arrived.unwrap_or(0),
                expected: barrier.expected,
                waiters: crowd.stats.waiters(),
            }
        });
        described.collect()
    }

    fn prefixes(&self) -> (u64, Vec<Prefix>) {
        let mut totals = HashMap::<&[u8], (u64, u64)>::new();
        let callers = self
            .machine
            .sizes()
            .filter(|(name, _)| name.starts_with(KEY_PREFIX.as_bytes()));
        for (name, size) in callers {
            let (bytes, names) = totals.entry(top_level(name)).or_default();
            (*bytes, *names) = (*bytes + size as u64, *names + 1);
        }
        let mut totals = Vec::from_iter(totals);
        let (count, order) = (totals.len(), |&(prefix, (bytes, _)): &(_, (u64, u64))| {
            (Reverse(bytes), prefix)
        });
        if count > MOST_SHOWN {
            totals.select_nth_unstable_by_key(MOST_SHOWN, order);
            totals.truncate(MOST_SHOWN);
        }
        totals.sort_unstable_by_key(order);
        let largest = totals.iter();
        let largest = largest.map(|&(prefix, (bytes, names))| Prefix {
            prefix: shown(prefix),
            names,
            bytes,
        });
        (count as u64, largest.collect())
    }
}

/// A name up to the first slash that follows something else. Without one, it is the whole name.
fn top_level(name: &[u8]) -> &[u8] {
    let end = name
        .windows(2)
        .position(|pair| pair[0] != b'/' && pair[1] == b'/');
    end.map_or(name, |end| &name[..end + 2])
}

fn describe(Group { mut keys, crowd }: Group<'_>) -> AwaitedGroup {
    keys.sort_unstable_by_key(|&(key, waiters)| (Reverse(waiters), key.len(), key));
    let most_awaited = keys
        .iter()
        .take(KEYS_SHOWN)
        .map(|(key, waiters)| AwaitedKey {
            key: shown(key),
            clients: *waiters as u64,
        });
    let mut waiters = crowd.stats.waiters();
    // The sample may have missed all of those who wait for these keys.
    if waiters.who.clients == 0 {
        waiters.who.clients = keys.first().map_or(0, |(_, waiters)| *waiters as u64);
    }
    AwaitedGroup {
        pattern: pattern(&Vec::from_iter(keys.iter().map(|(key, _)| *key))),
        key_count: keys.len() as u64,
        keys: most_awaited.collect(),
        waiters,
    }
}
