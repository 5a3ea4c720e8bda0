//! Finds out that the workers of an attempt that is over will never end by themselves.
//!
//! A worker that waits in a collective may be waiting for one that saves, and the next attempt has to wait for that
//! one anyway. So nobody is given up while any worker of any node may be saving. Each agent with such a worker keeps
//! counting up a key, and the others wait until that stands still.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use store_coord::supervised::Monitor;
use tokio::time::sleep;

use super::observer::Observer;
use super::place::Frame;
use super::probe::Position;
use super::snapshot::{Progress, Snapshot};
use crate::attempt::Attempt;
use crate::cause::CauseKind;
use crate::run::Run;

const TICK: Duration = Duration::from_millis(200);
/// The key must stand still for so many reads. They are counted, since a slow store holds up its writers too.
const QUIET_READS: u32 = 5;

/// What one worker is doing. Two equal looks mean that it has done nothing between them, unless they are `Busy`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Look {
    Busy,
    Exited,
    Stopped {
        written: u64,
    },
    Waiting {
        stack: Vec<Frame>,
        groups: Vec<Progress>,
        written: u64,
    },
}

impl Look {
    /// A collective that was begun with `async_op` is open beside whatever the worker does next. Under NCCL every one
    /// is, and the worker then spins on any line that needs the GPU.
    pub(crate) fn of(position: Position, snapshot: Snapshot, written: u64) -> Self {
        let waits_for_gpu = snapshot.groups.iter().any(|progress| {
            progress.open().is_some()
                && (progress.group.recorder.iter()).any(|name| name.contains("nccl"))
        });
        match snapshot.is_waiting() && (position.may_wait || waits_for_gpu) {
            true => Self::Waiting {
                stack: position.stack,
                groups: snapshot.groups,
                written,
            },
            false => Self::Busy,
        }
    }
}

pub(crate) struct Deadlock {
    monitor: Monitor,
    key: String,
    /// Whether no worker of this node has done anything between the last two looks.
    are_idle: AtomicBool,
    /// Whether one of them has exited, or is stopped.
    is_one_out: AtomicBool,
}

impl Deadlock {
    /// `prefix` is the attempt's own in the job's store, since the agents' line goes with node 0.
    pub(crate) fn new(monitor: Monitor, prefix: &str) -> Self {
        Self {
            monitor,
            key: format!("{prefix}/rankstore-busy"),
            are_idle: AtomicBool::new(false),
            is_one_out: AtomicBool::new(false),
        }
    }

    pub(crate) async fn watch(&self, observers: &[Observer], attempt: &Attempt) {
        while self.monitor.status().is_seated {
            sleep(TICK).await;
        }
        // A worker that holds the GIL makes a look slow, and the others must hear of it meanwhile.
        tokio::select! {
            () = self.look(observers) => {}
            () = self.listen(attempt) => {}
        }
    }

    /// Ends when all have exited.
    async fn look(&self, observers: &[Observer]) {
        let mut before = Vec::new();
        loop {
            let looks = join_all(observers.iter().map(Observer::look)).await;
            if looks.iter().all(|look| *look == Look::Exited) {
                return;
            }
            let is_out = |look| matches!(look, &Look::Exited | Look::Stopped { .. });
            self.is_one_out
                .store(looks.iter().any(is_out), Ordering::Relaxed);
            (self.are_idle).store(
                looks == before && !looks.contains(&Look::Busy),
                Ordering::Relaxed,
            );
            before = looks;
            sleep(TICK).await;
        }
    }

    /// It never ends, since a signal may yet make a worker save.
    async fn listen(&self, attempt: &Attempt) {
        let (mut last, mut quiet) = (None, 0);
        loop {
            sleep(TICK).await;
            let store = self.monitor.store();
            let read = match self.are_idle.load(Ordering::Relaxed) {
                true => store.try_get(&self.key).await.ok(),
                false => store.add(&self.key, 1).await.ok().and(None),
            };
            let is_quiet = read.is_some() && read == last && self.is_somebody_missing();
            (last, quiet) = (read, if is_quiet { quiet + 1 } else { 0 });
            attempt.set_deadlocked(quiet >= QUIET_READS);
        }
    }

    /// Among workers that are all there, a collective may just be slow.
    fn is_somebody_missing(&self) -> bool {
        let run = Run::from_state(&self.monitor.news().unwrap_or_default().state);
        let is_planned = (run.current.and_then(|entry| entry.cause))
            .is_some_and(|cause| matches!(cause.kind, CauseKind::Drained | CauseKind::Grew));
        self.is_one_out.load(Ordering::Relaxed)
            || (!is_planned && self.monitor.status().stopping == 0)
    }
}
