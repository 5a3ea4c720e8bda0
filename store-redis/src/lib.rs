//! A store on Redis 6 or later: `redis://`, `rediss://`, `redis+sentinel://` and `redis+cluster://`.
//!
//! Redis replicates asynchronously, so a failover can lose acknowledged writes. The URL option
//! `replicas` makes each write wait for that many copies.

mod client;
mod dial;
mod driver;
mod failure;
mod feed;
mod keeper;
mod layout;
mod link;
mod receipts;
mod routes;
mod scan;
mod script;
mod settings;

use store_core::Registry;
use store_core::backend::Driven;

/// A store on Redis. It has every capability.
pub type RedisStore = Driven<driver::Redis>;

/// Adds the schemes `redis`, `rediss`, `redis+sentinel` and `redis+cluster`.
pub fn register(registry: &mut Registry) {
    for scheme in ["redis", "rediss", "redis+sentinel", "redis+cluster"] {
        registry.register(scheme, driver::open);
    }
}
