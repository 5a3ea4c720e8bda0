//! What the command, the Python package and the benchmark need of this crate. It is no part of the API, and changes
//! in any release.

use store_core::{Bytes, Error, ErrorKind, Queues, Result, Store};

use crate::TcpStore;
use crate::client::ServerCalls;
pub use crate::env::{label_as_rank, lacks_rank, with_rank};
use crate::host::Host;
pub use crate::socket_hook::watch_sockets;

/// The types of a server's status.
pub mod status {
    pub use crate::status::*;
}

fn host(store: &dyn Store) -> Option<&Host> {
    store.backend::<TcpStore>()?.host.as_ref()
}

/// Stops any server that `store` hosts at once, whoever is connected.
pub fn stop_serving(store: &dyn Store) {
    host(store).into_iter().for_each(Host::halt);
}

/// Makes a host refuse new connections, which are meant for the next server on its port. Its `close`
/// then waits only for the clients that are connected.
pub fn stop_accepting(store: &dyn Store) {
    host(store).into_iter().for_each(Host::stop_accepting);
}

/// Makes a host's `close` wait only for the clients that are connected, and not for the rest of
/// `world_size`. It is for a job that has failed.
pub fn expect_no_more_ranks(store: &dyn Store) {
    host(store).into_iter().for_each(Host::expect_no_more_ranks);
}

/// The store's queues, unless its own `check` and `wait` see them.
pub fn unseen_queues(store: &dyn Store) -> Option<&dyn Queues> {
    (store.as_queues()).filter(|_| store.backend::<TcpStore>().is_none())
}

/// Whether `store` reaches a server over PyTorch's protocol.
pub fn speaks_c10d(store: &dyn Store) -> bool {
    (store.backend::<TcpStore>()).is_some_and(|handle| handle.speaks_c10d)
}

fn server(store: &dyn Store) -> Result<&dyn ServerCalls> {
    let handle = store.backend::<TcpStore>().map(|handle| &*handle.server);
    handle.ok_or_else(|| Error::new(ErrorKind::Unsupported, "only a tcp:// server has a status"))
}

/// Counts so many ranks as joined, as a relay does, and gives the sum. It has no deadline.
pub async fn join_ranks(store: &dyn Store, ranks: i64) -> Result<i64> {
    server(store)?.join(ranks).await
}

/// The status of the server that `store` is a handle on, as JSON. It has no deadline.
pub async fn server_status(store: &dyn Store) -> Result<Bytes> {
    let status = async { server(store)?.status().await }.await;
    status.map_err(|error| error.with_store(store.info().url()))
}
