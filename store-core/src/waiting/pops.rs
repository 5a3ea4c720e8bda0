//! Taking from queues without losing an item to a dropped future.
//!
//! A task makes each pop and puts the item in the queue's [`QueueState`]. The caller takes it from there;
//! only if the caller is gone does the next pop, since a swap would break the order. An item that no pop
//! comes for is pushed back. If an item may be lost, that error takes its place, so that some caller learns of it.
//! No caller holds a lock or a turn across an await, so one that is no longer polled holds up no other.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared, join_all};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};

use super::{QueueSource, Wake};
use crate::handle::Deadline;
use crate::remote::Backoff;
use crate::{Error, ErrorKind, Result, StoreInfo};

/// How long the item of a dropped pop waits for the handle's next pop, which would keep the queue's order.
const HOLD: Duration = Duration::from_millis(300);

/// A wait at the store, which the tasks of a handle share. The first to see it end takes the wake-up.
type Waiting = BoxFuture<'static, Result<Arc<Mutex<Option<Wake>>>>>;

/// What a handle keeps for one queue.
struct QueueState {
    buffer: Mutex<Buffer>,
    on_change: Notify,
    waiting: Mutex<Option<WeakShared<Waiting>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Request {
    Pop,
    PushBack,
}

#[derive(Default)]
struct Buffer {
    /// One request is in flight at a time, which keeps the items in order.
    in_flight: Option<Request>,
    fetched: VecDeque<Fetched>,
}

struct Fetched {
    /// Whom it was popped for.
    caller: Weak<()>,
    /// An error has an unknown outcome.
    item: Result<Bytes>,
}

impl Fetched {
    fn is_unclaimed(&self) -> bool {
        self.caller.strong_count() == 0
    }
}

impl Buffer {
    fn unclaimed_items(&self) -> usize {
        let is_counted = |fetched: &&Fetched| fetched.is_unclaimed() && fetched.item.is_ok();
        self.fetched.iter().filter(is_counted).count()
    }

    fn take(&mut self, is_taken: impl Fn(&Fetched) -> bool) -> Option<Fetched> {
        let index = self.fetched.iter().position(is_taken)?;
        self.fetched.remove(index)
    }
}

/// A caller's claim on the item that is popped for it. Dropping it early leaves that to the others.
struct Claim<'a, S: QueueSource> {
    /// `None` once the pop has been answered.
    token: Option<Arc<()>>,
    pops: &'a Pops<S>,
    used: &'a QueueRef,
}

impl<S: QueueSource> Drop for Claim<'_, S> {
    fn drop(&mut self) {
        if let Some(claimant) = self.token.take().map(|token| Arc::downgrade(&token)) {
            self.used.state.on_change.notify_waiters();
            self.pops.push_back_soon(&self.used.queue, claimant);
        }
    }
}

impl QueueState {
    /// Waits until `look` finds what it wants in the buffer.
    async fn until<T>(&self, look: impl Fn(&mut Buffer) -> Option<T>) -> T {
        loop {
            let change = self.on_change.notified();
            if let Some(found) = look(&mut self.buffer.lock()) {
                return found;
            }
            change.await;
        }
    }

    /// Waits for any request in flight, and then does `action`.
    async fn once_settled<T>(&self, action: impl Fn(&mut Buffer) -> T) -> T {
        self.until(|buffer| buffer.in_flight.is_none().then(|| action(buffer)))
            .await
    }
}

/// Each state, and the number of its users.
type QueueStates = Arc<Mutex<HashMap<String, (usize, Arc<QueueState>)>>>;

/// Keeps a state listed. The last one to go unlists it, unless an item is buffered.
struct QueueRef {
    states: QueueStates,
    queue: String,
    state: Arc<QueueState>,
}

impl Drop for QueueRef {
    fn drop(&mut self) {
        let mut states = self.states.lock();
        if let Some((users, state)) = states.get_mut(&self.queue) {
            *users -= 1;
            if *users == 0 && state.buffer.lock().fetched.is_empty() {
                states.remove(&self.queue);
            }
        }
    }
}

/// The pops of one handle, made cancel safe for a store where a pop cannot be called back.
pub(crate) struct Pops<S> {
    source: Arc<S>,
    states: QueueStates,
    /// Set before the items are pushed back, since nobody would return one that came later.
    is_closed: Arc<AtomicBool>,
    /// A store in memory may be made without one.
    runtime: Option<Handle>,
}

