//! The calls of a worker in a run with a ttl.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rangemap::RangeSet;
use store_core::backend::Deadline;
use store_core::{Error, ErrorKind, Result};
use tokio::sync::watch;

use super::journal::{Change, Journal};
use super::run::Run;
use super::state::{WorkerCore, WorkerState};
use super::task::Task;
use crate::deadlines::{within, writing_within};
use crate::ranges::Ranges;

/// A worker that holds more ranges than this asks whether others have finished them.
const FEW_RANGES: usize = 64;

/// Dropping a worker gives back what it holds.
pub(super) struct Worker {
    core: Arc<WorkerCore>,
    /// How many ranges the worker still held after it last asked which are finished.
    ranges_left: AtomicUsize,
}

impl Worker {
    /// Only a run with a ttl has workers that are known.
    pub(super) fn of(run: &Arc<Run>) -> Option<Self> {
        let core = WorkerCore {
            holdings: run.holdings()?,
            run: Arc::clone(run),
            state: watch::Sender::new(WorkerState {
                end: run.to_do.end,
                ..WorkerState::default()
            }),
            id: Default::default(),
            journal: Default::default(),
            on_wait: Default::default(),
        };
        Some(Self {
            core: Arc::new(core),
            ranges_left: AtomicUsize::new(0),
        })
    }

    pub(super) async fn claim(&self, count: usize) -> Result<Vec<u64>> {
        let store = &*self.core.run.store;
        loop {
            match writing_within(store, store.info().timeout(), self.try_claim(count)).await? {
                Some(items) => return Ok(items.into_iter().flatten().collect()),
                None => self.wait().await?,
            }
        }
    }

    /// Gives `None` if there is no item now, but some may be unfinished.
    async fn try_claim(&self, count: usize) -> Result<Option<RangeSet<u64>>> {
        let (core, run) = (&self.core, &self.core.run);
        let mut id = core.id.lock().await;
        let stopped = core.state.borrow().stopped.clone();
        if let Some(stopped) = stopped {
            stopped?;
            return run.checked(async { Ok(Some(RangeSet::new())) }).await;
        }
        let mut journal = core.journal.lock().await;
        let taking = async {
            let id = match &mut *id {
                Some(id) => id,
                none => none.insert(self.register().await?),
            };
            self.take(id, &mut journal, count).await
        };
        let Some(items) = run.checked(taking).await? else {
            return Ok(None);
        };
        journal.is_current = true;
        // The items are held only once no await is left, so that a claim that fails or is dropped holds nothing.
        core.update(|state| state.held.extend(items.iter().cloned()));
        Ok((!items.is_empty()).then_some(items))
    }

    async fn register(&self) -> Result<String> {
        let holdings = &self.core.holdings;
        let id = holdings.new_worker().await?;
        let heartbeat = holdings.liveness.begin(&id).await?;
        let task = Task {
            core: Arc::clone(&self.core),
            id: id.clone(),
        };
        tokio::spawn(task.run(heartbeat));
        Ok(id)
    }

    /// Gives `None` if no item can be there, and then writes nothing.
    async fn take(
        &self,
        id: &str,
        journal: &mut Journal,
        count: usize,
    ) -> Result<Option<RangeSet<u64>>> {
        let (core, run) = (&self.core, &self.core.run);
        if !may_have_items(&core.state.borrow()) {
            return Ok(None);
        }
        let ranges = core.state.borrow().held.len();
        if ranges > FEW_RANGES.max(2 * self.ranges_left.load(Ordering::Relaxed)) {
            self.forget_finished().await?;
        }
        journal.restart_if_due(&core.state.borrow().held);
        core.holdings.begin_change(id).await?;
        let positions = run.advance(count).await?;
        core.update(|state| state.cursor = positions.end);
        let items: RangeSet<u64> = if positions.start < run.to_do.end {
            run.to_do.at(positions).collect()
        } else {
            let again = run.recovery().await?.sequence();
            (core.state).send_modify(|state| state.end = state.end.max(again.end));
            again.at(positions).collect()
        };
        journal.add(&Change::Take(Ranges(items.clone())));
        core.holdings.end_change(id, journal).await?;
        Ok(Some(items))
    }

    /// Waits until another try is worth while. Workers that wait while they hold items may be waiting for
    /// themselves or for each other, so only they have a deadline.
    async fn wait(&self) -> Result<()> {
        let (core, store) = (&self.core, &*self.core.run.store);
        let timeout = store.info().timeout();
        core.update(|state| state.failure = None);
        core.on_wait.notify_one();
        let deadline = Deadline::for_call(timeout);
        let news = core.until(|state| {
            may_have_items(state) || state.stopped.is_some() || state.failure.is_some()
        });
        if deadline.run(news).await.is_some() {
            return core.state.borrow().failure.clone().map_or(Ok(()), Err);
        }
        if !core.state.borrow().held.is_empty() {
            within(store, timeout, core.run.checked(self.forget_finished())).await?;
        }
        let held = core.held();
        let Some(first) = held.first() else {
            return Ok(());
        };
        let cause = format!(
            "a claim waits until all items of {:?} are finished, and this worker holds {} itself, from item {}; \
             finish or release them",
            core.run.name,
            held.iter()
                .map(|range| range.end - range.start)
                .sum::<u64>(),
            first.start,
        );
        let error = Error::timeout(deadline.elapsed()).with_source(cause);
        Err(error.with_store(store.info().url()))
    }

    async fn forget_finished(&self) -> Result<()> {
        self.forget(&self.core.run.finishes().items().await?);
        let ranges = self.core.state.borrow().held.len();
        self.ranges_left.store(ranges, Ordering::Relaxed);
        Ok(())
    }

    /// The store's record follows at the next claim, or in the background.
    pub(super) fn forget(&self, items: &RangeSet<u64>) {
        self.core.update(|state| {
            for range in items.iter() {
                state.held.remove(range.clone());
            }
        });
    }

    pub(super) async fn release(&self, items: &RangeSet<u64>) -> Result<()> {
        let (core, store) = (&self.core, &*self.core.run.store);
        self.forget(items);
        let writing = core.run.checked(core.write_holding(Some(items)));
        writing_within(store, store.info().timeout(), writing).await
    }

    fn stop(&self) {
        let closed = Error::new(ErrorKind::Closed, "this worker has closed the ledger");
        self.core.stop(Err(closed));
    }

    pub(super) async fn close(&self) -> Result<()> {
        let (core, store) = (&self.core, &*self.core.run.store);
        self.stop();
        let leaving = async {
            if core.id.lock().await.is_some() {
                core.until(|state| state.left.is_some()).await;
            }
            core.state.borrow().left.clone().unwrap_or(Ok(()))
        };
        // After a ttl, the other workers have found out by themselves.
        let timeout = store.info().timeout().min(core.holdings.liveness.ttl);
        writing_within(store, timeout, leaving).await
    }
}

fn may_have_items(state: &WorkerState) -> bool {
    state.cursor < state.end
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker(holding {:?})", self.core.held())
    }
}
