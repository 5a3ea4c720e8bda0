//! The key-value store through which the processes of a distributed job find each other.
//!
//! [`open`] picks a backend by URL and gives a [`Store`], whose methods work on all of them.
//! Anything that only some can do is a [`Capability`], which you ask for first.
//!
//! ```
//! use rankstore::{KeyDeletion, StoreExt};
//!
//! # #[tokio::main] async fn main() -> rankstore::Result<()> {
//! let host = rankstore::open("tcp://127.0.0.1:0?serve=true").await?;
//! host.set("address/0", b"10.0.0.1:5000").await?;
//! assert_eq!(host.get("address/0").await?, "10.0.0.1:5000");
//! assert_eq!(host.add("arrived", 1).await?, 1);
//! host.capability::<dyn KeyDeletion>()?.delete_key("arrived").await?;
//! host.close().await?;
//! # Ok(()) }
//! ```
//!
//! [`Membership`], [`Group`], [`FanIn`] and [`Ledger`] coordinate processes on any store, and [`blocking`] serves
//! programs without a runtime.
//!
//! # Cargo features
//!
//! All are on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `hash` | `hash://` |
//! | `tcp` | `tcp://`, `env://` and the server |
//! | `file` | `file://` |
//! | `sqlite` | `sqlite://`, with SQLite built in |
//! | `redis` | `redis://`, `redis+sentinel://`, `redis+cluster://`, `valkey://`, their TLS forms, and `unix://` |
//! | `etcd` | `etcd://` |
//! | `cli` | The `rankstore` command, and `run_command` for one with your own schemes |

pub mod blocking;
#[cfg(feature = "cli")]
mod cli;

use std::sync::Arc;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::log_to_stderr;
pub use store_coord::{
    Checkpoint, Contributions, Delivery, FanIn, Generation, Group, Ledger, LedgerOptions, Member,
    Membership, RoundResult,
};
pub use store_core::{
    Appending, Bytes, Capability, Endpoint, Error, ErrorKind, KeyCounting, KeyDeletion, KeyListing,
    Lease, Leases, Leasing, Limits, PrefixDeletion, PrefixStore, Queues, Registry, Result, Store,
    StoreExt, StoreInfo, StoreUrl, async_trait, backend, parse_duration,
};
#[cfg(feature = "etcd")]
pub use store_etcd::EtcdStore;
#[cfg(feature = "file")]
pub use store_file::FileStore;
#[cfg(feature = "sqlite")]
pub use store_file::SqliteStore;
#[cfg(feature = "hash")]
pub use store_hash::HashStore;
#[cfg(feature = "redis")]
pub use store_redis::RedisStore;
#[cfg(feature = "tcp")]
pub use store_tcp::{Barrier, Server, ServerBuilder, TcpStore, Tenants};

/// Opens the store at `url`. It must be called within a tokio runtime.
pub async fn open(url: &str) -> Result<Arc<dyn Store>> {
    registry().open(url).await
}

/// A new registry with the built-in schemes, to which you can add your own.
pub fn registry() -> Registry {
    let backends: &[fn(&mut Registry)] = &[
        #[cfg(feature = "hash")]
        store_hash::register,
        #[cfg(feature = "tcp")]
        store_tcp::register,
        #[cfg(feature = "file")]
        store_file::register_file,
        #[cfg(feature = "sqlite")]
        store_file::register_sqlite,
        #[cfg(feature = "redis")]
        store_redis::register,
        #[cfg(feature = "etcd")]
        store_etcd::register,
    ];
    let mut registry = Registry::new();
    backends.iter().for_each(|register| register(&mut registry));
    registry
}

/// Runs the `rankstore` command on this process's arguments, with the schemes of `registry`. Call it from
/// `main`, outside any runtime.
///
/// ```no_run
/// fn main() -> std::process::ExitCode {
///     let mut registry = rankstore::registry();
///     registry.register_alias("lab", |_| "tcp://10.0.0.1:29500".parse());
///     rankstore::run_command(&registry)
/// }
/// ```
#[cfg(feature = "cli")]
pub fn run_command(registry: &Registry) -> std::process::ExitCode {
    run_command_with(registry, std::env::args_os().collect()).into()
}

/// As [`run_command`], on `args`, the first of which is the command's own name. It gives the exit status.
///
/// ```
/// let args = ["rankstore", "check", "hash://", "missing"].map(Into::into);
/// assert_eq!(rankstore::run_command_with(&rankstore::registry(), args.into()), 1);
/// ```
#[doc(hidden)]
#[cfg(feature = "cli")]
pub fn run_command_with(registry: &Registry, args: Vec<std::ffi::OsString>) -> u8 {
    cli::main(registry, args)
}

/// Closes a group whose work is done. Keys that stay are no failure of the job, and a host that does not
/// linger may be gone, so this neither fails nor waits long.
async fn close_briefly(group: &mut Group) {
    let limit = backend::Deadline::after(std::time::Duration::from_secs(2));
    limit.run(group.close()).await;
}

/// Closes a store after a failure. A host serves the ranks that are there, so that they learn the
/// cause too, but waits for no more.
async fn give_up(store: &dyn Store) {
    #[cfg(feature = "tcp")]
    store
        .backend()
        .into_iter()
        .for_each(TcpStore::expect_no_more_ranks);
    let _ = store.close().await;
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/membership.md")]
struct MembershipPage;
