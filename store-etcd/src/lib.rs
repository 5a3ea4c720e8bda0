//! A store on etcd 3.4 or later, replicated by consensus: `etcd://`.

mod client;
mod driver;
mod failure;
mod history;
mod layout;
mod leases;
mod members;
mod messages;
mod prefixes;
mod queue_heads;
mod race;
mod receipts;
mod takers;
mod url;
mod watches;

use store_core::Registry;

pub use driver::EtcdStore;

/// Adds the scheme `etcd`.
pub fn register(registry: &mut Registry) {
    registry.register("etcd", driver::open);
}
