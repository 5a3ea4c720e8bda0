//! The pops of one handle that wait for an item of one queue. An item wakes only the one that came first.
//!
//! A task waits at the store for all of them, since a pop that is no longer polled must hold up no other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use super::Wake;
use crate::{Error, ErrorKind, Result};

/// A taker that was woken, and has not popped by then, may never be polled again. The next is woken too.
const TIME_TO_POP: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Takers(Arc<Mutex<Line>>);

#[derive(Default)]
struct Line {
    /// By the order in which they came.
    waiting: BTreeMap<u64, oneshot::Sender<Result<Turn>>>,
    last_place: u64,
    /// All that have a [`Place`], also while they pop.
    takers: usize,
    task: Option<AbortHandle>,
}

/// A taker's turn to pop. Dropping it passes the turn on.
pub(super) struct Turn {
    wake: Wake,
    _over: oneshot::Sender<()>,
}

impl Turn {
    pub(super) fn used(self) {
        self.wake.used();
    }
}

/// A taker's place in the line, which it keeps if another handle gets the item that woke it.
pub(super) struct Place<'a> {
    line: &'a Arc<Mutex<Line>>,
    number: u64,
}

impl Takers {
    pub(super) fn join(&self) -> Place<'_> {
        let mut line = self.0.lock();
        (line.last_place, line.takers) = (line.last_place + 1, line.takers + 1);
        Place {
            line: &self.0,
            number: line.last_place,
        }
    }
}

impl Place<'_> {
    /// Waits until this taker is the first, and `until_item` has ended.
    pub(super) async fn turn<Waiting>(
        &self,
        runtime: &Handle,
        until_item: impl Fn() -> Waiting + Send + 'static,
    ) -> Result<Turn>
    where
        Waiting: Future<Output = Result<Wake>> + Send + 'static,
    {
        let (waker, woken) = oneshot::channel();
        {
            let mut line = self.line.lock();
            line.waiting.insert(self.number, waker);
            line.task.get_or_insert_with(|| {
                let waking = wake_in_turn(Arc::clone(self.line), until_item);
                runtime.spawn(waking).abort_handle()
            });
        }
        woken.await.unwrap_or_else(|_| Err(runtime_gone()))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut line = self.line.lock();
        line.waiting.remove(&self.number);
        line.takers -= 1;
        if line.takers == 0 {
            line.task.take().inspect(AbortHandle::abort);
        }
    }
}

/// Fails the takers if their task is dropped, as it is when its runtime shuts down.
struct WakingTask<'a>(&'a Mutex<Line>, tokio::task::Id);

impl WakingTask<'_> {
    /// Says whether this was still the line's task.
    fn unlist(&self, line: &mut Line) -> bool {
        line.task.take_if(|task| task.id() == self.1).is_some()
    }
}

impl Drop for WakingTask<'_> {
    fn drop(&mut self) {
        let mut line = self.0.lock();
        if self.unlist(&mut line) {
            line.waiting.clear();
        }
    }
}

async fn wake_in_turn<Waiting: Future<Output = Result<Wake>>>(
    line: Arc<Mutex<Line>>,
    until_item: impl Fn() -> Waiting,
) {
    let task = WakingTask(&line, tokio::task::id());
    loop {
        match until_item().await {
            Ok(wake) => {
                let (_over, over) = oneshot::channel();
                let first = line.lock().waiting.pop_first();
                if let Some((_, taker)) = first {
                    drop(taker.send(Ok(Turn { wake, _over })));
                    let _ = tokio::time::timeout(TIME_TO_POP, over).await;
                }
            }
            Err(error) => {
                for taker in std::mem::take(&mut line.lock().waiting).into_values() {
                    drop(taker.send(Err(error.clone())));
                }
            }
        }
        let mut line = line.lock();
        if line.waiting.is_empty() {
            task.unlist(&mut line);
            return;
        }
    }
}

pub(super) fn runtime_gone() -> Error {
    let message = "the runtime that opened the handle has shut down";
    Error::new(ErrorKind::Closed, message)
}
