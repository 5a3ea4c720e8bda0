//! What the server says about itself. It has keys, but never a value.

use std::cmp::Reverse;
use std::time::Instant;

use hashbrown::HashMap;
use serde_json::{Value, json};

use super::summary::{Crowd, pattern, shape, shown};
use super::{State, Wait};
use crate::wire::parse_counter;

const GROUPS_SHOWN: usize = 50;
const KEYS_SHOWN: usize = 10;
/// Of a long wait, this many keys decide the groups that it counts in. That keeps a status quick when
/// ten thousand clients each await ten thousand keys.
const KEYS_SAMPLED: usize = 128;

/// Awaited keys of one shape.
#[derive(Default)]
struct Group<'a> {
    /// Each with its number of waiters.
    keys: Vec<(&'a [u8], usize)>,
    crowd: Crowd,
    last_counted: Option<usize>,
}

impl State {
    /// The figures that take no time to find.
    pub(in crate::server) fn figures(&mut self) -> Value {
        self.memory.sweep(true);
        let at_barriers: usize = self
            .barriers
            .values()
            .map(|barrier| barrier.waiting.len())
            .sum();
        json!({
            "keys": self.key_count(),
            "queues": self.table.queue_count(),
            "requests": self.requests,
            "ranks_joined": self.ranks_joined(),
            "waiting_clients": self.table.waiter_count() + at_barriers,
            "barrier_count": self.barriers.len(),
            "memory": {
                "data": self.table.stored_bytes(),
                "waits": self.table.waiting_bytes(),
                "buffers": self.memory.buffer_bytes(),
                "limit": self.memory.limit,
            },
        })
    }

    /// Adds who waits for what, the largest crowds first.
    pub(in crate::server) fn add_waits(&self, status: &mut Value) {
        let groups = self.awaited_groups();
        status["awaited_group_count"] = json!(groups.len());
        status["awaited"] = groups
            .into_iter()
            .take(GROUPS_SHOWN)
            .map(describe)
            .collect();
        status["barriers"] = self.open_barriers();
    }

    fn awaited_groups(&self) -> Vec<Group<'_>> {
        let (mut groups, mut by_shape, mut by_name) =
            (Vec::<Group>::new(), HashMap::new(), HashMap::new());
        for (name, key, waiters) in self.table.awaited() {
            let group = *by_shape.entry(shape(key)).or_insert_with(|| {
                groups.push(Group::default());
                groups.len() - 1
            });
            groups[group].keys.push((key, waiters));
            by_name.insert(name, group);
        }
        let now = Instant::now();
        for (id, session) in &self.sessions {
            let Wait::ForKeys(waiter, since) = session.wait else {
                continue;
            };
            let names = self.table.lacked_by(waiter).iter().rev().take(KEYS_SAMPLED);
            for &group in names.filter_map(|name| by_name.get(name)) {
                if groups[group].last_counted.replace(id) != Some(id) {
                    groups[group].crowd.add(session.peer.ip(), now - since);
                }
            }
        }
        groups.sort_unstable_by_key(|group| Reverse((group.crowd.clients, group.crowd.longest)));
        groups
    }

    fn open_barriers(&self) -> Value {
        let mut barriers = Vec::from_iter(&self.barriers);
        barriers.sort_unstable_by_key(|(key, barrier)| (Reverse(barrier.waiting.len()), *key));
        let described = barriers.into_iter().take(GROUPS_SHOWN).map(|(key, barrier)| {
            let mut crowd = Crowd::default();
            for session in barrier.waiting.iter().map(|id| &self.sessions[*id]) {
                if let Wait::AtBarrier(_, since) = session.wait {
                    crowd.add(session.peer.ip(), since.elapsed());
                }
            }
            let arrived = self.table.get(key).and_then(|count| parse_counter(count));
            crowd.describe(json!({"key": shown(key), "arrived": arrived.unwrap_or(0), "expected": barrier.expected}))
        });
        described.collect()
    }
}

fn describe(mut group: Group<'_>) -> Value {
    group
        .keys
        .sort_unstable_by_key(|&(key, waiters)| (Reverse(waiters), key.len(), key));
    let most_wanted = group.keys.iter().take(KEYS_SHOWN);
    let most_wanted =
        most_wanted.map(|(key, waiters)| json!({"key": shown(key), "clients": waiters}));
    // The sample may have missed some of those who wait for the most wanted key.
    let most_waiters = group.keys.first().map_or(0, |(_, waiters)| *waiters);
    if group.crowd.clients == 0 {
        group.crowd.clients = most_waiters;
    }
    group.crowd.describe(json!({
        "pattern": pattern(&Vec::from_iter(group.keys.iter().map(|(key, _)| *key))),
        "key_count": group.keys.len(),
        "keys": Value::from_iter(most_wanted),
    }))
}
