//! The connections of one handle.

use std::sync::Arc;

use store_core::{Error, ErrorKind, Result};
use tokio::sync::Semaphore;

use super::batch::Batch;
use super::calls::{Call, CallQueue};
use super::pool::Pool;
use super::replies::Replies;
use crate::client::dial::Target;
use crate::client::link::Link;
use crate::client::socket::Socket;
use crate::protocol::{Dialect, Hello};
use crate::shared_waits::SharedWaits;

/// Further callers wait their turn, so a stalled server does not make the handle grow.
const QUEUED_CALLS: usize = 1024;

pub(crate) struct Client {
    pub(super) target: Arc<Target>,
    link: Link<CallQueue>,
    permits: Arc<Semaphore>,
    pub(super) pool: Arc<Pool>,
    pub(super) waits: Arc<SharedWaits>,
}

impl Client {
    /// Takes over a connection that has shaken hands.
    pub(crate) fn start(stream: Socket, target: Target) -> Arc<Self> {
        let target = Arc::new(target);
        Arc::new(Self {
            link: Link::start(CallQueue::default(), stream, Arc::clone(&target)),
            permits: Arc::new(Semaphore::new(QUEUED_CALLS)),
            pool: Pool::new(Arc::clone(&target)),
            waits: Arc::default(),
            target,
        })
    }

    /// Closes all connections for good.
    pub(super) fn disconnect(&self) {
        self.pool.close();
        self.link.stop();
    }

    pub(crate) fn hello(&self) -> &Hello {
        &self.target.hello
    }

    pub(super) fn dialect(&self) -> Dialect {
        self.hello().dialect
    }

    pub(super) fn batch(&self) -> Batch {
        Batch::for_server(self.hello())
    }

    /// If this is dropped, the batch is sent whole or not at all, and its replies are discarded.
    pub(super) async fn send(&self, batch: Batch) -> Result<Replies> {
        let (len, limit) = (batch.longest_request(), self.hello().limits.request_len);
        if len > limit {
            let message = format!("a request of {len} bytes is past the limit of {limit} bytes");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        if batch.shapes.is_empty() {
            return Ok(Replies::default());
        }
        let (writes, permit) = (
            batch.writes,
            Arc::clone(&self.permits).acquire_owned().await.ok(),
        );
        let submitted = self.link.submit(|calls, reply| {
            calls.queued.push_back(Call {
                batch,
                reply,
                permit,
                hang_ups: 0,
            });
        })?;
        self.link.outcome(submitted, writes).await
    }
}
