//! A server's status, as one screen of text.

use std::fmt::Write;
use std::time::Duration;

use store_core::text::{ListStyle, counted, escaped, format_ranks, section};

use super::{AwaitedGroup, Barrier, Clients, Host, Prefix, Status, TenantUsage, Waiters};

const GROUPS_SHOWN: usize = 15;
const KEYS_SHOWN: usize = 3;
const HOSTS_SHOWN: usize = 8;
const PREFIXES_SHOWN: usize = 5;

impl Status {
    /// The whole status.
    pub fn describe(&self) -> String {
        let mut text = self.describe_figures();
        text += &section(
            "Tenants",
            self.tenants.iter().map(tenant),
            self.tenants.len() as u64,
        );
        let ranks = self.ranks.hosts.iter().take(HOSTS_SHOWN).map(ranks_of_host);
        text += &section("Connected ranks", ranks, self.ranks.host_count);
        let relays = self.relays.iter().take(HOSTS_SHOWN);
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
            self.relay_count,
        );
        let prefixes = self.prefixes.iter().take(PREFIXES_SHOWN).map(prefix);
        text += &section("Memory by prefix", prefixes, self.prefix_count);
        text += &self.describe_waits(GROUPS_SHOWN);
        if self.waiting_clients == 0 {
            text += "\n\nNobody is waiting.";
        } else if !self.has_names {
            text += "\n\nTo see who waits for what, ask tcp://HOST:PORT with a token.";
        }
        text
    }

    /// Up to `most` barriers, and as many groups of keys.
    pub fn describe_waits(&self, most: usize) -> String {
        let (barriers, groups) = (
            self.barriers.iter().take(most),
            self.awaited.iter().take(most),
        );
        section("Open barriers", barriers.map(barrier), self.barrier_count)
            + &section(
                "Awaited keys",
                groups.map(awaited),
                self.awaited_group_count,
            )
    }

    /// The counts and sizes.
    pub fn describe_figures(&self) -> String {
        let memory = &self.memory;
        let parts = [memory.data, memory.waits, memory.buffers, memory.sessions];
        let (used, limit) = (size(memory.used()), size(memory.limit));
        let [data, waits, buffers, sessions] = parts.map(size);
        let mut figures = vec![
            (
                "connections",
                format!(
                    "{}, of which {} wait",
                    self.connections, self.waiting_clients
                ),
            ),
            (
                "keys",
                format!("{}, and {}", self.keys, counted(self.queues, "queue")),
            ),
            (
                "memory",
                format!(
                    "{used} of {limit} (data {data}, waits {waits}, buffers {buffers}, sessions {sessions})"
                ),
            ),
        ];
        if let Some(upstream) = &self.upstream {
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
            // The keys are in the upstream, and not in this server.
            figures[1] = (
                "upstream",
                format!("{url} is {state}, with {requests} on the way{cause}"),
            );
        }
        if let Some(ago) = self.seconds_since_refused_write {
            let writes = counted(self.refused_writes, "write");
            figures.push((
                "refused",
                format!(
                    "{writes} for lack of memory, the last {} ago; see --max-memory{}",
                    time(ago),
                    if self.tenants.is_empty() {
                        ""
                    } else {
                        " and the quotas"
                    }
                ),
            ));
        }
        if self.ranks_joined > 0 {
            figures.push(("joined", counted(self.ranks_joined.unsigned_abs(), "rank")));
        }
        let dropped = self.dropped.iter().filter(|(_, count)| **count > 0);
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
            string(&self.version),
            time(self.uptime_seconds),
            String::from_iter(lines)
        )
    }
}

fn tenant(tenant: &TenantUsage) -> String {
    format!(
        "{}: {} of {}, {}, {} refused",
        string(&tenant.name),
        size(tenant.used_bytes),
        size(tenant.limit_bytes),
        counted(tenant.connections, "connection"),
        counted(tenant.refused_writes, "write")
    )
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
        who_waits(waiters)
    )
}

fn awaited(group: &AwaitedGroup) -> String {
    let (pattern, who_waits) = (string(&group.pattern), who_waits(&group.waiters));
    if group.key_count == 1 {
        return format!("{pattern}\n    {who_waits}");
    }
    let keys = group.keys.iter().take(KEYS_SHOWN);
    let keys = Vec::from_iter(keys.map(|key| format!("{} ({})", string(&key.key), key.clients)));
    format!(
        "{pattern}: {} keys\n    {who_waits}\n    most wanted: {}",
        group.key_count,
        keys.join(", ")
    )
}

fn who_waits(waiters: &Waiters) -> String {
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
        let _ = write!(
            text,
            "\n    {}",
            format_ranks(&ranks.runs(), ListStyle::Compact)
        );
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
        format_ranks(&host.ranks.runs(), ListStyle::Compact)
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

fn time(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}

pub(crate) fn size(bytes: u64) -> String {
    match bytes.max(1).ilog2() / 10 {
        0 => format!("{bytes} B"),
        1 => format!("{:.1} KiB", bytes as f64 / f64::from(1 << 10)),
        2 => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}
