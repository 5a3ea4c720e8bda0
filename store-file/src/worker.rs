//! The thread that does a handle's blocking I/O.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use store_core::backend::{Deadline, Effect, Wakeups};
use store_core::{Error, ErrorKind, Result};
use tokio::sync::oneshot;

use crate::changes::Changes;
use crate::disk::io_error;
use crate::engine::{Attempt, AttemptError, Engine};
use crate::flock::{Grant, Locker};
use crate::transactions::{PendingTransaction, Transaction, TransactionQueue, pause_after};

enum Message<E> {
    Transact(Effect, Box<dyn PendingTransaction<E>>),
    /// The file has changed.
    FileChanged,
    /// The lock is ours until the message is dropped.
    Granted(Grant),
    Leave(Option<oneshot::Sender<Result<()>>>),
}

/// Dropping the worker makes the engine leave, in the background.
pub(crate) struct Worker<E> {
    messages: Sender<Message<E>>,
    is_locked_out: Arc<AtomicBool>,
    path: PathBuf,
}

impl<E: Engine> Worker<E> {
    /// `timeout` bounds opening, and leaving.
    pub(crate) async fn start(
        path: &Path,
        timeout: Duration,
        wakeups: Wakeups,
        open: impl Fn(Rc<Locker>) -> Attempt<E> + Send + 'static,
    ) -> Result<Self> {
        let (messages, inbox) = channel();
        let worker = Self {
            messages,
            is_locked_out: Arc::default(),
            path: path.to_owned(),
        };
        let (caller, opened) = oneshot::channel();
        let inbox = Inbox {
            messages: inbox,
            sender: worker.messages.clone(),
            is_locked_out: Arc::clone(&worker.is_locked_out),
        };
        let work = move || {
            let sender = inbox.sender.clone();
            let locker = Rc::new(Locker::new(move |grant| {
                drop(sender.send(Message::Granted(grant)))
            }));
            let mut engine =
                match inbox.retry_while_busy(|| !caller.is_closed(), || open(Rc::clone(&locker))) {
                    Some(Ok(engine)) => engine,
                    Some(Err(error)) => return drop(caller.send(Err(error))),
                    None => return,
                };
            // If the opener is gone, `retry_while_busy` may have had its message to leave.
            let is_awaited = caller.send(Ok(())).is_ok();
            let caller = is_awaited
                .then(|| inbox.serve(&mut engine, &wakeups))
                .flatten();
            let is_worth_trying = while_the_file_changes(engine.written_file(), timeout);
            let left = inbox.retry_while_busy(is_worth_trying, || engine.leave());
            // The file is closed before anyone is told so.
            drop(engine);
            if let Some((caller, left)) = caller.zip(left) {
                let _ = caller.send(left);
            }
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

    /// As [`transact`](Self::transact), but it times out, with nothing changed, if it is
    /// locked out after `lock_timeout`.
    pub(crate) async fn transact_for<T: Send + 'static>(
        &self,
        effect: Effect,
        lock_timeout: Duration,
        body: impl Fn(&mut E) -> Attempt<T> + Send + 'static,
    ) -> Result<T> {
        let (transaction, outcome) = Transaction::new(body, lock_timeout);
        let _ = self
            .messages
            .send(Message::Transact(effect, Box::new(transaction)));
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
        let has_checked_keys = !error.missing_keys().is_empty() && !error.is_unanswered();
        let is_locked_out = self.is_locked_out.load(Ordering::Relaxed);
        if error.kind() != ErrorKind::Timeout || has_checked_keys || !is_locked_out {
            return error;
        }
        error.with_source(format!("another process holds the lock on {:?}", self.path))
    }
}

/// How long to wait for the lock in order to leave. Many handles that close together keep the file growing, and a
/// holder that is frozen does not.
fn while_the_file_changes(file: PathBuf, timeout: Duration) -> impl FnMut() -> bool {
    let whole = Deadline::for_call(timeout);
    let (mut quiet, mut last_len) = (Deadline::for_closing(timeout), None);
    move || {
        let len = file.metadata().ok().map(|metadata| metadata.len());
        if std::mem::replace(&mut last_len, len) != len {
            quiet = Deadline::for_closing(timeout);
        }
        !whole.has_passed() && !quiet.has_passed()
    }
}

impl<E> Drop for Worker<E> {
    fn drop(&mut self) {
        let _ = self.messages.send(Message::Leave(None));
    }
}

/// The thread's side of a [`Worker`].
struct Inbox<E> {
    messages: Receiver<Message<E>>,
    sender: Sender<Message<E>>,
    /// Whether the last attempt found the lock busy, or a transaction still waits for it.
    is_locked_out: Arc<AtomicBool>,
}

impl<E: Engine> Inbox<E> {
    /// Opens or leaves, when there are no transactions to run. Gives `None` once that is no longer wanted.
    fn retry_while_busy<T>(
        &self,
        mut is_wanted: impl FnMut() -> bool,
        mut attempt: impl FnMut() -> Attempt<T>,
    ) -> Option<Result<T>> {
        let (started, mut message) = (Instant::now(), None);
        while is_wanted() {
            let outcome = attempt();
            drop(message);
            let is_busy = matches!(outcome, Err(AttemptError::Busy));
            self.is_locked_out.store(is_busy, Ordering::Relaxed);
            match outcome {
                Ok(value) => return Some(Ok(value)),
                Err(AttemptError::Failed(error)) => return Some(Err(error)),
                Err(AttemptError::Busy) => {}
            }
            message = self
                .messages
                .recv_timeout(pause_after(started.elapsed()))
                .ok();
        }
        None
    }

