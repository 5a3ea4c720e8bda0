//! Runs the async calls, and keeps a forked child away from its parent's.
//!
//! A caller drives the runtime itself, which spares each call two hops between threads. When nobody
//! has called for a moment, a background thread takes over, to keep the connections served.
//! Within a burst of calls from one thread, most do without the runtime, and block in a plain read.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use pyo3::prelude::*;
use rankstore::backend::Deadline;
use rankstore::{Error, ErrorKind, Store};
use tokio::runtime::{EnterGuard, Runtime};
use tokio::sync::Notify;

use crate::errors::{OrRaise, raise};
use crate::forks::this_process;

/// How often a call that blocks the main thread looks for Ctrl-C.
const SIGNAL_CHECKS: Duration = Duration::from_millis(100);
const IDLE_AFTER: Duration = Duration::from_millis(10);
const TURN_INTERVAL: Duration = Duration::from_millis(2);

/// Python runs signal handlers in the main thread alone. Asking Python which that is would mislead
/// under gevent, which replaces the ids of threads.
fn may_get_signals() -> bool {
    #[cfg(target_os = "linux")]
    return rustix::thread::gettid() == rustix::process::getpid();
    #[cfg(not(target_os = "linux"))]
    true
}

pub(crate) struct Engine {
    process: u32,
    runtime: Runtime,
    was_called: AtomicBool,
    /// Whether an event loop has begun to wait, which it does without driving the runtime.
    is_awaited: AtomicBool,
    background: OnceLock<Thread>,
    /// How many threads are in a call.
    callers: AtomicUsize,
    /// When a caller last gave the runtime's tasks a turn.
    last_turn: Mutex<Instant>,
    on_call: Notify,
    /// The stores that are not yet closed. In a child they stay listed, and so are never dropped.
    open: Mutex<HashMap<u64, Arc<dyn Store>>>,
    last_id: AtomicU64,
}

/// Never dropped: a child must not take its parent's sockets off the poller that they share.
static CURRENT: Mutex<Option<&Engine>> = Mutex::new(None);

