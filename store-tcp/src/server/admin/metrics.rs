//! The status in the text format of Prometheus.

use crate::http::Metrics;
use crate::status::{Status, TenantUsage};

type Figure = fn(&TenantUsage) -> u64;

pub(super) fn of(status: &Status) -> Metrics {
    let (mut metrics, memory) = (Metrics::default(), &status.memory);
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
        metrics.family(name, help).sample(&[], value);
    }
    metrics.family("memory_bytes", "Memory in use");
    for (name, bytes) in [
        ("buffers", memory.buffers),
        ("data", memory.data),
        ("sessions", memory.sessions),
        ("waits", memory.waits),
    ] {
        metrics.sample(&[("use", name)], bytes);
    }
    metrics.family(
        "dropped_connections_total",
        "Connections that did not end in order",
    );
    for (reason, count) in &status.dropped {
        metrics.sample(&[("reason", reason)], count);
    }
    let of_tenants: [(_, _, Figure); 5] = [
        ("tenant_connections", "A tenant's open connections", |one| {
            one.connections
        }),
        ("tenant_requests_total", "A tenant's requests", |one| {
            one.requests
        }),
        (
            "tenant_refused_writes_total",
            "A tenant's writes that found no room",
            |one| one.refused_writes,
        ),
        (
            "tenant_used_bytes",
            "What counts toward a tenant's limit",
            |one| one.used_bytes,
        ),
        (
            "tenant_limit_bytes",
            "A tenant's quota, or its part of the memory",
            |one| one.limit_bytes,
        ),
    ];
    for (name, help, figure) in of_tenants.iter().filter(|_| !status.tenants.is_empty()) {
        metrics.family(name, help);
        for tenant in &status.tenants {
            metrics.sample(&[("tenant", &tenant.name)], figure(tenant));
        }
    }
    metrics
}
