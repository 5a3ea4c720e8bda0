//! A server's status, as one screen of text.

use std::fmt::Write;
use std::time::Duration;

use store_core::text::{escaped, format_ranks};
use store_tcp::status::{AwaitedGroup, Barrier, Clients, Host, Prefix, Status, Waiters};

const GROUPS_SHOWN: usize = 15;
const KEYS_SHOWN: usize = 3;
const HOSTS_SHOWN: usize = 8;
const PREFIXES_SHOWN: usize = 5;

pub fn server(status: &Status) -> String {
    let mut text = figures(status);
    let ranks = status
        .ranks
        .hosts
        .iter()
        .take(HOSTS_SHOWN)
        .map(ranks_of_host);
    text += &section("Connected ranks", ranks, status.ranks.host_count);
    let relays = status.relays.iter().take(HOSTS_SHOWN);
    let relays = relays.map(|relay| {
        format!(
            "{} at {}: {} ranks have joined",
            string(&relay.host),
            string(&relay.address),
            relay.ranks
        )
    });
    text += &section(
        "Relays, those with the fewest ranks first",
        relays,
        status.relay_count,
    );
    let prefixes = status.prefixes.iter().take(PREFIXES_SHOWN).map(prefix);
    text += &section("Memory by prefix", prefixes, status.prefix_count);
    text += &waits(status, GROUPS_SHOWN);
    if status.waiting_clients == 0 {
        text += "\n\nNobody is waiting.";
    }
    text
}

/// Up to `most` barriers, and as many groups of keys.
pub fn waits(status: &Status, most: usize) -> String {
    let (barriers, groups) = (
        status.barriers.iter().take(most),
        status.awaited.iter().take(most),
    );
    section("Open barriers", barriers.map(barrier), status.barrier_count)
        + &section(
            "Awaited keys",
            groups.map(awaited),
            status.awaited_group_count,
        )
}

pub fn figures(status: &Status) -> String {
    let memory = &status.memory;
    let parts = [memory.data, memory.waits, memory.buffers, memory.sessions];
    let (used, limit) = (
        size(parts.into_iter().fold(0, u64::saturating_add)),
        size(memory.limit),
    );
    let [data, waits, buffers, sessions] = parts.map(size);
    let mut figures = vec![
        (
            "connections",
            format!(
                "{}, of which {} wait",
                status.connections, status.waiting_clients
            ),
        ),
        (
            "keys",
            format!("{}, and {}", status.keys, counted(status.queues, "queue")),
        ),
        (
            "memory",
            format!(
                "{used} of {limit} (data {data}, waits {waits}, buffers {buffers}, sessions {sessions})"
            ),
        ),
    ];
    if let Some(upstream) = &status.upstream {
        let cause = upstream
            .cause
            .as_deref()
            .map(|cause| format!(": {}", escaped(cause)))
            .unwrap_or_default();
        let (url, state, requests) = (
            escaped(&upstream.url),
            escaped(&upstream.state),
            counted(upstream.requests, "request"),
        );
        // The keys are there, and not here.
        figures[1] = (
            "upstream",
            format!("{url} is {state}, with {requests} on the way{cause}"),
        );
    }
    if let Some(ago) = status.seconds_since_refused_write {
        let writes = counted(status.refused_writes, "write");
        figures.push((
            "refused",
            format!(
                "{writes} for lack of memory, the last {} ago; see --max-memory",
                time(ago)
            ),
        ));
    }
    if status.ranks_joined > 0 {
        figures.push((
            "joined",
            counted(status.ranks_joined.unsigned_abs(), "rank"),
        ));
    }
    let dropped = status.dropped.iter().filter(|(_, count)| **count > 0);
    let dropped =
        Vec::from_iter(dropped.map(|(reason, count)| format!("{count} {}", escaped(reason))));
    if !dropped.is_empty() {
        figures.push(("dropped", dropped.join(", ")));
    }
    let lines = figures
        .into_iter()
        .map(|(name, figure)| format!("\n{name:13}{figure}"));
    format!(
        "rankstore {}, up {}{}",
        string(&status.version),
        time(status.uptime_seconds),
        String::from_iter(lines)
    )
}

pub fn section(title: &str, entries: impl Iterator<Item = String>, total: u64) -> String {
    let mut entries = Vec::from_iter(entries);
    if entries.is_empty() {
        return String::new();
    }
    if let more @ 1.. = total.saturating_sub(entries.len() as u64) {
        entries.push(format!("and {more} more"));
    }
    format!("\n\n{title}\n  {}", entries.join("\n  "))
}

fn prefix(prefix: &Prefix) -> String {
    format!(
        "{}: {} in {}",
        string(&prefix.prefix),
        size(prefix.bytes),
        counted(prefix.names, "name")
    )
}

fn barrier(barrier: &Barrier) -> String {
    let Barrier {
        key,
        arrived,
        expected,
        waiters,
    } = barrier;
    format!(
        "{}: {arrived} of {expected} arrived\n    {}",
        string(key),
        crowd(waiters)
    )
}

fn awaited(group: &AwaitedGroup) -> String {
    let (pattern, crowd) = (string(&group.pattern), crowd(&group.waiters));
    if group.key_count == 1 {
        return format!("{pattern}\n    {crowd}");
    }
    let keys = group.keys.iter().take(KEYS_SHOWN);
    let keys = Vec::from_iter(keys.map(|key| format!("{} ({})", string(&key.key), key.clients)));
    format!(
        "{pattern}: {} keys\n    {crowd}\n    most wanted: {}",
        group.key_count,
        keys.join(", ")
    )
}

fn crowd(waiters: &Waiters) -> String {
    let Clients {
        clients,
        ranks,
        host_count,
        hosts,
    } = &waiters.who;
    let mut text = format!("{} waiting", counted(*clients, "client"));
    let hosts = Vec::from_iter(
        hosts
            .iter()
            .map(|host| format!("{} ({})", host_name(host), host.clients)),
    );
    if !hosts.is_empty() {
        let longest = time(waiters.longest_wait_seconds as u64);
        let _ = write!(text, " for up to {longest}, from {}", hosts.join(", "));
    }
    if let more @ 1.. = host_count.saturating_sub(hosts.len() as u64) {
        let _ = write!(text, " and {more} more");
    }
    if !ranks.rank_ranges.is_empty() {
        let _ = write!(text, "\n    {}", format_ranks(&ranks.runs()));
    }
    text
}

fn ranks_of_host(host: &Host) -> String {
    let pid = host
        .pid
        .map(|pid| format!(", process {pid}"))
        .unwrap_or_default();
    format!(
        "{}: {}{pid}",
        host_name(host),
        format_ranks(&host.ranks.runs())
    )
}

fn host_name(host: &Host) -> String {
    match &host.name {
        Some(name) => format!("{} at {}", string(name), string(&host.address)),
        None => string(&host.address),
    }
}

fn string(text: &str) -> String {
    match text {
        "" => "\"\"".into(),
        text => escaped(text),
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn time(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}

fn size(bytes: u64) -> String {
    match bytes.max(1).ilog2() / 10 {
        0 => format!("{bytes} B"),
        1 => format!("{:.1} KiB", bytes as f64 / f64::from(1 << 10)),
        2 => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}
