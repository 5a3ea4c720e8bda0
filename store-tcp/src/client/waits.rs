//! Waiting for keys, and at the server's own barrier.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared};
use hashbrown::HashMap;
use parking_lot::Mutex;
use store_core::backend::Backoff;
use store_core::{Error, ErrorKind, Result};

use super::Client;
use super::batch::request_sized;
use super::parking::{Awaited, Parked};
use crate::wire::Dialect;

type Waiting = BoxFuture<'static, Result<()>>;
type KeySet = Arc<[Box<str>]>;

/// The waits in progress, by their sorted keys, so that tasks which want the same share one.
#[derive(Default)]
pub(super) struct SharedWaits {
    by_keys: Mutex<HashMap<KeySet, (u64, WeakShared<Waiting>)>>,
    next_id: AtomicU64,
}

/// Unlists a wait when it ends, or when the last task that wanted it leaves.
struct Listed {
    client: Arc<Client>,
    keys: KeySet,
    id: u64,
}

impl Drop for Listed {
    fn drop(&mut self) {
        let mut by_keys = self.client.waits.by_keys.lock();
        if by_keys
            .get(&self.keys)
            .is_some_and(|(id, _)| *id == self.id)
        {
            by_keys.remove(&self.keys);
        }
    }
}

pub(super) fn poll_pauses() -> Backoff {
    Backoff::new(Duration::from_millis(5), Duration::from_secs(1))
}

impl Client {
    /// Ends when each of `keys` has been present. It has no deadline.
    pub(crate) async fn until_present(self: &Arc<Self>, keys: &[&str]) -> Result<()> {
        // A round trip is cheaper than a new connection that may not be needed.
        if !self.pool.has_idle() && self.check(keys).await? {
            return Ok(());
        }
        self.shared_wait(keys).await
    }

    fn shared_wait(self: &Arc<Self>, keys: &[&str]) -> Shared<Waiting> {
        let mut keys = keys.to_vec();
        keys.sort_unstable();
        keys.dedup();
        let keys: KeySet = keys.into_iter().map(Box::from).collect();

        let mut by_keys = self.waits.by_keys.lock();
        if let Some(wait) = by_keys.get(&keys).and_then(|(_, wait)| wait.upgrade()) {
            return wait;
        }
        let id = self.waits.next_id.fetch_add(1, Ordering::Relaxed);
        let listed = Listed {
            client: Arc::clone(self),
            keys: Arc::clone(&keys),
            id,
        };
        let wait = async move {
            let listed = listed;
            let keys: Vec<&str> = listed.keys.iter().map(|key| &**key).collect();
            for run in request_sized(listed.client.hello(), &keys, |key| key.len()) {
                listed.client.wait_in_one_request(run).await?;
            }
            Ok(())
        };
        let wait = wait.boxed().shared();
        if let Some(weak) = wait.downgrade() {
            by_keys.insert(keys, (id, weak));
        }
        wait
    }

    async fn wait_in_one_request(self: &Arc<Self>, keys: &[&str]) -> Result<()> {
        let mut pauses = poll_pauses();
        loop {
            let mut request = self.batch();
            request.wait(keys);
            let parked = tokio::select! {
                parked = self.park(request, Awaited::Keys) => parked,
                // This server wakes nobody for a key that COMPARE_SET creates.
                found = self.poll_for(keys), if self.dialect() == Dialect::Legacy => return found,
            };
            // PyTorch's server also wakes for a failed COMPARE_SET, which creates nothing. And if the
            // store is gone, the check is what says so.
            let was_woken = matches!(parked, Parked::Woken(_));
            if (was_woken && self.dialect() == Dialect::Rankstore) || self.check(keys).await? {
                return Ok(());
            }
            if !was_woken {
                tokio::select! {
                    () = pauses.pause() => {}
                    () = self.pool.until_returned() => {}
                }
            }
        }
    }

    async fn poll_for(&self, keys: &[&str]) -> Result<()> {
        let mut pauses = poll_pauses();
        loop {
            pauses.pause().await;
            if self.check(keys).await? {
                return Ok(());
            }
        }
    }

    /// Arrives at the server's barrier, once, and ends when released. It has no deadline.
    pub(crate) async fn barrier(self: &Arc<Self>, key: &str, world_size: u32) -> Result<()> {
        let mut pauses = poll_pauses();
        loop {
            let mut request = self.batch();
            request.barrier(key, world_size.into());
            match self.park(request, Awaited::Barrier).await {
                Parked::Woken(_) => return Ok(()),
                Parked::NotSent => {
                    // Fails if the store is gone.
                    self.check(&[key]).await?;
                    pauses.pause().await;
                }
                Parked::Lost => {
                    let message = "the connection was lost at the barrier";
                    let lost = Error::new(ErrorKind::ConnectionLost, message);
                    return Err(self.explain_hang_up(key, lost.with_unknown_outcome()).await);
                }
            }
        }
    }
}