impl Engine {
    /// `on_start` is called if this process had no engine yet.
    pub(crate) fn current(on_start: impl FnOnce() -> PyResult<()>) -> PyResult<&'static Self> {
        let mut current = CURRENT.lock();
        if let Some(engine) = current.filter(|engine| !engine.is_inherited()) {
            return Ok(engine);
        }
        rankstore::log_to_stderr("warn,py_spy=off,remoteprocess=off");
        let engine: &Self = Box::leak(Box::new(Self {
            process: this_process(),
            runtime: tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?,
            was_called: AtomicBool::new(false),
            is_awaited: AtomicBool::new(false),
            background: OnceLock::new(),
            callers: AtomicUsize::new(0),
            last_turn: Mutex::new(Instant::now()),
            on_call: Notify::new(),
            open: Mutex::default(),
            last_id: AtomicU64::new(0),
        }));
        let thread = std::thread::Builder::new().name("rankstore".into());
        let background = thread.spawn(|| engine.drive_when_idle())?;
        engine
            .background
            .get_or_init(|| background.thread().clone());
        *current = Some(engine);
        drop(current);
        on_start()?;
        Ok(engine)
    }

    /// This process's engine, if it has one.
    pub(crate) fn existing() -> Option<&'static Self> {
        CURRENT.lock().filter(|engine| !engine.is_inherited())
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.process != this_process()
    }

    fn drive_when_idle(&self) {
        loop {
            let called = self.on_call.notified();
            let was_called = self.was_called.swap(false, Ordering::SeqCst);
            if self.is_awaited.swap(false, Ordering::SeqCst) || !was_called {
                self.runtime.block_on(called);
            }
            std::thread::park_timeout(IDLE_AFTER);
        }
    }

    /// Has the background thread take over at once.
    pub(crate) fn drive_in_background(&self) {
        if !self.is_awaited.swap(true, Ordering::SeqCst) {
            self.background.get().into_iter().for_each(Thread::unpark);
        }
    }

    /// While the guard lives, this thread may poll and drop calls.
    pub(crate) fn enter(&self, py: Python<'_>) -> PyResult<EnterGuard<'_>> {
        self.refuse_if_inherited(py)?;
        Ok(self.runtime.enter())
    }

    fn refuse_if_inherited(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_inherited() {
            let message = "this object was inherited through fork; make a new one in this process";
            return Err(raise(py, Error::new(ErrorKind::Closed, message)));
        }
        Ok(())
    }

    /// Runs a call without the GIL. On Ctrl-C it is dropped.
    pub(crate) fn run<T: Send>(
        &self,
        py: Python<'_>,
        call: impl Future<Output = rankstore::Result<T>> + Send,
    ) -> PyResult<T> {
        self.refuse_if_inherited(py)?;
        let mut call = pin!(Some(call));
        let mut time_slice = SIGNAL_CHECKS;
        loop {
            let outcome = py.detach(|| self.run_for(call.as_mut().as_pin_mut()?, time_slice));
            if let Some(outcome) = outcome {
                return outcome.or_raise(py);
            }
            if let Err(interruption) = py.check_signals() {
                let _context = self.runtime.enter();
                call.set(None);
                return Err(interruption);
            }
            if !may_get_signals() {
                time_slice = Duration::MAX;
            }
        }
    }

    /// Gives `None` when `time_slice` has run out.
    fn run_for<Call: Future>(
        &self,
        mut call: Pin<&mut Call>,
        time_slice: Duration,
    ) -> Option<Call::Output> {
        if !self.was_called.swap(true, Ordering::SeqCst) {
            self.on_call.notify_waiters();
        }
        let is_alone = self.callers.fetch_add(1, Ordering::Relaxed) == 0;
        let is_turn_due = self.take_due_turn();
        let polled = match is_alone && !is_turn_due {
            true => self.poll_without_the_runtime(call.as_mut()),
            false => Poll::Pending,
        };
        let outcome = match polled {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => self.runtime.block_on(async {
                let mut polls = 0;
                let counted = poll_fn(|cx| {
                    polls += 1;
                    call.as_mut().poll(cx)
                });
                let outcome = Deadline::after(time_slice).run(counted).await;
                if is_turn_due && polls == 1 {
                    tokio::task::yield_now().await;
                }
                outcome
            }),
        };
        self.callers.fetch_sub(1, Ordering::Relaxed);
        outcome
    }

    /// A call that ends in its first poll runs no task. A series of them also keeps the background thread away, and
    /// would stop a member's signs of life.
    fn take_due_turn(&self) -> bool {
        let (mut last_turn, now) = (self.last_turn.lock(), Instant::now());
        let is_due = now - *last_turn >= TURN_INTERVAL;
        if is_due {
            *last_turn = now;
        }
        is_due
    }

    fn poll_without_the_runtime<Call: Future>(&self, call: Pin<&mut Call>) -> Poll<Call::Output> {
        let _context = self.runtime.enter();
        store_tcp::with_one_blocking_read(|| call.poll(&mut Context::from_waker(Waker::noop())))
    }

    /// Registers a store, to be closed at exit.
    pub(crate) fn register(&self, store: &Arc<dyn Store>) -> u64 {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed);
        self.open.lock().insert(id, Arc::clone(store));
        id
    }

    /// A process that `is_dying` serves its peers no longer.
    pub(crate) async fn close_all(&self, is_dying: bool) {
        let stores = Vec::from_iter(self.open.lock().values().cloned());
        let mut deadline = Deadline::after(Duration::MAX);
        if is_dying {
            (stores.iter().filter_map(|store| store.backend()))
                .for_each(rankstore::TcpStore::stop_serving);
            deadline = Deadline::grace();
        }
        deadline
            .run(join_all(stores.iter().map(|store| store.close())))
            .await;
    }

    /// Runs a call when there is no interpreter left.
    pub(crate) fn block_on(&self, call: impl Future<Output = ()>) {
        self.runtime.block_on(call);
    }

    /// In a forked child, `work` is neither run nor dropped.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        match self.is_inherited() {
            true => std::mem::forget(work),
            false => drop(self.runtime.spawn(work)),
        }
    }

    /// Drops a call that has begun. In a forked child, that would disturb the parent.
    pub(crate) fn discard(&self, call: impl Future) {
        if self.is_inherited() {
            return std::mem::forget(call);
        }
        let _context = self.runtime.enter();
        drop(call);
    }

    pub(crate) fn close_in_background(&'static self, id: u64) {
        if !self.is_inherited()
            && let Some(store) = self.open.lock().get(&id).cloned()
        {
            self.runtime.spawn(async move {
                let _ = store.close().await;
                self.open.lock().remove(&id);
            });
        }
    }
}
