//! The `hash://` backend: a store in this process's memory.
//!
//! `hash://` opens a private table. `hash://NAME` opens the one that all handles of that name in
//! the process share; it lasts until the last of them is dropped.

mod driver;
mod named;
mod store;
mod table;

pub use store::HashStore;

/// Adds the `hash` scheme.
pub fn register(registry: &mut store_core::Registry) {
    registry.register("hash", |url| async move { HashStore::open(&url) });
}
