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
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};

use super::takers::{Takers, Turn, runtime_gone};
use super::{QueueSource, Wake};
use crate::call::Deadline;
use crate::{Error, ErrorKind, Result, StoreInfo};

/// How long the item of a dropped pop waits for the handle's next pop, which would keep the queue's order.
const HOLD: Duration = Duration::from_millis(300);

/// What a handle keeps for one queue.
#[derive(Default)]
struct QueueState {
    buffer: Mutex<Buffer>,
    on_change: Notify,
    /// The tasks that pop hold it in turn, so that each answer wakes only the next of them.
    fetching: tokio::sync::Mutex<()>,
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
struct Claim<'a> {
    /// `None` once the pop has been answered.
    token: Option<Arc<()>>,
    pops: &'a Pops,
    used: &'a QueueRef,
}

impl Drop for Claim<'_> {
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
#[derive(Clone)]
pub(crate) struct Pops {
    source: Arc<dyn QueueSource>,
    states: QueueStates,
    takers: Arc<Takers>,
    /// Set before the items are pushed back, since nobody would return one that came later.
    is_closed: Arc<AtomicBool>,
    /// A store in memory has none. It hands an item over in the step that takes it, so nothing is buffered.
    runtime: Option<Handle>,
}

impl Pops {
    pub(crate) fn new(source: Arc<dyn QueueSource>, runtime: Option<Handle>) -> Self {
        Self {
            source,
            states: QueueStates::default(),
            takers: Arc::default(),
            is_closed: Arc::default(),
            runtime,
        }
    }

    pub(crate) fn source(&self) -> &dyn QueueSource {
        &*self.source
    }

    fn state(&self, queue: &str) -> QueueRef {
        let mut states = self.states.lock();
        let (users, state) = states.entry(queue.to_owned()).or_default();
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

    /// For [`Queues::queue_try_pop`](crate::Queues::queue_try_pop). It has no deadline.
    pub(crate) async fn try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        // A store in memory never blocks, so a caller's loop would otherwise starve its runtime.
        tokio::task::coop::consume_budget().await;
        self.pop_once(queue, None).await
    }

    /// A waiting pop's `turn` ends with the store's answer, whether or not its taker is polled.
    async fn pop_once(&self, queue: &str, turn: Option<Turn>) -> Result<Option<Bytes>> {
        let end_turn = |has_item| turn.into_iter().for_each(|turn| turn.end(has_item));
        let Some(runtime) = &self.runtime else {
            let popped = self.source.pop(queue).await?;
            end_turn(popped.is_some());
            return Ok(popped);
        };
        let (used, token) = (self.state(queue), Arc::new(()));
        let claimant = Arc::downgrade(&token);
        let mut claim = Claim {
            token: Some(token),
            pops: self,
            used: &used,
        };
        let (mut caller, fetched) = oneshot::channel();
        let (pops, fetching, fetched_for) = (self.clone(), self.state(queue), claimant.clone());
        runtime.spawn(async move {
            let _fetching = tokio::select! {
                locked = fetching.state.fetching.lock() => locked,
                () = caller.closed() => return,
            };
            let has_item = pops.fetch(&fetching, fetched_for).await;
            if let Ok(has_item) = has_item {
                end_turn(has_item);
            }
            drop(caller.send(has_item));
        });
        let has_item = fetched.await.unwrap_or_else(|_| Err(runtime_gone()));
        let own = (used.state.buffer.lock()).take(|fetched| fetched.caller.ptr_eq(&claimant));
        claim.token = None;
        if !has_item? {
            return Ok(None);
        }
        // If the item is gone, closing has pushed it back.
        own.ok_or_else(closed)?.item.map(Some)
    }

    /// Puts an item for `caller` into the buffer, and says whether there was one.
    async fn fetch(&self, used: &QueueRef, caller: Weak<()>) -> Result<bool> {
        let is_wanted = || caller.strong_count() > 0 && !self.is_closed.load(Ordering::SeqCst);
        let without_a_request = used.state.once_settled(|buffer| {
            if !is_wanted() {
                return Some(Err(closed()));
            }
            if let Some(unclaimed) = buffer.fetched.iter_mut().find(|item| item.is_unclaimed()) {
                unclaimed.caller = caller.clone();
                return Some(Ok(true));
            }
            buffer.in_flight = Some(Request::Pop);
            None
        });
        if let Some(outcome) = without_a_request.await {
            return outcome;
        }
        let gave_up =
            |error: &Error| error.kind() == ErrorKind::Timeout && !error.outcome_unknown();
        let mut popped = self.source.pop(&used.queue).await;
        while popped.as_ref().is_err_and(gave_up) && is_wanted() {
            popped = self.source.pop(&used.queue).await;
        }
        let mut buffer = used.state.buffer.lock();
        buffer.in_flight = None;
        used.state.on_change.notify_waiters();
        match popped.transpose() {
            None => Ok(false),
            Some(Err(error)) if !may_have_lost_an_item(&error) => Err(error),
            Some(item) => {
                if let (Err(error), 0) = (&item, caller.strong_count()) {
                    warn_of_loss(&used.queue, error);
                }
                buffer.fetched.push_back(Fetched { caller, item });
                Ok(true)
            }
        }
    }

    /// For [`Queues::queue_pop_for`](crate::Queues::queue_pop_for).
    pub(crate) async fn pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        let name_queue = |timeout: Error| timeout.with_missing_keys(&[queue]);
        let deadline = Deadline::after(timeout);
        let (waiting, last_try) = (self.pop_when_ready(queue, deadline), self.try_pop(queue));
        deadline.wait(waiting, last_try, name_queue).await
    }

    async fn pop_when_ready(&self, queue: &str, deadline: Deadline) -> Result<Bytes> {
        // A line needs a runtime that runs its task. A store in memory can count on the caller's only if the
        // deadline needs that too. Otherwise each taker waits for itself.
        let has_deadline = deadline.remaining() < Duration::MAX;
        let callers = || Handle::try_current().ok().filter(|_| has_deadline);
        let Some(runtime) = self.runtime.clone().or_else(callers) else {
            loop {
                if let Some(item) = self.source.pop(queue).await? {
                    return Ok(item);
                }
                self.source.until_item(queue).await?.used();
            }
        };
        let place = self.takers.join(&runtime, queue);
        let (source, used) = (Arc::clone(&self.source), Arc::new(self.state(queue)));
        let until_item = move || until_item(Arc::clone(&source), Arc::clone(&used));
        loop {
            let turn = place.turn(&until_item).await?;
            if let Some(item) = self.pop_once(queue, Some(turn)).await? {
                return Ok(item);
            }
        }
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
        let Some(runtime) = &self.runtime else {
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

/// Ends when the store probably has an item, or a dropped pop has left one in the buffer.
async fn until_item(source: Arc<dyn QueueSource>, used: Arc<QueueRef>) -> Result<Wake> {
    let has_unclaimed =
        |buffer: &mut Buffer| (buffer.fetched.iter().any(Fetched::is_unclaimed)).then_some(());
    tokio::select! {
        biased;
        () = used.state.until(has_unclaimed) => Ok(Wake::default()),
        woken = source.until_item(&used.queue) => woken,
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the handle is closed")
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
