//! One agent's part in one attempt.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use store_coord::Generation;
use store_coord::supervised::Monitor;
use store_core::backend::Deadline;
use tokio::time::{Instant, sleep};

use crate::line::{Asker, Count, Line};
use crate::meeting::Meeting;
use crate::standing::{Hold, Promises, Standing};

/// Nothing depends on what a node says on the line as it goes, so it does not wait long for that.
const TIME_TO_TELL: Duration = Duration::from_secs(1);

/// One agent's part in one attempt. Any thread may ask it, and none of its plain methods asks a store.
#[derive(Debug)]
pub struct Attempt {
    meeting: Meeting,
    number: u64,
    pub(crate) node: u32,
    pub(crate) size: u32,
    began: Instant,
    monitor: Monitor,
    standing: Mutex<Standing>,
    pub(crate) line: Option<Line>,
    /// What this node has said on the line, by [`Count`].
    has_said: [AtomicBool; 3],
    is_deadlocked: AtomicBool,
}

impl Attempt {
    pub(crate) fn new(
        generation: &Generation,
        meeting: Meeting,
        monitor: Monitor,
        line: Option<Line>,
        grace: Duration,
    ) -> Self {
        let size = generation.size();
        Self {
            meeting,
            number: generation.number(),
            node: generation.rank(),
            size,
            began: Instant::now(),
            monitor,
            standing: Mutex::new(Standing::new(generation.number(), size, grace)),
            line,
            has_said: Default::default(),
            is_deadlocked: AtomicBool::new(false),
        }
    }

    pub(crate) fn number(&self) -> u64 {
        self.number
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// Where its workers meet.
    pub fn meeting(&self) -> &Meeting {
        &self.meeting
    }

    /// Why this node's workers must be paused now, if they must. Ask every [`look_interval`](Self::look_interval).
    pub fn hold(&self) -> Option<Hold> {
        let status = self.monitor.status();
        self.standing
            .lock()
            .hold(Instant::now().into_std(), &status)
    }

    /// The machine of the agent that hosted the store has just refused a connection to it.
    pub fn note_store_has_gone(&self) {
        let until = Instant::now() + self.monitor.ttl() / 2;
        (self.standing.lock()).note_store_has_gone(&self.monitor.status(), until.into_std());
    }

    /// How often to ask for [`hold`](Self::hold).
    pub fn look_interval(&self) -> Duration {
        Line::tick(self.monitor.ttl())
    }

    /// Whether this node's workers should be stopped for another attempt.
    pub fn should_restart(&self) -> bool {
        let status = self.monitor.status();
        (self.standing.lock()).should_restart(Instant::now().into_std(), &status)
            || self.is_deadlocked()
    }

    /// Whether the attempt is over, and all workers that are left of it are stopped or wait in vain. None of them can
    /// be saving.
    pub fn is_deadlocked(&self) -> bool {
        self.is_deadlocked.load(Ordering::Relaxed)
    }

    pub(crate) fn set_deadlocked(&self, is_deadlocked: bool) {
        self.is_deadlocked.store(is_deadlocked, Ordering::Relaxed);
    }

    /// Whether the attempt is over and another can form, so that the success of this node's workers does not count.
    pub fn is_superseded(&self) -> bool {
        (self.standing.lock()).is_superseded(&self.monitor.status())
    }

    /// Ends when the workers of all nodes that are not silent have ended, or the line has.
    pub async fn until_all_have_stopped(&self) {
        let Some(line) = &self.line else { return };
        let silent = self.monitor.status().silence.map_or(0, |(nodes, _)| nodes);
        let is_early = |stopped| stopped + u64::from(silent) < self.size.into();
        while line.read(Count::Stopped).await.is_ok_and(is_early) {
            sleep(self.look_interval()).await;
        }
    }

    /// Whether the line says that the workers of all nodes have succeeded. It needs no job's store.
    pub async fn have_all_finished(&self) -> bool {
        let Some(line) = &self.line else {
            return self.size == 1;
        };
        let finished = Deadline::after(TIME_TO_TELL)
            .run(line.read(Count::Finished))
            .await;
        finished.is_some_and(|finished| finished.is_ok_and(|finished| finished >= self.size.into()))
    }

    /// Counts this node on the line, once for each count.
    pub(crate) async fn say(self: Arc<Self>, counts: &[Count]) {
        let is_new =
            |count: &&Count| !self.has_said[**count as usize].swap(true, Ordering::Relaxed);
        let counts = Vec::from_iter(counts.iter().filter(is_new));
        if let Some(line) = &self.line {
            let adding =
                futures_util::future::join_all(counts.into_iter().map(|count| line.add(*count)));
            Deadline::after(TIME_TO_TELL).run(adding).await;
        }
    }

    pub(crate) async fn attend(self: Arc<Self>) {
        if let Some(line) = &self.line {
            match line.attend(Some(&*self)).await {}
        }
    }
}

impl Asker for Attempt {
    fn asks(&self) -> Option<Vec<String>> {
        let (status, has_stopped) = (
            self.monitor.status(),
            &self.has_said[Count::Stopped as usize],
        );
        let asks =
            !has_stopped.load(Ordering::Relaxed) && self.standing.lock().needs_promises(&status);
        asks.then_some(status.outsiders)
    }

    fn take(&self, promises: &Promises) {
        (self.standing.lock()).take_promises(&self.monitor.status(), promises);
    }
}
