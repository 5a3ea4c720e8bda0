//! The connection that all calls share. Requests leave without waiting for earlier replies.
//!
//! A task drives the connection, and gathers the calls of a busy handle into few writes. A call that
//! finds it idle writes and reads for itself, which spares two hops between tasks. That task is
//! woken beside that caller, so one that is no longer polled holds up no other.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use store_core::backend::{Backoff, Silent, watchdog};
use store_core::{Error, ErrorKind, Result};
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use super::calls::Calls;
use super::dial::Target;
use super::socket::{Socket, name_hang_up};
use super::transport::Transport;

/// The time for a second connection to show that the server answers.
const SECOND_CONNECTION: Duration = Duration::from_secs(10);

/// The tasks that are woken when the socket is ready.
#[derive(Default)]
struct Wakers {
    lone_caller: AtomicWaker,
    io_task: AtomicWaker,
}

impl Wake for Wakers {
    fn wake(self: Arc<Self>) {
        self.lone_caller.wake();
        self.io_task.wake();
    }
}

#[derive(Default)]
struct LinkState<C> {
    calls: C,
    connection: Option<Transport>,
    /// Whether the last connection answered any call.
    was_answered: bool,
    is_stopped: bool,
}

impl<C: Calls> LinkState<C> {
    fn connect(&mut self, socket: Socket) {
        self.connection = Some(Transport::new(socket));
        self.calls.connected();
    }

    fn disconnect(&mut self, cause: io::Error) {
        if let Some(connection) = self.connection.take() {
            tracing::debug!("the connection to the store was lost: {cause}");
            self.was_answered = connection.was_answered;
            self.calls.disconnected(cause);
        }
    }
}

struct SharedLink<C> {
    state: Mutex<LinkState<C>>,
    wakers: Arc<Wakers>,
    wakes_both: Waker,
}

impl<C: Calls> SharedLink<C> {
    fn advance(&self, state: &mut LinkState<C>, is_eager: bool) {
        let cx = &mut Context::from_waker(&self.wakes_both);
        if let Some(connection) = &mut state.connection
            && let Err(cause) = connection.advance(&mut state.calls, cx, is_eager)
        {
            state.disconnect(name_hang_up(cause));
            self.wakes_both.wake_by_ref();
        }
    }

    fn stop(&self) {
        let stopped = LinkState {
            is_stopped: true,
            ..LinkState::default()
        };
        let abandoned = std::mem::replace(&mut *self.state.lock(), stopped);
        drop(abandoned);
    }
}

pub(super) struct Link<C> {
    shared: Arc<SharedLink<C>>,
    io_task: AbortHandle,
}

/// A call that is queued on the link.
pub(super) struct Submitted<T> {
    replied: oneshot::Receiver<Result<T>>,
    is_alone: bool,
}

impl<C: Calls> Link<C> {
    pub(super) fn start(calls: C, socket: Socket, target: Arc<Target>) -> Self {
        let mut state = LinkState {
            calls,
            ..LinkState::default()
        };
        state.connect(socket);
        let wakers = Arc::<Wakers>::default();
        let shared = Arc::new(SharedLink {
            state: Mutex::new(state),
            wakes_both: Arc::clone(&wakers).into(),
            wakers,
        });
        let io_task = tokio::spawn(IoTask(Arc::clone(&shared)).run(target)).abort_handle();
        Self { shared, io_task }
    }

    /// Writes what the socket takes at once, and closes it. All calls fail.
    pub(super) fn stop(&self) {
        self.io_task.abort();
        self.shared.advance(&mut self.shared.state.lock(), false);
        self.shared.stop();
    }

    /// `change` says whether there is now something to write.
    pub(super) fn change(&self, change: impl FnOnce(&mut C) -> bool) {
        if change(&mut self.shared.state.lock().calls) {
            self.shared.wakers.io_task.wake();
        }
    }

