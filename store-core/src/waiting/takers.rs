//! The waiting pops of one handle, which are served in the order in which they came.
//!
//! The takers of a queue stand in a line, and one of them pops at a time. A task waits at the store for all of
//! them, and wakes the first. A taker that is woken and is then no longer polled must hold up no other, so after
//! [`TIME_TO_POP`] the task wakes some more. If the first was only slow, it still pops first: no taker pops while
//! an earlier one waits, and none passes one that is woken without first yielding to it.

use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use super::Wake;
use crate::call::Backoff;
use crate::{Error, ErrorKind, Result};

const TIME_TO_POP: Duration = Duration::from_millis(100);
/// While no taker answers, so many times more are woken each time. All at once would cost a busy event loop
/// a poll of every taker for each of its stalls.
const WIDENING: usize = 32;

/// A line's task runs on one runtime, so takers on another, which may outlive it, have a line of their own.
type LineKey = (runtime::Id, String);

/// Each line, and the number of its takers.
#[derive(Default)]
pub(super) struct Takers(Mutex<HashMap<LineKey, (usize, Arc<Line>)>>);

#[derive(Default)]
struct Line {
    state: Mutex<LineState>,
    /// Tells the task that the state has changed.
    on_change: Notify,
}

#[derive(Default)]
struct LineState {
    /// What wakes each taker that waits, by its number.
    waiting: BTreeMap<u64, Arc<Notify>>,
    last_number: u64,
    /// The takers that are woken and not yet polled, each with the number of that waking.
    unpolled: BTreeMap<u64, u64>,
    last_waking: u64,
    /// The number of the taker that was woken last, and the store's wake-up, until a pop uses that.
    woken: Option<(u64, Wake)>,
    /// The number of the taker whose pop is unanswered, and what wakes it while it stays in the line.
    popping: Option<(u64, Option<Arc<Notify>>)>,
    /// Whether the latest pop found an item, so that the queue may have more.
    has_found_item: bool,
    task: Option<WakingTask>,
}

impl LineState {
    fn wake(&mut self, number: u64, bell: &Notify) {
        self.last_waking += 1;
        self.unpolled.insert(number, self.last_waking);
        bell.notify_one();
    }

    /// Whether a taker before `number` is about to be polled. Those woken before the waking `yielded_at` are
    /// forgotten: an executor polls in the order of waking, so they have had their chance.
    fn expects_earlier(&mut self, number: u64, yielded_at: u64) -> bool {
        while let Some(first) = (self.unpolled.first_entry()).filter(|first| *first.key() < number)
        {
            if *first.get() > yielded_at {
                return true;
            }
            first.remove();
        }
        false
    }
}

/// A line's task, which ends only with an error for those who wait.
struct WakingTask {
    /// The line owns the work, so that its wait at the store ends with the last taker, though the runtime be idle.
    _work: Arc<Mutex<BoxFuture<'static, Error>>>,
    handle: AbortHandle,
    failure: Shared<BoxFuture<'static, Error>>,
}

impl WakingTask {
    fn spawn(runtime: &Handle, work: BoxFuture<'static, Error>) -> Self {
        let work = Arc::new(Mutex::new(work));
        let borrowed = Arc::downgrade(&work);
        let task = runtime.spawn(poll_fn(move |context| match borrowed.upgrade() {
            Some(work) => work.lock().poll_unpin(context),
            None => Poll::Pending,
        }));
        Self {
            _work: work,
            handle: task.abort_handle(),
            failure: (task
                .map(|ended| ended.unwrap_or_else(|_| runtime_gone()))
                .boxed())
            .shared(),
        }
    }
}

/// A taker's place in its line, which it keeps if another handle gets the item that woke it.
pub(super) struct Place<'a> {
    takers: &'a Takers,
    key: LineKey,
    runtime: &'a Handle,
    line: Arc<Line>,
    number: u64,
    bell: Arc<Notify>,
}

/// A taker's turn to pop. Dropping it lets the next one pop.
pub(super) struct Turn {
    line: Arc<Line>,
    wake: Option<Wake>,
}

/// What a woken taker does.
enum Next {
    Pop(Turn),
    Wait,
    /// It has woken itself, by the waking with this number.
    Yield(u64),
}

