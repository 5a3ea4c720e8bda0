//! Waiting for keys, for items and at barriers. Each wait blocks on a connection from the pool, and also
//! looks over the shared one.

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{Backoff, borrowed};
use store_core::{Error, ErrorKind, Result};
use store_proto::parse_counter;

use super::channel::Channel;
use super::pool::{Pool, WaitEnd, WaitKind};
use crate::client::dial::Target;
use crate::shared_waits::SharedWaits;

fn poll_pauses() -> Backoff {
    Backoff::new(Duration::from_millis(5), Duration::from_secs(1))
}

/// For looking beside a request that blocks, because its connection may have gone silent.
fn rare_pauses() -> Backoff {
    Backoff::new(Duration::from_secs(4), Duration::from_secs(30))
}

pub(super) struct Waits {
    channel: Arc<Channel>,
    pool: Arc<Pool>,
    shared: Arc<SharedWaits>,
}

impl Waits {
    pub(super) fn new(channel: Arc<Channel>, target: Arc<Target>) -> Self {
        Self {
            channel,
            pool: Pool::new(target),
            shared: Arc::default(),
        }
    }

    /// Closes the pool's connections for good.
    pub(super) fn close(&self) {
        self.pool.close();
    }

    /// Ends when each of `keys` has been present. It has no deadline.
    pub(super) async fn until_present(self: &Arc<Self>, keys: &[&str]) -> Result<()> {
        // A round trip is cheaper than a new connection that may not be needed.
        if !self.pool.has_idle() && self.channel.check(keys).await? {
            return Ok(());
        }
        let this = Arc::clone(self);
        let start = |keys: Arc<[Box<str>]>| async move {
            let keys = borrowed(&keys);
            for run in this.channel.request_sized(&keys, |key| key.len()) {
                this.wait_in_one_request(run).await?;
            }
            Ok(())
        };
        self.shared.join(keys, start).await
    }

    async fn wait_in_one_request(&self, keys: &[&str]) -> Result<()> {
        let mut pauses = poll_pauses();
        loop {
            let mut request = self.channel.batch();
            request.wait(keys);
            let parked = tokio::select! {
                parked = self.pool.park(request, WaitKind::Keys) => parked,
                found = self.poll_for(keys) => return found,
            };
            // PyTorch's server also wakes for a failed COMPARE_SET, which creates nothing. And if the
            // store is gone, the check is what says so.
            if self.channel.check(keys).await? {
                return Ok(());
            }
            if parked != WaitEnd::Woken {
                tokio::select! {
                    () = pauses.pause() => {}
                    () = self.pool.until_returned() => {}
                }
            }
        }
    }

    async fn poll_for(&self, keys: &[&str]) -> Result<()> {
        let mut pauses = match self.channel.is_legacy() {
            // This server wakes nobody for a key that COMPARE_SET creates.
            true => poll_pauses(),
            false => rare_pauses(),
        };
        loop {
            pauses.pause().await;
            if self.channel.check(keys).await? {
                return Ok(());
            }
        }
    }

    /// It sends only reads, so it outlasts a lost connection.
    pub(super) async fn until_item(&self, queue: &str) -> Result<()> {
        let notified = async {
            let mut pauses = poll_pauses();
            loop {
                let mut request = self.channel.batch();
                request.wait(&[queue]);
                if self.pool.park(request, WaitKind::Queue).await == WaitEnd::Woken {
                    return Ok(());
                }
                pauses.pause().await;
                if self.channel.queue_len(queue).await? > 0 {
                    return Ok(());
                }
            }
        };
        let polled = async {
            let mut pauses = poll_pauses();
            loop {
                pauses.pause().await;
                if self.channel.queue_len(queue).await? > 0 {
                    return Ok(());
                }
            }
        };
        tokio::select! {
            outcome = notified => outcome,
            // A push wakes one taker, who may be slow to pop or, on PyTorch's server, may have left.
            outcome = polled => outcome,
        }
    }

    pub(super) async fn barrier(&self, key: &str, world_size: u32) -> Result<()> {
        let mut pauses = poll_pauses();
        loop {
            let mut request = self.channel.batch();
            request.barrier(key, world_size.into());
            let parked = tokio::select! {
                parked = self.pool.park(request, WaitKind::Barrier) => parked,
                () = self.poll_barrier(key, world_size) => return Ok(()),
            };
            match parked {
                WaitEnd::Woken => return Ok(()),
                WaitEnd::NotSent => {
                    // Fails if the store is gone.
                    self.channel.check(&[key]).await?;
                    pauses.pause().await;
                }
                WaitEnd::Lost => {
                    let message = "the connection was lost at the barrier";
                    let lost = Error::new(ErrorKind::ConnectionLost, message);
                    return Err(self
                        .channel
                        .explain_hang_up(key, lost.with_unknown_outcome())
                        .await);
                }
            }
        }
    }

    /// A failed look is no news, since the barrier's own connection may be sound.
    async fn poll_barrier(&self, key: &str, world_size: u32) {
        let mut pauses = rare_pauses();
        loop {
            pauses.pause().await;
            let count = self.channel.read_one(key).await.ok().flatten();
            if count.and_then(|count| parse_counter(&count)) >= Some(world_size.into()) {
                return;
            }
        }
    }
}
