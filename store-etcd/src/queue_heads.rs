//! Finds the head of a queue without a walk over all of it.
//!
//! etcd visits every key in a range, whatever the limit, so a pop reads only a window of positions
//! from where the head last was. A late push can land before that window, but only once all items
//! behind its position are gone. So an item that was already there last time, and is the first in the
//! window, is the head.

use std::collections::HashMap;

use parking_lot::Mutex;
use store_core::Result;

use crate::layout::Layout;
use crate::messages::{KeyValue, Range};
use crate::race::WriteRace;

const NARROWEST_WINDOW: i64 = 32;
/// A window is so many times the last gap between items, or the last window that was empty.
const WIDENING: i64 = 8;
const MOST_QUEUES: usize = 4096;

#[derive(Clone, Copy)]
struct QueueHead {
    position: i64,
    /// The revision at which this position was the head.
    revision: i64,
    window: i64,
}

/// Where the head last was, for each queue that had more than one item.
#[derive(Default)]
pub(crate) struct QueueHeads(Mutex<HashMap<String, QueueHead>>);

impl QueueHeads {
    pub(crate) async fn find(
        &self,
        race: &mut WriteRace<'_>,
        layout: &Layout,
        queue: &str,
    ) -> Result<Option<KeyValue>> {
        let last = self.0.lock().remove(queue);
        if let Some(last) = last {
            let (mut start, mut window) = (last.position, last.window);
            while start <= last.revision {
                let end = start.saturating_add(window);
                let range = Range {
                    range_end: layout.item(queue, end),
                    limit: 1,
                    ..Range::of(layout.item(queue, start))
                };
                let (revision, mut found) = race.read(range).await?;
                match found.kvs.pop() {
                    Some(item) if item.mod_revision <= last.revision => {
                        self.remember(queue, &item, revision, Some(last));
                        return Ok(Some(item));
                    }
                    Some(_) => break,
                    None => (start, window) = (end, window.saturating_mul(WIDENING)),
                }
            }
        }
        let whole = Range {
            limit: 1,
            ..Range::under(layout.queue(queue))
        };
        let (revision, mut found) = race.read(whole).await?;
        let item = found.kvs.pop();
        if let Some(item) = item.as_ref().filter(|_| found.more) {
            self.remember(queue, item, revision, None);
        }
        Ok(item)
    }

    fn remember(&self, queue: &str, item: &KeyValue, revision: i64, last: Option<QueueHead>) {
        let Some(position) = Layout::position(&item.key) else {
            return;
        };
        let gap = last.map_or(0, |last| position.saturating_sub(last.position));
        let head = QueueHead {
            position,
            revision,
            window: gap.saturating_mul(WIDENING).max(NARROWEST_WINDOW),
        };
        let mut queue_heads = self.0.lock();
        if queue_heads.len() >= MOST_QUEUES {
            queue_heads.clear();
        }
        queue_heads.insert(queue.to_owned(), head);
    }
}
