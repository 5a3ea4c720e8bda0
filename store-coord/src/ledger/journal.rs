//! A worker's holding as a list of changes, so that a claim writes what it adds and not all that is held.
//!
//! The list is a text. Its latest bytes are in the holding's head, and the earlier ones in its chunks.

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use crate::encoding::to_json;
use crate::ranges::Ranges;

#[derive(Serialize, Deserialize)]
pub(super) enum Change {
    Take(Ranges),
    Release(Ranges),
}

/// What a worker has written.
#[derive(Default)]
pub(super) struct Journal {
    /// Whether the text lacks no claim and no release, and has none that failed. It may have finished items.
    pub(super) is_current: bool,
    /// The end of the text, which is in no chunk yet.
    pub(super) tail: Vec<u8>,
    pub(super) chunks: u32,
    /// The last chunk that may be in the store, also from an earlier text.
    pub(super) last_chunk: u32,
    ranges: usize,
}

impl Journal {
    /// Begins a new text from `held`, unless this one is right and at least half of it is still of use.
    pub(super) fn restart_if_due(&mut self, held: &RangeSet<u64>) {
        if !self.is_current || self.ranges > 2 * held.len() {
            (self.tail, self.chunks, self.ranges) = (Vec::new(), 0, 0);
            self.add(&Change::Take(Ranges(held.clone())));
        }
        self.is_current = false;
    }

    pub(super) fn add(&mut self, change: &Change) {
        let (Change::Take(items) | Change::Release(items)) = change;
        if !items.is_empty() {
            self.ranges += items.0.len();
            self.tail.extend(to_json(change));
        }
    }
}

/// What is held after the changes in `text`, unless that is torn.
pub(super) fn replay(text: &[u8]) -> Option<RangeSet<u64>> {
    let mut held = RangeSet::new();
    for change in serde_json::Deserializer::from_slice(text).into_iter() {
        match change.ok()? {
            Change::Take(items) => held.extend(items.0),
            Change::Release(items) => items.0.into_iter().for_each(|range| held.remove(range)),
        }
    }
    Some(held)
}
