//! The connections on which waits block.
//!
//! A task owns each while it does, so that it is cancelled, drained and reused whenever the caller's future
//! is dropped.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::backend::Deadline;
use store_proto::c10d::{Batch, CANCELLED, Opcode, READY};
use tokio::io::AsyncReadExt;
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::client::dial::Target;
use crate::client::handshake::exchange;
use crate::client::socket::Socket;

/// Leaves most of the usual 1,024 descriptors to the program. Further waits poll.
const MAX_CONNECTIONS: usize = 256;
const KEEP_IDLE: Duration = Duration::from_secs(5);
/// After this, a wait polls once before it tries to connect again.
const CONNECT_WITHIN: Duration = Duration::from_secs(5);

/// A connection that takes longer to become reusable is closed instead.
const SETTLE_WITHIN: Duration = Duration::from_secs(5);

#[derive(PartialEq)]
pub(super) enum WaitEnd {
    Woken,
    /// There was no connection to send the request on.
    NotSent,
    /// The connection broke, perhaps after the server had the request.
    Lost,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WaitKind {
    Keys,
    Barrier,
    Queue,
}

struct Pooled {
    socket: Socket,
    _permit: Option<OwnedSemaphorePermit>,
}

pub(super) struct Pool {
    target: Arc<Target>,
    /// The runtime that opened the handle. Every socket lives there, whoever calls.
    runtime: Handle,
    closing: CancellationToken,
    permits: Arc<Semaphore>,
    idle: Mutex<Idle>,
    on_return: Notify,
}

#[derive(Default)]
struct Idle {
    /// Oldest first. The newest is reused, so that those not needed grow old.
    connections: VecDeque<(Instant, Pooled)>,
    has_reaper: bool,
}

impl Pool {
    pub(super) fn new(target: Arc<Target>) -> Arc<Self> {
        Arc::new(Self {
            target,
            runtime: Handle::current(),
            closing: CancellationToken::new(),
            permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            idle: Mutex::default(),
            on_return: Notify::new(),
        })
    }

    /// Runs background work, for no longer than the pool is open.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        (self.runtime).spawn(self.closing.clone().run_until_cancelled_owned(work));
    }

    /// Sends a request that blocks, and waits for its reply.
    pub(super) async fn park(self: &Arc<Self>, request: Batch, awaited: WaitKind) -> WaitEnd {
        let (caller, outcome) = oneshot::channel();
        self.spawn(Arc::clone(self).block_for(request, awaited, caller));
        outcome.await.unwrap_or(WaitEnd::Lost)
    }

    async fn block_for(
        self: Arc<Self>,
        request: Batch,
        awaited: WaitKind,
        mut caller: oneshot::Sender<WaitEnd>,
    ) {
        let Some(mut pooled) = self.take_connection(awaited != WaitKind::Barrier).await else {
            let _ = caller.send(WaitEnd::NotSent);
            return;
        };
        if caller.is_closed() {
            return self.return_connection(pooled);
        }
        if pooled.socket.send(&request.bytes).await.is_err() {
            return;
        }
        drop(request);
        let reply = tokio::select! {
            reply = pooled.socket.read_u8() => Some(reply),
            () = caller.closed() => None,
        };
        match (reply, awaited) {
            (Some(Ok(READY)), WaitKind::Keys | WaitKind::Barrier) => {
                // The connection is returned first, so that the caller's next wait finds it.
                self.return_connection(pooled);
                let _ = caller.send(WaitEnd::Woken);
            }
            // The connection is closed, since PyTorch's server goes on waking one for every queue that it ever
            // waited on. A last request shows that the wake-up is used, so that no server passes it on.
            (Some(Ok(READY)), WaitKind::Queue) => {
                if caller.send(WaitEnd::Woken).is_ok() {
                    let mut batch = Batch::for_server(&self.target.hello);
                    batch.fence();
                    let fencing = exchange(&mut pooled.socket, &batch);
                    Deadline::after(SETTLE_WITHIN).run(fencing).await;
                }
            }
            (None, WaitKind::Keys | WaitKind::Barrier) => {
                let cancelling = cancel_wait(&mut pooled.socket);
                if let Some(Ok(())) = Deadline::after(SETTLE_WITHIN).run(cancelling).await {
                    self.return_connection(pooled);
                }
            }
            (Some(_), _) | (None, WaitKind::Queue) => {}
        }
    }

    pub(super) fn has_idle(&self) -> bool {
        !self.idle.lock().connections.is_empty()
    }

    /// Ends when a connection has come free. Each tells one task, the one that has waited longest.
    pub(super) async fn until_returned(&self) {
        self.on_return.notified().await;
    }

    pub(super) fn close(&self) {
        self.closing.cancel();
        self.idle.lock().connections.clear();
    }

    fn take_idle(&self) -> Option<Pooled> {
        let mut idle = self.idle.lock();
        std::iter::from_fn(|| Some(idle.connections.pop_back()?.1))
            .find_map(|mut pooled| pooled.socket.is_open_and_silent().then_some(pooled))
    }

    /// Closes what has idled for too long, and gives the time at which to look again.
    fn reap(&self) -> Option<Instant> {
        let mut idle = self.idle.lock();
        (idle.connections).retain(|(since, _)| since.elapsed() < KEEP_IDLE);
        idle.has_reaper = !idle.connections.is_empty();
        Some(idle.connections.front()?.0 + KEEP_IDLE)
    }

    /// `None` if no connection is to be had now. Whether the store is gone is for the shared link to
    /// say: a process that is out of descriptors can still poll.
    async fn take_connection(&self, can_poll: bool) -> Option<Pooled> {
        if let Some(pooled) = self.take_idle() {
            return Some(pooled);
        }
        let _permit = Arc::clone(&self.permits).try_acquire_owned().ok();
        if _permit.is_none() && can_poll {
            return None;
        }
        let connecting = Deadline::after(CONNECT_WITHIN).run(self.target.connect());
        let socket = connecting.await?.ok()?;
        Some(Pooled { socket, _permit })
    }

    /// Takes back a connection on which nothing is pending.
    fn return_connection(self: &Arc<Self>, pooled: Pooled) {
        let mut idle = self.idle.lock();
        if self.closing.is_cancelled() {
            return;
        }
        idle.connections.push_back((Instant::now(), pooled));
        self.on_return.notify_one();
        if !std::mem::replace(&mut idle.has_reaper, true) {
            let pool = Arc::clone(self);
            self.spawn(async move {
                while let Some(next) = pool.reap() {
                    tokio::time::sleep_until(next).await;
                }
            });
        }
    }
}

async fn cancel_wait(stream: &mut Socket) -> io::Result<()> {
    stream.send(&[Opcode::CancelWait as u8]).await?;
    let mut reply = stream.read_u8().await?;
    if reply == READY {
        // The wait ended before the server saw the cancel.
        reply = stream.read_u8().await?;
    }
    match reply {
        CANCELLED => Ok(()),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}
