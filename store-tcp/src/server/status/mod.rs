//! Finds the service's part of the [`Status`].

mod summary;

use std::cmp::Reverse;
use std::time::Duration;

use hashbrown::HashMap;
use store_proto::names::{KEY_PREFIX, shown, top_level};
use store_proto::server::{Figures, Service};
use store_proto::waits::Waiting;
use store_proto::{SessionId, Table, parse_counter};

use crate::status::{AwaitedGroup, AwaitedKey, Barrier, Memory, Prefix, Relay, Status};
use summary::{ClientStats, pattern, shape};

/// Of groups of keys, barriers, prefixes and hosts.
const MOST_SHOWN: usize = 50;
const KEYS_SHOWN: usize = 10;
/// Of a long wait, this many keys decide the groups that it counts in. That keeps a status quick when
/// ten thousand clients each await ten thousand keys.
const KEYS_SAMPLED: usize = 128;

/// Those who wait for the same thing.
#[derive(Default)]
struct WaiterStats<'a> {
    stats: ClientStats<'a>,
    /// The waits of a session come together, and it counts once.
    last_counted: Option<SessionId>,
}

/// Awaited keys of one shape.
#[derive(Default)]
struct KeyGroup<'a> {
    /// Each with its number of waiters.
    keys: Vec<(&'a [u8], usize)>,
    waiters: WaiterStats<'a>,
}

/// The service's part of the figures that take little time to find.
pub(super) fn of_figures(service: &Service, figures: Figures, now: Duration) -> Status {
    let in_table = |count: fn(&Table) -> usize| service.table().map_or(0, count) as u64;
    let mut waiting = Vec::from_iter(service.waits().waiting().map(|waiting| waiting.session));
    waiting.dedup();
    Status {
        connections: service.connections() as u64,
        connections_accepted: figures.accepted,
        sessions: figures.sessions as u64,
        requests: figures.requests,
        keys: in_table(Table::key_count),
        queues: in_table(Table::queue_count),
        leases: in_table(Table::lease_count),
        waiting_clients: waiting.len() as u64,
        barrier_count: service.waits().barrier_count() as u64,
        memory: Memory {
            data: figures.data_bytes as u64,
            waits: service.waits().bytes() as u64,
            buffers: figures.buffer_bytes as u64,
            sessions: figures.session_bytes as u64,
            limit: figures.max_memory as u64,
        },
        refused_writes: figures.refused_writes,
        seconds_since_refused_write: (figures.last_refused_write)
            .map(|last| now.saturating_sub(last).as_secs()),
        ..Status::default()
    }
}

/// Adds one tenant's figures to those of `all`.
pub(super) fn add_figures(all: &mut Status, one: Status) {
    for (sum, figure) in [
        (&mut all.connections, one.connections),
        (&mut all.connections_accepted, one.connections_accepted),
        (&mut all.sessions, one.sessions),
        (&mut all.requests, one.requests),
        (&mut all.keys, one.keys),
        (&mut all.queues, one.queues),
        (&mut all.leases, one.leases),
        (&mut all.waiting_clients, one.waiting_clients),
        (&mut all.barrier_count, one.barrier_count),
        (&mut all.refused_writes, one.refused_writes),
        (&mut all.memory.data, one.memory.data),
        (&mut all.memory.waits, one.memory.waits),
        (&mut all.memory.buffers, one.memory.buffers),
        (&mut all.memory.sessions, one.memory.sessions),
        (&mut all.memory.limit, one.memory.limit),
    ] {
        *sum += figure;
    }
    for (reason, count) in one.dropped {
        *all.dropped.entry(reason).or_default() += count;
    }
    let refusals = [
        all.seconds_since_refused_write,
        one.seconds_since_refused_write,
    ];
    all.seconds_since_refused_write = refusals.into_iter().flatten().min();
    all.upstream = (all
        .upstream
        .take()
        .filter(|upstream| upstream.cause.is_some()))
    .or(one.upstream);
    all.tenants.extend(one.tenants);
}

