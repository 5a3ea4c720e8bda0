//! A store on etcd 3.4 or later, replicated by consensus: `etcd://`.

mod client;
mod driver;
mod failure;
mod layout;
mod members;
mod messages;
mod receipts;
mod watches;

use store_core::Registry;
use store_core::backend::Driven;

/// A store on etcd. It has every capability.
pub type EtcdStore = Driven<driver::Etcd>;

/// Adds the scheme `etcd`.
pub fn register(registry: &mut Registry) {
    registry.register("etcd", driver::open);
}
