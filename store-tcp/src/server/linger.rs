//! When a host's server may stop.

use std::time::Duration;

use store_core::backend::Deadline;
use store_proto::server::ClientCounts;
use tokio::sync::oneshot;

use super::state::ServerState;

/// How long a client that was cut off is expected back. It is how long ours tries by default.
const RETURN_WITHIN: Duration = Duration::from_secs(5);

/// Ends a server once its job is done with it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Linger {
    pub(crate) world_size: Option<u32>,
    pub(crate) at_most: Duration,
}

/// Ends at once if `ended` is dropped, and else when the clients are done.
pub(super) async fn until_told_to_end(ended: oneshot::Receiver<Linger>, server: &ServerState) {
    let Ok(linger) = ended.await else { return };
    // A host has no tenants, and so has this store.
    let Some(store) = server.directory.lock().default.clone() else {
        return;
    };
    let address = server.address;
    let counts = || {
        let service = store.service.lock();
        (store.ranks_joined(&service), service.client_counts())
    };
    let expected = linger.world_size.map(i64::from);
    let all_done = async {
        let mut has_waited_for_returns = false;
        loop {
            let disconnect = server.on_disconnect.notified();
            let (joined, clients) = counts();
            if clients.connected > 0 || expected.is_some_and(|expected| joined < expected) {
                disconnect.await;
                has_waited_for_returns = false;
            } else if clients.cut_off > 0 && !has_waited_for_returns {
                let disconnected = Deadline::after(RETURN_WITHIN).run(disconnect).await;
                has_waited_for_returns = disconnected.is_none();
            } else {
                return;
            }
        }
    };
    if Deadline::after(linger.at_most)
        .run(all_done)
        .await
        .is_none()
    {
        let (joined, ClientCounts { connected, .. }) = counts();
        let of = expected.map_or(String::new(), |expected| format!(" of {expected}"));
        tracing::warn!(
            "the host of tcp://{address} stops serving after {:?}: {joined}{of} ranks joined, and \
             {connected} connections are still open",
            linger.at_most
        );
    }
}
