//! The connection that all calls share. Requests leave without waiting for earlier replies, which
//! come back in order.
//!
//! A task tends the connection, and gathers the calls of a busy handle into few writes. A call that
//! finds it idle writes and reads for itself, which spares two hops between tasks. The tending task is
//! woken beside that caller, so one that is no longer polled holds up no other.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use store_core::Result;
use store_core::backend::Backoff;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::AbortHandle;

use super::batch::Batch;
use super::line::{Call, Line};
use super::replies::Replies;
use super::socket::Socket;
use super::{Target, runtime_gone};

/// Further callers wait their turn, so a stalled server does not make the handle grow.
const QUEUED_CALLS: usize = 1024;

/// Those who are woken when the socket is ready.
#[derive(Default)]
struct Sleepers {
    lone_caller: AtomicWaker,
    tender: AtomicWaker,
}

impl Wake for Sleepers {
    fn wake(self: Arc<Self>) {
        self.lone_caller.wake();
        self.tender.wake();
    }
}

struct Shared {
    line: Mutex<Line>,
    /// Closed once the pipeline has stopped.
    places: Arc<Semaphore>,
    sleepers: Arc<Sleepers>,
    wakes_sleepers: Waker,
}

impl Shared {
    fn advance(&self, line: &mut Line, is_eager: bool) {
        line.advance(&mut Context::from_waker(&self.wakes_sleepers), is_eager);
    }

    fn stop(&self) {
        self.places.close();
        let abandoned = std::mem::take(&mut *self.line.lock());
        drop(abandoned);
    }
}

pub(super) struct Pipeline {
    shared: Arc<Shared>,
    tender: AbortHandle,
}

impl Pipeline {
    pub(super) fn start(socket: Socket, target: Arc<Target>) -> Self {
        let sleepers = Arc::<Sleepers>::default();
        let shared = Arc::new(Shared {
            line: Mutex::default(),
            places: Arc::new(Semaphore::new(QUEUED_CALLS)),
            wakes_sleepers: Arc::clone(&sleepers).into(),
            sleepers,
        });
        shared.line.lock().connect(socket);
        let tender = tokio::spawn(Tender(Arc::clone(&shared)).run(target)).abort_handle();
        Self { shared, tender }
    }

    pub(super) fn stop(&self) {
        self.tender.abort();
        self.shared.stop();
    }

    /// If this is dropped, the batch is sent whole or not at all, and its replies are discarded.
    pub(super) async fn send(&self, batch: Batch) -> Result<Replies> {
        if batch.shapes.is_empty() {
            return Ok(Replies::default());
        }
        let (shared, writes) = (&*self.shared, batch.writes);
        let place = Arc::clone(&shared.places).acquire_owned().await;
        let place = Some(place.map_err(|_| runtime_gone())?);
        let (reply, mut replied) = oneshot::channel();
        let is_alone = {
            let mut line = shared.line.lock();
            if shared.places.is_closed() {
                return Err(runtime_gone());
            }
            let is_alone = line.is_idle();
            line.queued.push_back(Call {
                batch,
                reply,
                place,
            });
            is_alone
        };
        if !is_alone {
            shared.sleepers.tender.wake();
        }
        let replied = poll_fn(|cx| {
            if is_alone && replied.is_empty() {
                shared.sleepers.lone_caller.register(cx.waker());
                shared.advance(&mut shared.line.lock(), true);
            }
            Pin::new(&mut replied).poll(cx)
        });
        replied.await.unwrap_or_else(|_| match writes {
            true => Err(runtime_gone().with_unknown_outcome()),
            false => Err(runtime_gone()),
        })
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.tender.abort();
    }
}

/// When it goes, as it does with its runtime, all calls fail.
struct Tender(Arc<Shared>);

impl Drop for Tender {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Tender {
    async fn run(self, target: Arc<Target>) {
        let new_pauses = || Backoff::new(Duration::from_millis(1), Duration::from_millis(200));
        let mut pauses = new_pauses();
        loop {
            self.advance_until(|line| !line.is_connected()).await;
            // A server that accepts and then hangs up every time must not make this spin.
            if self.0.line.lock().was_answered {
                pauses = new_pauses();
            } else {
                pauses.pause().await;
            }
            loop {
                match target.reconnect().await {
                    Ok(socket) => break self.0.line.lock().connect(socket),
                    Err(error) => self.0.line.lock().fail_queued(&error),
                }
                self.advance_until(|line| !line.queued.is_empty()).await;
            }
        }
    }

    async fn advance_until(&self, is_reached: impl Fn(&Line) -> bool) {
        poll_fn(|cx| {
            self.0.sleepers.tender.register(cx.waker());
            let mut line = self.0.line.lock();
            self.0.advance(&mut line, false);
            match is_reached(&line) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
    }
}