impl<S> std::fmt::Debug for Pops<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pops").finish_non_exhaustive()
    }
}

impl<S> Clone for Pops<S> {
    fn clone(&self) -> Self {
        Self {
            source: Arc::clone(&self.source),
            states: Arc::clone(&self.states),
            is_closed: Arc::clone(&self.is_closed),
            runtime: self.runtime.clone(),
        }
    }
}

impl<S> Pops<S> {
    /// Pops run on the current runtime.
    pub(crate) fn new(source: Arc<S>) -> Self {
        Self {
            source,
            states: QueueStates::default(),
            is_closed: Arc::default(),
            runtime: Handle::try_current().ok(),
        }
    }

    fn state(&self, queue: &str) -> QueueRef {
        let mut states = self.states.lock();
        let (users, state) = states.entry(queue.to_owned()).or_insert_with(|| {
            let state = QueueState {
                buffer: Mutex::default(),
                on_change: Notify::new(),
                waiting: Mutex::default(),
            };
            (0, Arc::new(state))
        });
        *users += 1;
        QueueRef {
            states: Arc::clone(&self.states),
            queue: queue.to_owned(),
            state: Arc::clone(state),
        }
    }

    /// The items of dropped pops belong to their queues still, and so are deleted with them.
    pub(crate) async fn discard_unclaimed(&self, prefix: &str) {
        let queues = Vec::from_iter(self.states.lock().keys().cloned());
        for queue in queues.iter().filter(|queue| queue.starts_with(prefix)) {
            let keep_claimed = |buffer: &mut Buffer| {
                buffer.fetched.retain(|fetched| !fetched.is_unclaimed());
            };
            self.state(queue).state.once_settled(keep_claimed).await;
        }
    }
}

