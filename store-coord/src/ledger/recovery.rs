//! The one record through which items are handed out again, and the end of a run is announced.

use serde::{Deserialize, Serialize};
use store_core::Store;

use super::sequence::Sequence;
use crate::ranges::Ranges;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Recovery {
    /// The worker that looks for lost items.
    pub(super) watcher: Option<String>,
    /// Items to hand out again, from the cursor's position `first` on.
    pub(super) items: Ranges,
    pub(super) first: u64,
    pub(super) is_all_finished: bool,
}

impl Recovery {
    /// How many ranges of items fit. Any more are found again once these are handed out.
    pub(super) fn most_ranges(store: &dyn Store) -> usize {
        let limit = store.info().limits().max_value_len.unwrap_or(usize::MAX);
        (limit.saturating_sub(128) / 42).clamp(1, 1024)
    }

    pub(super) fn is_watcher(&self, worker: &str) -> bool {
        self.watcher.as_deref() == Some(worker)
    }

    pub(super) fn sequence(&self) -> Sequence {
        Sequence::new(self.first, self.items.0.iter().cloned())
    }
}
