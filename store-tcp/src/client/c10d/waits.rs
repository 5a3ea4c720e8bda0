//! Waiting for keys.

use std::sync::Arc;
use std::time::Duration;

use store_core::Result;
use store_core::backend::Backoff;
use store_core::internal::borrowed;

use super::batch::request_sized;
use super::handle::Client;
use super::parking::{Awaited, Parked};
use crate::protocol::Dialect;

pub(super) fn poll_pauses() -> Backoff {
    Backoff::new(Duration::from_millis(5), Duration::from_secs(1))
}

/// For looking beside a request that blocks, because its connection may have gone silent.
pub(super) fn rare_pauses() -> Backoff {
    Backoff::new(Duration::from_secs(4), Duration::from_secs(30))
}

impl Client {
    /// Ends when each of `keys` has been present. It has no deadline.
    pub(crate) async fn until_present(self: &Arc<Self>, keys: &[&str]) -> Result<()> {
        // A round trip is cheaper than a new connection that may not be needed.
        if !self.pool.has_idle() && self.check(keys).await? {
            return Ok(());
        }
        let client = Arc::clone(self);
        let start = |keys: Arc<[Box<str>]>| async move {
            let keys = borrowed(&keys);
            for run in request_sized(client.hello(), &keys, |key| key.len()) {
                client.wait_in_one_request(run).await?;
            }
            Ok(())
        };
        self.waits.join(keys, start).await
    }

    async fn wait_in_one_request(&self, keys: &[&str]) -> Result<()> {
        let mut pauses = poll_pauses();
        loop {
            let mut request = self.batch();
            request.wait(keys);
            let parked = tokio::select! {
                parked = self.pool.park(request, Awaited::Keys) => parked,
                found = self.poll_for(keys) => return found,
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
        let mut pauses = match self.dialect() {
            // This server wakes nobody for a key that COMPARE_SET creates.
            Dialect::Legacy => poll_pauses(),
            Dialect::Libuv | Dialect::Rankstore => rare_pauses(),
        };
        loop {
            pauses.pause().await;
            if self.check(keys).await? {
                return Ok(());
            }
        }
    }
}
