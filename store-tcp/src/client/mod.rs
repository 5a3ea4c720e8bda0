//! The client. Calls share one connection, the [`pipeline`]. A wait takes a connection from the
//! [`pool`], because a server answers requests behind a WAIT out of turn.

mod batch;
mod dial;
mod handshake;
mod line;
mod operations;
mod parking;
mod pipeline;
mod pool;
mod probe;
mod queues;
mod reads;
mod replies;
mod socket;
mod waits;

use std::sync::Arc;

use store_core::backend::Lifecycle;
use store_core::{Error, ErrorKind, Limits, Result, StoreInfo};
use tokio::runtime::Handle;

use batch::Batch;
pub(crate) use dial::{Target, discover};
use pipeline::Pipeline;
use pool::Pool;
use replies::Replies;
use socket::Socket;
use waits::SharedWaits;

use crate::wire::{Dialect, Hello, KEY_PREFIX};

pub(crate) struct Client {
    pub(crate) life: Lifecycle,
    /// The runtime that opened the handle. Every socket lives there, whoever calls.
    runtime: Handle,
    target: Arc<Target>,
    pipeline: Pipeline,
    pool: Pool,
    waits: SharedWaits,
}

impl Client {
    /// Takes over a connection that has shaken hands.
    pub(crate) fn start(stream: Socket, target: Target, info: StoreInfo) -> Arc<Self> {
        let limit = |limit| (limit != usize::MAX).then_some(limit);
        let mut limits = Limits::default();
        limits.max_key_len =
            limit(target.hello.limits.key_len).map(|len| len.saturating_sub(KEY_PREFIX.len()));
        limits.max_value_len = limit(target.hello.limits.value_len);

        let target = Arc::new(target);
        Arc::new(Self {
            life: Lifecycle::new(info.with_limits(limits)),
            runtime: Handle::current(),
            pipeline: Pipeline::start(stream, Arc::clone(&target)),
            target,
            pool: Pool::default(),
            waits: SharedWaits::default(),
        })
    }

    /// Closes all connections for good.
    pub(crate) fn disconnect(&self) {
        self.pool.close();
        self.pipeline.stop();
    }

    pub(crate) fn hello(&self) -> &Hello {
        &self.target.hello
    }

    fn dialect(&self) -> Dialect {
        self.hello().dialect
    }

    fn batch(&self) -> Batch {
        Batch::for_server(self.hello())
    }

    async fn send(&self, batch: Batch) -> Result<Replies> {
        let (len, limit) = (batch.longest_request(), self.hello().limits.request_len);
        if len > limit {
            let message = format!("a request of {len} bytes is past the limit of {limit} bytes");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        self.pipeline.send(batch).await
    }

    /// Runs background work, for no longer than the handle is open.
    fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        let client = Arc::clone(self);
        self.runtime.spawn(async move {
            tokio::select! {
                biased;
                () = client.life.closed() => {}
                () = work => {}
            }
        });
    }
}

/// For a call whose background task vanished under it.
fn runtime_gone() -> Error {
    Error::new(
        ErrorKind::Closed,
        "the handle is closed, or the runtime that opened it has shut down",
    )
}
