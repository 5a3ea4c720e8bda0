//! Stores in one file, which processes share with no server.
//!
//! - `file://` ([`FileStore`]) is PyTorch's FileStore format, and works on network file systems.
//! - `sqlite://` (`SqliteStore`, with the cargo feature `sqlite`) lasts, and has every capability,
//!   but needs a local disk.

mod changes;
mod disk;
mod driver;
mod engine;
mod flock;
mod log;
#[cfg(feature = "sqlite")]
mod sqlite;
mod transactions;
mod worker;

pub use log::FileStore;
#[cfg(fuzzing)]
pub use log::properties;
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteStore;

/// Adds the `file` scheme.
pub fn register_file(registry: &mut store_core::Registry) {
    registry.register("file", log::open);
}

/// Adds the `sqlite` scheme.
#[cfg(feature = "sqlite")]
pub fn register_sqlite(registry: &mut store_core::Registry) {
    registry.register("sqlite", sqlite::open);
}