    /// Runs transactions, and follows the file while anyone waits. Gives the caller who asked it to leave.
    fn serve(&self, engine: &mut E, wakeups: &Wakeups) -> Option<oneshot::Sender<Result<()>>> {
        let (mut reads, mut writes) = (
            TransactionQueue::new(Effect::Read),
            TransactionQueue::new(Effect::Write),
        );
        // The first wait sets up the watcher: a user has few watchers, and most handles need none.
        let mut changes = None::<Changes>;
        let mut grant = None;
        loop {
            let [wrote, read] = [&mut writes, &mut reads].map(|queue| {
                let is_due = grant.is_some() || queue.until_due().is_zero();
                is_due.then(|| queue.attempt(engine)).flatten()
            });
            if wrote.or(read).is_some() {
                let is_locked_out = writes.is_locked_out() || reads.is_locked_out();
                self.is_locked_out.store(is_locked_out, Ordering::Relaxed);
            }
            if let (Some(true), Some(changes)) = (wrote, &changes) {
                changes.note_change();
            }
            let mut idle_for = writes.until_due().min(reads.until_due());
            // Each new listener sends a transaction next, to look, so none goes unnoticed here.
            if !wakeups.is_empty() {
                let changes = changes.get_or_insert_with(|| {
                    let sender = self.sender.clone();
                    Changes::watch(&engine.written_file(), move || {
                        drop(sender.send(Message::FileChanged))
                    })
                });
                let is_due = changes.is_due() || grant.is_some();
                if is_due && matches!(engine.catch_up(), Err(AttemptError::Failed(_))) {
                    // Each waiter looks, and meets the error itself.
                    wakeups.wake_all();
                }
                idle_for = idle_for.min(changes.until_next_check());
            }
            drop(grant.take());
            match self.messages.recv_timeout(idle_for) {
                Ok(Message::Transact(Effect::Read, transaction)) => reads.push(transaction),
                Ok(Message::Transact(Effect::Write, transaction)) => writes.push(transaction),
                Ok(Message::Granted(granted)) => grant = Some(granted),
                Ok(Message::FileChanged) | Err(RecvTimeoutError::Timeout) => {}
                Ok(Message::Leave(caller)) => return caller,
                Err(RecvTimeoutError::Disconnected) => return None,
            }
        }
    }
}
