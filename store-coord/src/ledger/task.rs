//! What a worker does in the background, from its first claim until it stops.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use store_core::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep, sleep_until};

use super::holdings::Holding;
use super::state::WorkerCore;
use super::watcher::Watcher;
use crate::parts::{Heartbeat, look_interval};

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Task {
    pub(super) core: Arc<WorkerCore>,
    pub(super) id: String,
}

impl Task {
    pub(super) async fn run(self, heartbeat: Heartbeat) {
        let core = &self.core;
        tokio::select! {
            biased;
            () = core.until(|state| state.stopped.is_some()) => {}
            never = core.holdings.liveness.keep(&self.id, heartbeat) => match never {},
            never = self.keep_holding() => match never {},
            never = self.watch() => match never {},
        }
        let left = match core.run.checked(self.leave()).await {
            Err(error) if error.kind() == ErrorKind::Superseded => Ok(()),
            left => left,
        };
        core.update(|state| state.left = Some(left));
    }

    fn report(&self, error: Error) {
        use ErrorKind::{Closed, StoreReset, Superseded};
        match error.kind() {
            Closed | StoreReset | Superseded => self.core.stop(Err(error)),
            _ => (self.core.state).send_modify(|state| state.failure = Some(error)),
        }
    }

    /// The store's record is wrong after a claim that failed or was dropped, after a write that came late,
    /// and after this worker was written off.
    async fn keep_holding(&self) -> Infallible {
        let core = &self.core;
        loop {
            sleep(core.holdings.liveness.ttl / 2).await;
            let repairing = async {
                match core.holdings.read(vec![self.id.clone()]).await?.pop() {
                    Some((_, Holding::Items(items))) if items == core.held() => Ok(()),
                    _ => core.write_holding(None).await,
                }
            };
            if let Err(error) = core.run.checked(repairing).await {
                self.report(error);
            }
        }
    }

    /// Watching begins when a claim first has to wait, since until then nobody needs the lost items.
    async fn watch(&self) -> Infallible {
        let core = &self.core;
        let mut watcher = Watcher::new(&core.run, &core.holdings, &self.id);
        let (mut pause, longest) = (SHORTEST_PAUSE, look_interval(core.holdings.liveness.ttl));
        core.on_wait.notified().await;
        loop {
            let next_step = match core.run.checked(watcher.step()).await {
                Ok(record) if record.is_all_finished => {
                    core.stop(Ok(()));
                    return std::future::pending().await;
                }
                Ok(record) => {
                    let end = record.sequence().end;
                    (core.state).send_modify(|state| state.end = state.end.max(end));
                    watcher.next_step(pause)
                }
                Err(error) => {
                    self.report(error);
                    Instant::now() + pause
                }
            };
            pause = tokio::select! {
                biased;
                () = core.on_wait.notified() => SHORTEST_PAUSE,
                () = sleep_until(next_step) => longest.min(2 * pause),
            };
        }
    }

    async fn leave(&self) -> Result<()> {
        let WorkerCore { run, holdings, .. } = &*self.core;
        // A claim that is under way would write the holding again.
        let _lock = self.core.id.lock().await;
        let mut journal = self.core.journal.lock().await;
        holdings
            .remove_chunks_after(0, &self.id, &mut journal)
            .await?;
        holdings.remove(&[&self.id]).await?;
        let record = run.recovery().await?;
        if record.is_watcher(&self.id) {
            let key = run.keys.recovery();
            (record.try_change(&*run.store, &key, |record| record.watcher = None)).await?;
        }
        Ok(())
    }
}

impl Drop for Task {
    /// The task's runtime may have shut down, and then no call must wait for the task.
    fn drop(&mut self) {
        let message =
            "the runtime of this worker's first claim has shut down; join the ledger anew";
        let gone = Err(Error::new(ErrorKind::Closed, message));
        self.core.state.send_modify(|state| {
            state.stopped.get_or_insert(gone.clone());
            state.left.get_or_insert(gone);
        });
    }
}
