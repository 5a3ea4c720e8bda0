//! The thread that does a handle's blocking I/O.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use store_core::backend::{Deadline, Effect, Wakeups};
use store_core::{Error, ErrorKind, Result};
use tokio::sync::oneshot;

use crate::changes::Changes;
use crate::disk::io_error;
use crate::engine::{Attempt, Engine, Setback};

type Job<E> = Box<dyn FnOnce(&mut E, &LockWaits) + Send>;

enum Message<E> {
    Job(Effect, Job<E>),
    /// The file has changed.
    Ring,
    Leave(Option<oneshot::Sender<Result<()>>>),
}

/// Waits for locks by trying again, since a blocking `flock` has no deadline.
#[derive(Clone, Debug, Default)]
struct LockWaits {
    is_locked_out: Arc<AtomicBool>,
}

impl LockWaits {
    /// Gives `None` once the outcome is no longer wanted.
    fn persist<T>(
        &self,
        is_wanted: impl Fn() -> bool,
        mut attempt: impl FnMut() -> Attempt<T>,
    ) -> Option<Result<T>> {
        let started = Instant::now();
        while is_wanted() {
            let outcome = attempt();
            let is_busy = matches!(outcome, Err(Setback::Busy));
            self.is_locked_out.store(is_busy, Ordering::Relaxed);
            match outcome {
                Ok(value) => return Some(Ok(value)),
                Err(Setback::Failed(error)) => return Some(Err(error)),
                Err(Setback::Busy) => std::thread::sleep(pause_after(started.elapsed())),
            }
        }
        None
    }
}

/// It grows slowly. PyTorch's writers queue for the lock in the kernel, so beside them it is free
/// only for moments, and doubling pauses would starve us.
fn pause_after(waited: Duration) -> Duration {
    (waited / 32).clamp(Duration::from_micros(50), Duration::from_millis(10))
}

/// Dropping it makes the engine leave, in the background.
pub(crate) struct Worker<E> {
    messages: Sender<Message<E>>,
    lock_waits: LockWaits,
    path: PathBuf,
}

impl<E: Engine> Worker<E> {
    /// `timeout` bounds opening, and leaving.
    pub(crate) async fn start(
        path: &Path,
        timeout: Duration,
        wakeups: Wakeups,
        open: impl FnMut() -> Attempt<E> + Send + 'static,
    ) -> Result<Self> {
        let (messages, inbox) = channel();
        let worker = Self {
            messages,
            lock_waits: LockWaits::default(),
            path: path.to_owned(),
        };
        let (caller, opened) = oneshot::channel();
        let (ring, lock_waits) = (worker.messages.clone(), worker.lock_waits.clone());
        let work = move || match lock_waits.persist(|| !caller.is_closed(), open) {
            Some(Ok(mut engine)) => {
                let _ = caller.send(Ok(()));
                let caller = serve(&mut engine, &inbox, &ring, &wakeups, &lock_waits);
                let deadline = Deadline::for_call(timeout);
                let left = lock_waits.persist(|| !deadline.has_passed(), || engine.leave());
                // The file is closed before anyone is told so.
                drop(engine);
                if let Some((caller, left)) = caller.zip(left) {
                    let _ = caller.send(left);
                }
            }
            Some(Err(error)) => drop(caller.send(Err(error))),
            None => {}
        };
        let thread = std::thread::Builder::new().name("rankstore-file".into());
        (thread.spawn(work)).map_err(|cause| io_error("start a thread for", path, cause))?;
        worker.within(timeout, opened).await?;
        Ok(worker)
    }

