//! What a worker's calls share with its task.

use std::sync::Arc;

use rangemap::RangeSet;
use store_core::{Error, Result};
use tokio::sync::{Mutex, Notify, watch};

use super::holdings::Holdings;
use super::journal::{Change, Journal};
use super::run::Run;
use crate::ranges::Ranges;

#[derive(Default)]
pub(super) struct WorkerState {
    /// What the worker's claims have returned, less what it has finished or released.
    pub(super) held: RangeSet<u64>,
    /// Where the worker's last claim left the cursor.
    pub(super) cursor: u64,
    /// The end of the positions that are known to have items.
    pub(super) end: u64,
    /// Why the task's last step failed, for the claims that wait.
    pub(super) failure: Option<Error>,
    /// What claims give from now on: none because all are finished, or an error.
    pub(super) stopped: Option<Result<()>>,
    /// How the task's last step went, once that is over.
    pub(super) left: Option<Result<()>>,
}

pub(super) struct WorkerCore {
    pub(super) run: Arc<Run>,
    pub(super) holdings: Holdings,
    pub(super) state: watch::Sender<WorkerState>,
    /// The worker has no id until its first claim. Whoever writes its holding has this lock.
    pub(super) id: Mutex<Option<String>>,
    /// The journal is locked after `id`.
    pub(super) journal: Mutex<Journal>,
    pub(super) on_wait: Notify,
}

impl WorkerCore {
    pub(super) fn held(&self) -> RangeSet<u64> {
        self.state.borrow().held.clone()
    }

    /// Changes what nobody waits for.
    pub(super) fn update(&self, change: impl FnOnce(&mut WorkerState)) {
        self.state.send_if_modified(|state| {
            change(state);
            false
        });
    }

    /// The first reason counts.
    pub(super) fn stop(&self, reason: Result<()>) {
        self.state.send_modify(|state| {
            state.stopped.get_or_insert(reason);
        });
    }

    pub(super) async fn until(&self, is_reached: impl FnMut(&WorkerState) -> bool) {
        // The wait cannot fail, since the sender is ours.
        let _ = self.state.subscribe().wait_for(is_reached).await;
    }

    /// Notes in the store that these items were `released`, or else writes anew all that the worker holds.
    /// It does neither if the worker has stopped.
    pub(super) async fn write_holding(&self, released: Option<&RangeSet<u64>>) -> Result<()> {
        let id = self.id.lock().await;
        let Some(id) = id
            .as_ref()
            .filter(|_| self.state.borrow().stopped.is_none())
        else {
            return Ok(());
        };
        let mut journal = self.journal.lock().await;
        journal.is_current &= released.is_some();
        journal.restart_if_due(&self.state.borrow().held);
        if let Some(released) = released {
            // A claim may have got some of them again.
            let state = self.state.borrow();
            let gone = released.iter().flat_map(|range| state.held.gaps(range));
            journal.add(&Change::Release(Ranges(gone.collect())));
        }
        self.holdings.begin_change(id).await?;
        self.holdings.end_change(id, &mut journal).await?;
        journal.is_current = true;
        Ok(())
    }
}
