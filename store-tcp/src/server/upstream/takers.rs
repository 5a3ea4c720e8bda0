//! A stock client pops by a wait and then one try, so an item must wake only one of those who wait.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use store_core::Result;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::request::{Asker, Outcome, Read};
use super::state::Upstream;
use crate::internal::unseen_queues;

/// A client that was woken, and has not popped by then, only wanted to wait.
const TIME_TO_POP: Duration = Duration::from_secs(2);
/// For a further item, while those that are there are promised.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// The stock clients that wait for one name.
struct Line {
    lines: Arc<Lines>,
    name: String,
    is_queue: AtomicBool,
    turn: tokio::sync::Mutex<()>,
    /// When those were woken who have yet to pop.
    woken: Mutex<VecDeque<Instant>>,
    popped: Notify,
}

impl Line {
    fn yet_to_pop(&self) -> i64 {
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

    fn enter(self: &Arc<Self>, name: &str) -> Arc<Line> {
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

impl Upstream {
    /// A stock client's wait for one name, which may be a key's or a queue's.
    pub(super) async fn wait_in_line(self: &Arc<Self>, name: String) -> Result<()> {
        let (line, names) = (self.lines.enter(&name), Arc::from([name]));
        self.wait(&names, Asker::Stock).await?;
        if Arc::strong_count(&line) > 1 && self.queue_len(&names).await? > 0 {
            line.is_queue.store(true, Ordering::Relaxed);
        }
        if !line.is_queue.load(Ordering::Relaxed) {
            return Ok(());
        }
        let _turn = line.turn.lock().await;
        let leasing = unseen_queues(&*self.store).and(self.store.as_leasing());
        // An upstream that grants none, as for a name that is too long, still serves this server's own line.
        let ticket = match leasing {
            Some(leasing) => self.tickets.draw(leasing, &line.name).await.ok().flatten(),
            None => None,
        };
        loop {
            self.wait(&names, Asker::Taker).await?;
            // Counted first, so that a pop meanwhile can only leave it too high.
            let mut promised = line.yet_to_pop();
            if let Some((leasing, ticket)) = leasing.zip(ticket.as_ref()) {
                promised += self
                    .held(|| self.tickets.ahead_of(leasing, &line.name, ticket))
                    .await?;
            }
            if self.queue_len(&names).await? > promised {
                line.woken.lock().push_back(Instant::now());
                if let Some(ticket) = ticket {
                    self.tickets.keep(&line.name, ticket, TIME_TO_POP);
                }
                return Ok(());
            }
            let _ = tokio::time::timeout(LOOK_INTERVAL, line.popped.notified()).await;
        }
    }

    async fn queue_len(self: &Arc<Self>, name: &Arc<[String]>) -> Result<i64> {
        match self
            .read(Read::QueueLen, Asker::Stock, Arc::clone(name))
            .await?
        {
            Outcome::Number(len) => Ok(len),
            _ => Ok(0),
        }
    }
}
