//! A stock client pops by a wait and then one try, so an item must wake only one of those who wait.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// A client that was woken, and has not popped by then, only wanted to wait.
pub(super) const TIME_TO_POP: Duration = Duration::from_secs(2);
/// For a further item, while those that are there are promised.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// The stock clients that wait for one name.
pub(super) struct Line {
    lines: Arc<Lines>,
    name: String,
    is_queue: AtomicBool,
    turn: tokio::sync::Mutex<()>,
    /// When those were woken who have yet to pop.
    woken: Mutex<VecDeque<Instant>>,
    popped: Notify,
}

impl Line {
    pub(super) fn is_queue(&self) -> bool {
        self.is_queue.load(Ordering::Relaxed)
    }

    /// Waits until the clients that came earlier have been woken.
    pub(super) async fn turn(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.turn.lock().await
    }

    pub(super) fn note_woken(&self) {
        self.woken.lock().push_back(Instant::now());
    }

    /// Ends when it is worth looking for a further item.
    pub(super) async fn until_next_look(&self) {
        let _ = tokio::time::timeout(LOOK_INTERVAL, self.popped.notified()).await;
    }

    /// How many clients were woken for an item that they have not taken yet.
    pub(super) fn yet_to_pop(&self) -> i64 {
        let mut woken = self.woken.lock();
        while (woken.pop_front_if(|since| since.elapsed() > TIME_TO_POP)).is_some() {}
        woken.len() as i64
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.lines.0.lock().remove(&self.name);
    }
}

/// Only the server's thread uses it.
#[derive(Default)]
pub(super) struct Lines(Mutex<HashMap<String, Weak<Line>>>);

impl Lines {
    fn find(&self, name: &str) -> Option<Arc<Line>> {
        self.0.lock().get(name)?.upgrade()
    }

    pub(super) fn enter(self: &Arc<Self>, name: &str) -> Arc<Line> {
        self.find(name).unwrap_or_else(|| {
            let line = Arc::new(Line {
                lines: Arc::clone(self),
                name: name.to_owned(),
                is_queue: AtomicBool::new(false),
                turn: Default::default(),
                woken: Mutex::default(),
                popped: Notify::new(),
            });
            self.0.lock().insert(name.to_owned(), Arc::downgrade(&line));
            line
        })
    }

    pub(super) fn note_queue(&self, name: &str) {
        if let Some(line) = self.find(name) {
            line.is_queue.store(true, Ordering::Relaxed);
        }
    }

    pub(super) fn note_pop(&self, queue: &str) {
        if let Some(line) = self.find(queue) {
            line.woken.lock().pop_front();
            line.popped.notify_one();
        }
    }
}