    /// `queue` is given the place for the call's outcome.
    pub(super) fn submit<T>(
        &self,
        queue: impl FnOnce(&mut C, oneshot::Sender<Result<T>>),
    ) -> Result<Submitted<T>> {
        let (reply, replied) = oneshot::channel();
        let mut state = self.shared.state.lock();
        if state.is_stopped {
            return Err(runtime_gone());
        }
        let is_alone =
            state.connection.is_some() && !state.calls.has_queued() && !state.calls.is_owed_reply();
        queue(&mut state.calls, reply);
        drop(state);
        if !is_alone {
            self.shared.wakers.io_task.wake();
        }
        Ok(Submitted { replied, is_alone })
    }

    pub(super) async fn outcome<T>(
        &self,
        Submitted {
            mut replied,
            is_alone,
        }: Submitted<T>,
        writes: bool,
    ) -> Result<T> {
        let replied = poll_fn(|cx| {
            if is_alone && replied.is_empty() {
                self.shared.wakers.lone_caller.register(cx.waker());
                self.shared.advance(&mut self.shared.state.lock(), true);
            }
            Pin::new(&mut replied).poll(cx)
        });
        replied.await.unwrap_or_else(|_| match writes {
            true => Err(runtime_gone().with_unknown_outcome()),
            false => Err(runtime_gone()),
        })
    }
}

impl<C> Drop for Link<C> {
    fn drop(&mut self) {
        self.io_task.abort();
    }
}

/// When this task is dropped, as it is with its runtime, all calls fail.
struct IoTask<C: Calls>(Arc<SharedLink<C>>);

impl<C: Calls> Drop for IoTask<C> {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl<C: Calls> IoTask<C> {
    async fn run(self, target: Arc<Target>) {
        let new_pauses = || Backoff::new(Duration::from_millis(1), Duration::from_millis(200));
        let mut pauses = new_pauses();
        loop {
            tokio::select! {
                biased;
                () = self.until_silent(&target) => {
                    let cause = "it went silent, while the server answers new ones";
                    self.0.state.lock().disconnect(io::Error::new(io::ErrorKind::TimedOut, cause));
                }
                // This branch comes second, so that it writes what the watchdog's look has queued.
                () = self.advance_until(|state| state.connection.is_none()) => {}
            }
            // A server that accepts and then hangs up every time must not make this spin.
            if self.0.state.lock().was_answered {
                pauses = new_pauses();
            } else {
                pauses.pause().await;
            }
            loop {
                match target.reconnect().await {
                    Ok(socket) => break self.0.state.lock().connect(socket),
                    Err(error) => self.0.state.lock().calls.fail_queued(&error),
                }
                self.advance_until(|state| state.calls.has_queued()).await;
            }
        }
    }

    /// Ends when the connection owes a reply although the server answers a new one. A server that is
    /// only slow or stopped keeps its connection, since replacing that costs it more work, and
    /// over c10d leaves writes in doubt.
    async fn until_silent(&self, target: &Target) {
        let silent_since = || {
            let state = &mut *self.0.state.lock();
            // The watchdog's looks are also the clock by which calls send their own pings.
            state.calls.second_passed();
            state.connection.as_mut()?.silent_since(&state.calls)
        };
        let dial = || async {
            match Box::pin(target.connect()).await {
                Ok(_) => true,
                Err(error) => error.kind() == ErrorKind::StoreReset,
            }
        };
        while watchdog(SECOND_CONNECTION, silent_since, pending, dial).await == Silent::Server {}
    }

    async fn advance_until(&self, is_reached: impl Fn(&LinkState<C>) -> bool) {
        poll_fn(|cx| {
            self.0.wakers.io_task.register(cx.waker());
            let mut state = self.0.state.lock();
            self.0.advance(&mut state, false);
            match is_reached(&state) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
    }
}

/// The error for a call whose background task vanished under it.
fn runtime_gone() -> Error {
    Error::new(
        ErrorKind::Closed,
        "the handle is closed, or the runtime that opened it has shut down",
    )
}