impl<S: QueueSource> Pops<S> {
    /// For [`Queues::queue_try_pop`](crate::Queues::queue_try_pop). It has no deadline.
    pub(crate) async fn try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let used = self.state(queue);
        let closed = || Error::new(ErrorKind::Closed, "the handle is closed");
        let unclaimed_or_turn = used.state.once_settled(|buffer| {
            if self.is_closed.load(Ordering::SeqCst) {
                return Err(closed());
            }
            let unclaimed = buffer.take(Fetched::is_unclaimed);
            buffer.in_flight = unclaimed.is_none().then_some(Request::Pop);
            Ok(unclaimed)
        });
        if let Some(unclaimed) = unclaimed_or_turn.await? {
            return unclaimed.item.map(Some);
        }
        let token = Arc::new(());
        let claimant = Arc::downgrade(&token);
        let mut claim = Claim {
            token: Some(token),
            pops: self,
            used: &used,
        };
        let has_item = self.fetch(queue, claimant.clone()).await;
        let own = (used.state.buffer.lock()).take(|fetched| fetched.caller.ptr_eq(&claimant));
        claim.token = None;
        if !has_item? {
            return Ok(None);
        }
        // Otherwise closing has pushed it back.
        own.ok_or_else(closed)?.item.map(Some)
    }

    /// Pops into the buffer, and says whether that has left anything there.
    async fn fetch(&self, queue: &str, claimant: Weak<()>) -> Result<bool> {
        let (caller, popped) = oneshot::channel();
        let (source, used) = (Arc::clone(&self.source), self.state(queue));
        let is_closed = Arc::clone(&self.is_closed);
        let runtime = self.runtime.clone().unwrap_or_else(Handle::current);
        runtime.spawn(async move {
            let is_wanted = || !caller.is_closed() && !is_closed.load(Ordering::SeqCst);
            let gave_up =
                |error: &Error| error.kind() == ErrorKind::Timeout && !error.outcome_unknown();
            let mut popped = source.pop(&used.queue).await;
            while popped.as_ref().is_err_and(gave_up) && is_wanted() {
                popped = source.pop(&used.queue).await;
            }
            let mut buffer = used.state.buffer.lock();
            buffer.in_flight = None;
            let outcome = match popped.transpose() {
                None => Ok(false),
                Some(Err(error)) if !may_have_lost_an_item(&error) => Err(error),
                Some(item) => {
                    if let (Err(error), true) = (&item, caller.is_closed()) {
                        warn_of_loss(&used.queue, error);
                    }
                    let caller = claimant;
                    buffer.fetched.push_back(Fetched { caller, item });
                    Ok(true)
                }
            };
            drop(buffer);
            used.state.on_change.notify_waiters();
            drop(caller.send(outcome));
        });
        let gone = "the runtime that opened the handle has shut down";
        (popped.await).map_err(|_| Error::new(ErrorKind::Closed, gone))?
    }

    /// For [`Queues::queue_pop_for`](crate::Queues::queue_pop_for).
    pub(crate) async fn pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        let deadline = Deadline::after(timeout);
        if !timeout.is_zero()
            && let Some(outcome) = deadline.run(self.pop_when_ready(queue)).await
        {
            return outcome;
        }
        let last_try = Deadline::grace().run(self.try_pop(queue)).await;
        let timeout = Error::timeout(deadline.elapsed()).with_missing_keys(&[queue]);
        match last_try {
            Some(item) => item?.ok_or(timeout),
            None => Err(timeout.unanswered()),
        }
    }

    async fn pop_when_ready(&self, queue: &str) -> Result<Bytes> {
        if let Some(item) = self.try_pop(queue).await? {
            return Ok(item);
        }
        let used = self.state(queue);
        let has_unclaimed =
            |buffer: &mut Buffer| (buffer.fetched.iter().any(Fetched::is_unclaimed)).then_some(());
        let mut pauses = Backoff::new(Duration::from_millis(1), Duration::from_millis(100));
        loop {
            let wake = tokio::select! {
                biased;
                () = used.state.until(has_unclaimed) => None,
                woken = self.shared_wait(&used) => match woken?.lock().take() {
                    Some(wake) => Some(wake),
                    None => continue,
                },
            };
            let item = self.try_pop(queue).await?;
            wake.into_iter().for_each(Wake::used);
            match item {
                Some(item) => return Ok(item),
                // Another taker was quicker, or a key has this name and ends every wait at once.
                None => pauses.pause().await,
            }
        }
    }

    fn shared_wait(&self, used: &QueueRef) -> Shared<Waiting> {
        let mut waiting = used.state.waiting.lock();
        let ongoing = waiting.as_ref().and_then(WeakShared::upgrade);
        ongoing
            .filter(|wait| wait.peek().is_none())
            .unwrap_or_else(|| {
                let (source, queue) = (Arc::clone(&self.source), used.queue.clone());
                let wait =
                    async move { Ok(Arc::new(Mutex::new(Some(source.until_item(&queue).await?)))) };
                let wait = wait.boxed().shared();
                *waiting = wait.downgrade();
                wait
            })
    }

    /// For [`Queues::queue_len`](crate::Queues::queue_len). It includes the items of dropped pops,
    /// since this handle's next pops get them.
    pub(crate) async fn len(&self, queue: &str) -> Result<u64> {
        let used = self.state(queue);
        let unclaimed = used
            .state
            .once_settled(|buffer| buffer.unclaimed_items())
            .await;
        let in_store = self.source.len(queue).await?;
        // An item that was pushed back meanwhile must not count twice.
        let unclaimed = unclaimed.min(used.state.buffer.lock().unclaimed_items());
        Ok(in_store + unclaimed as u64)
    }

    /// Pushes back the first item that `is_chosen`, and says whether there was one. If the push is known to
    /// have failed, the item stays in the buffer.
    async fn push_back_one(
        &self,
        used: &QueueRef,
        is_chosen: impl Fn(&Fetched) -> bool,
    ) -> Result<bool> {
        let chosen = used.state.once_settled(|buffer| {
            let Fetched { caller, item } =
                buffer.take(|fetched| fetched.item.is_ok() && is_chosen(fetched))?;
            buffer.in_flight = Some(Request::PushBack);
            Some((caller, item.ok()?))
        });
        let Some((caller, item)) = chosen.await else {
            return Ok(false);
        };
        let pushed = self.source.push(&used.queue, &item).await;
        let mut buffer = used.state.buffer.lock();
        buffer.in_flight = None;
        if let Err(error) = &pushed {
            let item = if error.outcome_unknown() {
                Err(error.clone())
            } else {
                Ok(item)
            };
            buffer.fetched.push_front(Fetched { caller, item });
        }
        used.state.on_change.notify_waiters();
        pushed.map(|()| true)
    }

    /// Returns whatever is popped for a caller that has left, unless another pop takes it within [`HOLD`].
    fn push_back_soon(&self, queue: &str, claimant: Weak<()>) {
        let Some(runtime) = (self.runtime.clone()).or_else(|| Handle::try_current().ok()) else {
            return;
        };
        let (pops, used) = (self.clone(), self.state(queue));
        runtime.spawn(async move {
            let is_its_own =
                |fetched: &Fetched| fetched.item.is_ok() && fetched.caller.ptr_eq(&claimant);
            let has_item = |buffer: &mut Buffer| buffer.fetched.iter().any(is_its_own);
            while used.state.once_settled(has_item).await {
                tokio::time::sleep(HOLD).await;
                // Closing returns the items itself, and reports its failures.
                if pops.is_closed.load(Ordering::SeqCst) {
                    return;
                }
                match pops.push_back_one(&used, is_its_own).await {
                    Err(error) if error.outcome_unknown() => warn_of_loss(&used.queue, &error),
                    Err(error) if error.kind() == ErrorKind::StoreReset => return,
                    _ => {}
                }
            }
        });
    }

    /// Returns the items that no caller took, within the handle's timeout. It is part of closing.
    pub(crate) async fn push_back(&self, info: &StoreInfo) -> Result<()> {
        self.is_closed.store(true, Ordering::SeqCst);
        let queues = Vec::from_iter(self.states.lock().keys().cloned());
        let deadline = Deadline::for_call(info.timeout());
        let returning = queues.iter().map(|queue| async move {
            let used = self.state(queue);
            let pushing = async {
                while self.push_back_one(&used, |_| true).await? {}
                let doubt = used.state.buffer.lock().take(Fetched::is_unclaimed);
                doubt.map_or(Ok(()), |doubt| doubt.item.map(drop))
            };
            let pushed = deadline.run(pushing).await;
            let pushed = pushed.unwrap_or_else(|| Err(timed_out(&deadline)));
            pushed.map_err(|cause| not_returned(&used, cause, info))
        });
        join_all(returning).await.into_iter().collect()
    }

    /// Ends once a closing has waited long enough for the answer to a pop, which most likely finds its queue
    /// empty. While an item is known to be in hand, it does not end.
    pub(crate) async fn until_stuck(&self, info: &StoreInfo) -> Error {
        let deadline = Deadline::for_closing(info.timeout());
        tokio::time::sleep(deadline.remaining()).await;
        loop {
            if let Some(queue) = self.awaited_without_an_item() {
                return not_returned(&self.state(&queue), timed_out(&deadline), info);
            }
            tokio::time::sleep(HOLD).await;
        }
    }

    /// A queue whose pop is unanswered, unless an item of any queue is in hand.
    fn awaited_without_an_item(&self) -> Option<String> {
        let mut awaited = None;
        for (queue, (_, state)) in &*self.states.lock() {
            let buffer = state.buffer.lock();
            match buffer.in_flight {
                _ if buffer.fetched.iter().any(|fetched| fetched.item.is_ok()) => return None,
                Some(Request::PushBack) => return None,
                Some(Request::Pop) => awaited = Some(queue.clone()),
                None => {}
            }
        }
        awaited
    }
}

fn timed_out(deadline: &Deadline) -> Error {
    Error::timeout(deadline.elapsed()).with_unknown_outcome()
}

/// After a reset, every call tells of a greater loss.
fn may_have_lost_an_item(error: &Error) -> bool {
    error.outcome_unknown() && error.kind() != ErrorKind::StoreReset
}

fn warn_of_loss(queue: &str, error: &Error) {
    tracing::warn!("an item of the queue {queue:?} may be lost: {error}");
}

/// The error of a closing, which is logged too, since a handle that was dropped has no caller for it.
fn not_returned(used: &QueueRef, cause: Error, info: &StoreInfo) -> Error {
    let what = match used.state.buffer.lock().in_flight {
        Some(Request::Pop) => "no answer came to a pop from",
        _ if cause.outcome_unknown() => "an item may be lost from",
        _ => "cannot return an item to",
    };
    let message = format!("{what} the queue {:?}", used.queue);
    let is_in_doubt = cause.outcome_unknown();
    let error = Error::new(cause.kind(), message).with_source(cause.with_known_outcome());
    let error = if is_in_doubt {
        error.with_unknown_outcome()
    } else {
        error
    };
    tracing::warn!("{error}");
    error.with_store(info.url())
}
