//! The connections on which waits block.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::backend::Deadline;
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::Instant;

use crate::client::dial::Target;
use crate::client::socket::Socket;

/// Leaves most of the usual 1,024 descriptors to the program. Further waits poll.
const MAX_CONNECTIONS: usize = 256;
const KEEP_IDLE: Duration = Duration::from_secs(5);
/// After this, a wait polls once before it tries to connect again.
const CONNECT_WITHIN: Duration = Duration::from_secs(5);

pub(super) struct Pooled {
    pub(super) socket: Socket,
    _permit: Option<OwnedSemaphorePermit>,
}

pub(super) struct Pool {
    pub(super) target: Arc<Target>,
    /// The runtime that opened the handle. Every socket lives there, whoever calls.
    runtime: Handle,
    is_closed: watch::Sender<bool>,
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
            is_closed: watch::Sender::new(false),
            permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            idle: Mutex::default(),
            on_return: Notify::new(),
        })
    }

    /// Runs background work, for no longer than the pool is open.
    pub(super) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let mut is_closed = self.is_closed.subscribe();
        self.runtime.spawn(async move {
            tokio::select! {
                biased;
                _ = is_closed.wait_for(|is_closed| *is_closed) => {}
                () = work => {}
            }
        });
    }

    pub(super) fn has_idle(&self) -> bool {
        !self.idle.lock().connections.is_empty()
    }

    /// Ends when a connection has come free. Each tells one task, the one that has waited longest.
    pub(super) async fn until_returned(&self) {
        self.on_return.notified().await;
    }

    pub(super) fn close(&self) {
        self.is_closed.send_replace(true);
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
    pub(super) async fn take_connection(&self, can_poll: bool) -> Option<Pooled> {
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
    pub(super) fn return_connection(self: &Arc<Self>, pooled: Pooled) {
        let mut idle = self.idle.lock();
        if *self.is_closed.borrow() {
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
