//! What the command and the Python package need of a host. It is no part of the API, and changes in
//! any release.

use store_core::Store;

use crate::TcpStore;
use crate::host::Host;

fn host(store: &dyn Store) -> Option<&Host> {
    store.backend::<TcpStore>()?.host.as_ref()
}

/// Stops any server that `store` hosts at once, whoever is connected.
pub fn stop_serving(store: &dyn Store) {
    host(store).into_iter().for_each(Host::halt);
}

/// Makes a host's `close` wait only for the clients that are connected, and not for the rest of
/// `world_size`. It is for a job that has failed.
pub fn expect_no_more_ranks(store: &dyn Store) {
    host(store).into_iter().for_each(Host::expect_no_more_ranks);
}
