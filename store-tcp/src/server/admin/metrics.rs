//! The status in the text format of Prometheus.

use std::fmt::Write;

use crate::status::Status;

pub(super) fn render(status: &Status) -> String {
    let (mut text, memory) = (String::new(), &status.memory);
    let mut family = |name: &str, help: &str, samples: &mut dyn Iterator<Item = (String, u64)>| {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        let _ = writeln!(
            text,
            "# HELP rankstore_{name} {help}\n# TYPE rankstore_{name} {kind}"
        );
        for (labels, value) in samples {
            let _ = writeln!(text, "rankstore_{name}{labels} {value}");
        }
    };
    for (name, help, value) in [
        ("connections", "Open connections", status.connections),
        (
            "accepted_connections_total",
            "Connections accepted",
            status.connections_accepted,
        ),
        (
            "sessions",
            "Sessions of the native protocol",
            status.sessions,
        ),
        ("requests_total", "Requests received", status.requests),
        (
            "refused_writes_total",
            "Writes that found no room",
            status.refused_writes,
        ),
        ("leases", "Leases held", status.leases),
        ("keys", "Keys stored", status.keys),
        ("queues", "Queues that have an item", status.queues),
        (
            "waiting_clients",
            "Clients in a wait or at a barrier",
            status.waiting_clients,
        ),
        (
            "open_barriers",
            "Barriers at which a client waits",
            status.barrier_count,
        ),
        ("memory_limit_bytes", "The limit on memory", memory.limit),
        (
            "uptime_seconds",
            "Time since the start",
            status.uptime_seconds,
        ),
    ] {
        family(name, help, &mut std::iter::once((String::new(), value)));
    }
    let uses = [
        ("buffers", memory.buffers),
        ("data", memory.data),
        ("sessions", memory.sessions),
        ("waits", memory.waits),
    ];
    let mut uses = (uses.into_iter()).map(|(name, bytes)| (format!("{{use=\"{name}\"}}"), bytes));
    family("memory_bytes", "Memory in use", &mut uses);
    let mut reasons =
        (status.dropped.iter()).map(|(name, count)| (format!("{{reason=\"{name}\"}}"), *count));
    family(
        "dropped_connections_total",
        "Connections that did not end in order",
        &mut reasons,
    );
    text
}