/// Adds who is there, who waits for what, and what holds the memory. The largest come first.
pub(super) fn add_details(status: &mut Status, service: &Service, now: Duration) {
    status.has_names = true;
    let groups = awaited_groups(service, now);
    status.awaited_group_count = groups.len() as u64;
    status.awaited = groups.into_iter().take(MOST_SHOWN).map(describe).collect();
    status.barriers = open_barriers(service, now);
    (status.prefix_count, status.prefixes) = prefixes(service);
    let mut ranks = ClientStats::default();
    for (client, is_connected) in service.sessions().clients() {
        if is_connected && client.label.rank.is_some() {
            ranks.add(client.address, Some(&client.label));
        }
    }
    let clients = service.sessions().clients().map(|(client, _)| client);
    let mut relays = Vec::from_iter(clients.filter(|client| client.joined.is_some()));
    relays.sort_unstable_by_key(|relay| (relay.joined, &relay.label.host));
    status.relay_count = relays.len() as u64;
    let relays = relays.into_iter().take(MOST_SHOWN);
    status.relays = relays
        .map(|relay| Relay {
            host: relay.label.host.clone(),
            address: relay.address.to_canonical().to_string(),
            ranks: relay.joined.unwrap_or(0),
        })
        .collect();
    status.ranks = ranks.clients(MOST_SHOWN);
}

fn count<'a>(
    service: &'a Service,
    waiting: &Waiting<'_>,
    now: Duration,
    waiters: &mut WaiterStats<'a>,
) {
    let stats = &mut waiters.stats;
    stats.longest_wait = stats.longest_wait.max(now.saturating_sub(waiting.since));
    if waiters.last_counted.replace(waiting.session) == Some(waiting.session) {
        return;
    }
    if let Some((address, label)) = service.client(waiting.session) {
        stats.add(address, label);
    }
}

fn awaited_groups(service: &Service, now: Duration) -> Vec<KeyGroup<'_>> {
    let (mut groups, mut by_shape, mut by_name) =
        (Vec::<KeyGroup>::new(), HashMap::new(), HashMap::new());
    let is_missing =
        |(_, name, _): &(_, &[u8], _)| service.table().is_none_or(|table| !table.is_present(name));
    for (name, key, clients) in service.waits().awaited().filter(is_missing) {
        let group = *by_shape.entry(shape(key)).or_insert_with(|| {
            groups.push(KeyGroup::default());
            groups.len() - 1
        });
        groups[group].keys.push((key, clients));
        by_name.insert(name, group);
    }
    for waiting in service.waits().waiting() {
        let names = waiting.lacked.iter().rev().take(KEYS_SAMPLED);
        for &group in names.filter_map(|name| by_name.get(name)) {
            count(service, &waiting, now, &mut groups[group].waiters);
        }
    }
    groups.sort_unstable_by_key(|KeyGroup { waiters, .. }| {
        Reverse((waiters.stats.clients, waiters.stats.longest_wait))
    });
    groups
}

fn open_barriers(service: &Service, now: Duration) -> Vec<Barrier> {
    let mut barriers = Vec::from_iter(service.waits().barriers());
    barriers.sort_unstable_by_key(|barrier| (Reverse(barrier.waiting.len()), barrier.key));
    let described = barriers.into_iter().take(MOST_SHOWN).map(|barrier| {
        let mut waiters = WaiterStats::default();
        (barrier.waiting.iter()).for_each(|waiting| count(service, waiting, now, &mut waiters));
        let arrived = service
            .table()
            .and_then(|table| parse_counter(table.get(barrier.key)?));
        Barrier {
            key: shown(barrier.key),
            arrived: arrived.unwrap_or(0),
            expected: barrier.expected,
            waiters: waiters.stats.waiters(),
        }
    });
    described.collect()
}

fn prefixes(service: &Service) -> (u64, Vec<Prefix>) {
    let mut totals = HashMap::<&[u8], (u64, u64)>::new();
    let callers = (service.table().into_iter().flat_map(Table::sizes))
        .filter(|(name, _)| name.starts_with(KEY_PREFIX.as_bytes()));
    for (name, size) in callers {
        let (bytes, names) = totals.entry(top_level(name).unwrap_or(name)).or_default();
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

fn describe(KeyGroup { mut keys, waiters }: KeyGroup<'_>) -> AwaitedGroup {
    keys.sort_unstable_by_key(|&(key, waiters)| (Reverse(waiters), key.len(), key));
    let most_awaited = keys
        .iter()
        .take(KEYS_SHOWN)
        .map(|(key, waiters)| AwaitedKey {
            key: shown(key),
            clients: *waiters as u64,
        });
    let mut waiters = waiters.stats.waiters();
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