impl Takers {
    pub(super) fn join<'a>(&'a self, runtime: &'a Handle, queue: &str) -> Place<'a> {
        let (key, bell) = ((runtime.id(), queue.to_owned()), Arc::new(Notify::new()));
        let mut lines = self.0.lock();
        let (takers, line) = lines.entry(key.clone()).or_default();
        *takers += 1;
        let number = line.change(|state| {
            state.last_number += 1;
            match takers {
                1 => state.wake(state.last_number, &bell),
                _ => drop(state.waiting.insert(state.last_number, Arc::clone(&bell))),
            }
            state.last_number
        });
        Place {
            takers: self,
            key,
            runtime,
            line: Arc::clone(line),
            number,
            bell,
        }
    }
}

impl Place<'_> {
    /// Waits for this taker's turn. `until_item` is how the line's task waits at the store.
    pub(super) async fn turn<Waiting>(
        &self,
        until_item: &(impl Fn() -> Waiting + Clone + Send + 'static),
    ) -> Result<Turn>
    where
        Waiting: Future<Output = Result<Wake>> + Send + 'static,
    {
        let mut yielded_at = 0;
        loop {
            // The task starts only once a taker has to wait.
            let failure = async { self.task(until_item).await };
            tokio::select! {
                biased;
                () = self.bell.notified() => {}
                error = failure => return Err(error),
            }
            match self.line.change(|state| self.take_turn(state, yielded_at)) {
                Next::Pop(turn) => return Ok(turn),
                Next::Wait => {}
                Next::Yield(waking) => {
                    yielded_at = waking;
                    yield_in_order().await;
                }
            }
        }
    }

    fn take_turn(&self, state: &mut LineState, yielded_at: u64) -> Next {
        let bell = Arc::clone(&self.bell);
        state.unpolled.remove(&self.number);
        if state.popping.is_some() || state.waiting.range(..self.number).next().is_some() {
            state.waiting.insert(self.number, bell);
            state.woken.take_if(|(number, _)| *number == self.number);
            return Next::Wait;
        }
        if state.expects_earlier(self.number, yielded_at) {
            state.wake(self.number, &bell);
            return Next::Yield(state.last_waking);
        }
        state.popping = Some((self.number, Some(bell)));
        Next::Pop(Turn {
            line: Arc::clone(&self.line),
            wake: state.woken.take().map(|(_, wake)| wake),
        })
    }

    fn task<Waiting>(
        &self,
        until_item: &(impl Fn() -> Waiting + Clone + Send + 'static),
    ) -> Shared<BoxFuture<'static, Error>>
    where
        Waiting: Future<Output = Result<Wake>> + Send + 'static,
    {
        let mut state = self.line.state.lock();
        let task = state.task.get_or_insert_with(|| {
            let waking = Arc::clone(&self.line).wake_in_turn(until_item.clone());
            WakingTask::spawn(self.runtime, waking.boxed())
        });
        task.failure.clone()
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lines = self.takers.0.lock();
        let is_last = lines.get_mut(&self.key).is_none_or(|(takers, _)| {
            *takers -= 1;
            *takers == 0
        });
        if is_last {
            lines.remove(&self.key);
        }
        drop(lines);
        let task = self.line.change(|state| {
            state.waiting.remove(&self.number);
            state.unpolled.remove(&self.number);
            (state.woken).take_if(|(number, _)| is_last || *number == self.number);
            if let Some((_, bell)) = state.popping.as_mut().filter(|(n, _)| *n == self.number) {
                *bell = None;
            }
            state.task.take_if(|_| is_last)
        });
        task.inspect(|task| task.handle.abort());
    }
}

impl Turn {
    /// The store has answered the pop. A taker that got no item waits again at once, so that it keeps its
    /// place however late it is polled.
    pub(super) fn end(mut self, has_found_item: bool) {
        self.wake.take().into_iter().for_each(Wake::used);
        let mut state = self.line.state.lock();
        state.has_found_item = has_found_item;
        if let (false, Some((number, Some(bell)))) = (has_found_item, state.popping.clone()) {
            state.waiting.insert(number, bell);
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.line.change(|state| state.popping = None);
    }
}

impl Line {
    fn change<T>(&self, change: impl FnOnce(&mut LineState) -> T) -> T {
        let outcome = change(&mut self.state.lock());
        self.on_change.notify_one();
        outcome
    }

    /// Waits until `look` finds what it wants, at a time when no taker pops.
    async fn until<T>(&self, mut look: impl FnMut(&mut LineState) -> Option<T>) -> T {
        loop {
            let found = Some(self.state.lock())
                .filter(|state| state.popping.is_none())
                .and_then(|mut state| look(&mut state));
            match found {
                Some(found) => return found,
                None => self.on_change.notified().await,
            }
        }
    }

    async fn wake_in_turn<Waiting: Future<Output = Result<Wake>>>(
        self: Arc<Self>,
        until_item: impl Fn() -> Waiting,
    ) -> Error {
        let no_pauses = || Backoff::new(Duration::from_millis(1), Duration::from_millis(100));
        let (mut pauses, mut to_wake) = (no_pauses(), 1_usize);
        loop {
            let may_have_more = self.until(|state| {
                (!state.waiting.is_empty()).then(|| std::mem::take(&mut state.has_found_item))
            });
            let may_have_more = may_have_more.await;
            let wake = match may_have_more {
                true => Ok(Wake::default()),
                false => until_item().await,
            };
            let mut wake = match wake {
                Ok(wake) => Some(wake),
                Err(error) => {
                    self.state.lock().task = None;
                    return error;
                }
            };
            let waking = self.until(|state| {
                let first = state.waiting.keys().next().copied();
                state.woken = first.zip(wake.take());
                for _ in 0..to_wake {
                    let Some((number, bell)) = state.waiting.pop_first() else {
                        break;
                    };
                    state.wake(number, &bell);
                }
                Some(())
            });
            waking.await;
            let answered = self.until(|state| state.woken.is_none().then_some(()));
            let _ = tokio::time::timeout(TIME_TO_POP, answered).await;
            let outcome = self.until(|state| Some((state.woken.take(), state.has_found_item)));
            let (unused, has_found_item) = outcome.await;
            if unused.is_some() {
                to_wake = to_wake.saturating_mul(WIDENING);
                continue;
            }
            to_wake = 1;
            if has_found_item {
                pauses = no_pauses();
            } else if !may_have_more {
                // Another handle was quicker, or a key has the queue's name and ends every wait at once.
                pauses.pause().await;
            }
        }
    }
}

/// Unlike tokio's `yield_now`, which resumes the tasks that have yielded in reverse.
async fn yield_in_order() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

pub(super) fn runtime_gone() -> Error {
    let message = "the runtime that opened the handle has shut down";
    Error::new(ErrorKind::Closed, message)
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::StreamExt;
    use futures_util::stream::FuturesUnordered;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_taker_that_is_woken_again_pops_before_later_ones_that_were_woken_with_it() {
        let (takers, runtime) = (Takers::default(), Handle::current());
        let until_item = || async { Ok(Wake::default()) };
        let places = [(); 3].map(|()| takers.join(&runtime, "queue"));
        places[0].turn(&until_item).await.unwrap().end(false);
        let mut second = pin!(places[1].turn(&until_item));
        let mut third = pin!(places[2].turn(&until_item));
        assert!(second.as_mut().now_or_never().is_none());
        // The takers stall until all three have been woken.
        tokio::time::sleep(TIME_TO_POP * 3 / 2).await;

        let turn = places[0].turn(&until_item).await.unwrap();
        assert!(second.as_mut().now_or_never().is_none());
        turn.end(true);
        // The line wakes the second again before the third has answered.
        tokio::time::sleep(TIME_TO_POP / 2).await;

        assert!(third.as_mut().now_or_never().is_none());
        second.await.unwrap().end(true);
        third.await.unwrap().end(true);
    }

    #[tokio::test(start_paused = true)]
    async fn takers_that_were_woken_together_pop_in_order_however_they_are_polled() {
        for seed in 0..50 {
            let (takers, runtime) = (Takers::default(), Handle::current());
            let until_item = || async { Ok(Wake::default()) };
            let mut places = Vec::from_iter((0..5).map(|_| takers.join(&runtime, "queue")));
            places[0].turn(&until_item).await.unwrap().end(false);
            assert!(places[1].turn(&until_item).now_or_never().is_none());
            // The takers stall until all have been woken.
            tokio::time::sleep(TIME_TO_POP * 3 / 2).await;

            fastrand::Rng::with_seed(seed).shuffle(&mut places);
            let pop = async |place: Place| {
                place.turn(&until_item).await.unwrap().end(true);
                place.number
            };
            let pops = FuturesUnordered::from_iter(places.into_iter().map(pop));
            assert_eq!(
                pops.collect::<Vec<_>>().await,
                [1, 2, 3, 4, 5],
                "seed {seed}"
            );
        }
    }
}
