//! A store on Redis 6 or later: `redis://`, `rediss://`, `redis+sentinel://` and `redis+cluster://`.
//!
//! Redis replicates asynchronously, so where a master has replicas, each write waits for them. The URL
//! option `replicas=0` turns that off.

mod client;
mod connection;
mod dial;
mod discovery;
mod driver;
mod eviction;
mod failure;
mod history;
mod host_names;
mod layout;
mod leases;
mod quorum;
mod receipts;
mod redis_py;
mod refusals;
mod renewal;
mod replicas;
mod replication;
mod routes;
mod scan;
mod script;
mod server_info;
mod settings;
mod subscriptions;
mod takers;
mod verdict;

use store_core::Registry;

pub use driver::RedisStore;

/// Adds the schemes `redis`, `redis+sentinel`, `redis+cluster` and `valkey`, each also with an added
/// `s` for TLS, as in `rediss+cluster` and `valkeys`, and `unix` for Redis's Unix socket.
pub fn register(registry: &mut Registry) {
    let plain = ["redis", "redis+sentinel", "redis+cluster", "valkey", "unix"];
    let secure = ["rediss", "rediss+sentinel", "rediss+cluster", "valkeys"];
    for scheme in plain.into_iter().chain(secure) {
        registry.register(scheme, driver::open);
    }
}
