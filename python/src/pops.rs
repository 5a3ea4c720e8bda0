//! Lets the tasks that pop from one queue take turns.
//!
//! A Rust handle wakes all its takers for each item, since any of them might not be polled again. An event
//! loop polls every task, and would spend the square of their number on that.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rankstore::backend::Deadline;
use rankstore::{Bytes, Error, Queues, Result, Store, StoreExt};

/// Both locks are granted in the order of asking.
#[derive(Default)]
struct Line {
    waiting: tokio::sync::Mutex<()>,
    trying: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub(crate) struct PopLines(Mutex<HashMap<String, Weak<Line>>>);

impl PopLines {
    fn line(&self, queue: &str) -> Arc<Line> {
        let mut lines = self.0.lock();
        lines.get(queue).and_then(Weak::upgrade).unwrap_or_else(|| {
            if lines.len() == lines.capacity() {
                lines.retain(|_, line| line.strong_count() > 0);
                let room = lines.len();
                lines.reserve(room);
            }
            let line = Arc::default();
            lines.insert(queue.to_owned(), Arc::downgrade(&line));
            line
        })
    }

    pub(crate) async fn pop(
        &self,
        store: &dyn Store,
        queue: &str,
        timeout: Duration,
    ) -> Result<Bytes> {
        let (queues, line) = (store.capability::<dyn Queues>()?, self.line(queue));
        let deadline = Deadline::after(timeout);
        let waiting = async {
            let _turn = line.waiting.lock().await;
            queues.queue_pop_for(queue, Duration::MAX).await
        };
        if let Some(outcome) = deadline.run(waiting).await {
            return outcome;
        }
        let last_try = Deadline::grace().run(self.try_pop(store, queue)).await;
        last_try.transpose()?.flatten().ok_or_else(|| {
            let error = Error::timeout(deadline.elapsed()).with_missing_keys(&[queue]);
            error.with_store(store.info().url())
        })
    }

    pub(crate) async fn try_pop(&self, store: &dyn Store, queue: &str) -> Result<Option<Bytes>> {
        let (queues, line) = (store.capability::<dyn Queues>()?, self.line(queue));
        let deadline = Deadline::for_call(store.info().timeout());
        let trying = async {
            let _turn = line.trying.lock().await;
            queues.queue_try_pop(queue).await
        };
        (deadline.run(trying).await).unwrap_or_else(|| {
            Err(Error::timeout(deadline.elapsed()).with_store(store.info().url()))
        })
    }
}