    /// Runs a transaction, as often as it takes to get the lock. If this is dropped first, the
    /// attempts stop.
    pub(crate) async fn transact<T: Send + 'static>(
        &self,
        effect: Effect,
        body: impl Fn(&mut E) -> Attempt<T> + Send + 'static,
    ) -> Result<T> {
        self.transact_for(effect, Duration::MAX, body).await
    }

    /// As [`transact`](Self::transact), but it times out, with nothing changed, once it has been
    /// locked out for `patience`.
    pub(crate) async fn transact_for<T: Send + 'static>(
        &self,
        effect: Effect,
        patience: Duration,
        body: impl Fn(&mut E) -> Attempt<T> + Send + 'static,
    ) -> Result<T> {
        let (caller, outcome) = oneshot::channel();
        let job = move |engine: &mut E, lock_waits: &LockWaits| {
            let deadline = Deadline::after(patience);
            let is_wanted = || !caller.is_closed() && !deadline.has_passed();
            let outcome = lock_waits.persist(is_wanted, || engine.transact(effect, &body));
            let _ = caller.send(outcome.unwrap_or_else(|| Err(Error::timeout(patience))));
        };
        let _ = self.messages.send(Message::Job(effect, Box::new(job)));
        let closed = |_| Error::new(ErrorKind::Closed, "the handle is closed");
        outcome.await.map_err(closed)?
    }

    pub(crate) async fn leave(&self, timeout: Duration) -> Result<()> {
        let (caller, left) = oneshot::channel();
        let _ = self.messages.send(Message::Leave(Some(caller)));
        self.within(timeout, left).await
    }

    async fn within(
        &self,
        timeout: Duration,
        outcome: oneshot::Receiver<Result<()>>,
    ) -> Result<()> {
        let deadline = Deadline::for_call(timeout);
        match deadline.run(outcome).await {
            Some(Ok(outcome)) => outcome,
            _ => Err(self.explain(Error::timeout(deadline.elapsed()))),
        }
    }

    /// Names the lock, if that is what a timeout was about.
    pub(crate) fn explain(&self, error: Error) -> Error {
        // A wait that timed out with no cause did get to look, and found its keys missing.
        let got_to_look =
            !error.missing_keys().is_empty() && std::error::Error::source(&error).is_none();
        let is_locked_out = self.lock_waits.is_locked_out.load(Ordering::Relaxed);
        if error.kind() != ErrorKind::Timeout || got_to_look || !is_locked_out {
            return error;
        }
        let path = self.path.display();
        error.with_source(format!("another process holds the lock on {path}"))
    }
}

impl<E> Drop for Worker<E> {
    fn drop(&mut self) {
        let _ = self.messages.send(Message::Leave(None));
    }
}

/// Runs jobs, and follows the file while anyone waits. Gives the caller who asked it to leave.
fn serve<E: Engine>(
    engine: &mut E,
    inbox: &Receiver<Message<E>>,
    ring: &Sender<Message<E>>,
    wakeups: &Wakeups,
    lock_waits: &LockWaits,
) -> Option<oneshot::Sender<Result<()>>> {
    // Set up by the first wait: a user has few watchers, and most handles need none.
    let mut changes = None::<Changes>;
    loop {
        // Each new listener sends a job next, to look, so none goes unnoticed here.
        let mut idle_for = Duration::MAX;
        if !wakeups.is_empty() {
            let changes = changes.get_or_insert_with(|| {
                let ring = ring.clone();
                Changes::watch(&engine.written_file(), move || {
                    drop(ring.send(Message::Ring))
                })
            });
            if changes.is_due() && matches!(engine.catch_up(), Err(Setback::Failed(_))) {
                // Each waiter looks, and meets the error itself.
                wakeups.wake_all();
            }
            idle_for = changes.until_next_look();
        }
        match inbox.recv_timeout(idle_for) {
            Ok(Message::Job(effect, job)) => {
                job(engine, lock_waits);
                if let (Effect::Write, Some(changes)) = (effect, &changes) {
                    changes.note_change();
                }
            }
            Ok(Message::Ring) | Err(RecvTimeoutError::Timeout) => {}
            Ok(Message::Leave(caller)) => return caller,
            Err(RecvTimeoutError::Disconnected) => return None,
        }
    }
}
