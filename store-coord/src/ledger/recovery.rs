//! The one record through which items are handed out again, and the end of a run is announced.

use serde::{Deserialize, Serialize};
use store_core::{Bytes, Result, Store};

use super::sequence::Sequence;
use crate::encoding::{from_json, to_json};
use crate::ranges::Ranges;

pub(super) const KEY: &str = "recovery";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Recovery {
    /// The worker that looks for lost items.
    pub(super) watcher: Option<String>,
    /// Items to hand out again, from the cursor's position `first` on.
    pub(super) items: Ranges,
    pub(super) first: u64,
    pub(super) is_all_finished: bool,
    /// As it was read.
    #[serde(skip)]
    stored: Bytes,
}

impl Recovery {
    /// How many ranges of items fit. Any more are found again once these are handed out.
    pub(super) fn most_ranges(store: &dyn Store) -> usize {
        let limit = store.info().limits().max_value_len.unwrap_or(usize::MAX);
        (limit.saturating_sub(128) / 42).clamp(1, 1024)
    }

    fn decode(stored: Option<Bytes>) -> Result<Self> {
        stored.map_or(Ok(Self::default()), |stored| {
            let record = from_json(&stored)?;
            Ok(Self { stored, ..record })
        })
    }

    pub(super) async fn read(store: &dyn Store, key: &str) -> Result<Self> {
        Self::decode(store.try_get(key).await?)
    }

    /// Makes the change unless the record has changed since it was read. Gives what is there afterwards.
    pub(super) async fn update(
        mut self,
        store: &dyn Store,
        key: &str,
        change: impl FnOnce(&mut Self),
    ) -> Result<Self> {
        change(&mut self);
        let desired = to_json(&self);
        Self::decode(store.compare_set(key, &self.stored, &desired).await?)
    }

    pub(super) fn is_watcher(&self, worker: &str) -> bool {
        self.watcher.as_deref() == Some(worker)
    }

    pub(super) fn sequence(&self) -> Sequence {
        Sequence::new(self.first, self.items.0.iter().cloned())
    }
}
