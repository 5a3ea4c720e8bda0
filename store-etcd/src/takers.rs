//! The line of handles that wait for a queue's next item, so that an item does not wake them all.
//!
//! The first in line watches the queue, and each of the others watches the place just ahead of its own. The line
//! only decides who looks: a pop is as safe without it.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{Deadline, Wake};
use store_core::{Bytes, Result};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

use crate::client::Client;
use crate::failure::{is_full, unexpected_reply};
use crate::messages::{Delete, NO_DELETIONS, Operation, Range, RangeReply, successor};
use crate::watches::Watches;

/// An item that stays this long shows that the first in line is frozen or dead.
const STANDBY: Duration = Duration::from_secs(1);

/// Dropping the place leaves the line.
struct PlaceInLine {
    client: Arc<Client>,
    key: Bytes,
    /// What leaving deletes, once there may be anything.
    to_delete: Option<Range>,
}

impl Drop for PlaceInLine {
    fn drop(&mut self) {
        let client = Arc::clone(&self.client);
        // If the request does not get through, a taker on standby clears the line.
        if let (Some(delete), Ok(runtime)) = (self.to_delete.take(), Handle::try_current()) {
            let leaving = async move { client.delete_once(Delete::of(delete)).await };
            runtime.spawn(Deadline::grace().run(leaving));
        }
    }
}

/// What a taker sees at one revision.
struct LineView {
    revision: i64,
    first_item: Option<Bytes>,
    is_in_line: bool,
    /// The nearest two places ahead.
    ahead: Vec<Bytes>,
    is_last: bool,
}

impl PlaceInLine {
    async fn look(&self, items: &Range, line: &Range) -> Result<LineView> {
        let first = |limit, key: &Bytes, range_end: &Bytes| Range {
            range_end: range_end.clone(),
            limit,
            ..Range::presence_of(key.clone())
        };
        let ranges = vec![
            first(1, &items.key, &items.range_end),
            first(3, &self.key, &line.range_end),
            first(1, &line.key, &self.key),
        ];
        let reading = self.client.read(ranges).await?;
        let found: [RangeReply; 3] = reading.ranges.try_into().map_err(|_| unexpected_reply())?;
        let [mut items, mut ahead, behind] =
            found.map(|range| Vec::from_iter(range.kvs.into_iter().map(|found| found.key)));
        let is_in_line = ahead.first() == Some(&self.key);
        ahead.retain(|key| *key != self.key);
        Ok(LineView {
            revision: reading.revision,
            first_item: items.pop(),
            is_in_line,
            ahead,
            is_last: behind.is_empty(),
        })
    }

    /// Says whether etcd had room for the place.
    async fn enter(&mut self) -> Result<bool> {
        let lease = match self.client.lease().await {
            Err(error) if is_full(&error) => return Ok(false),
            lease => lease?,
        };
        self.to_delete = Some(Range::of(self.key.clone()));
        let put = Operation::put(self.key.clone(), Bytes::new(), lease.id);
        match self.client.commit(&[], &[put]).await {
            Err(error) if is_full(&error) => Ok(false),
            // The next look tells whether the put got through.
            Err(error) if error.outcome_unknown() => Ok(true),
            outcome => outcome.map(|_| true),
        }
    }
}

/// Ends when the queue probably has an item. One item ends about one wait.
pub(crate) async fn until_item(
    client: &Arc<Client>,
    watches: &Watches,
    queue: &str,
) -> Result<Wake> {
    let layout = &client.layout;
    let (items, line) = (layout.queue(queue), layout.line(queue));
    let (items, line) = (Range::under(items), Range::under(line));
    let until_pushed = |revision| watches.until_change(client, &items, revision, &[NO_DELETIONS]);
    let (revision, _) = client.read_one(Range::presence_of(layout.epoch())).await?;
    let mut place = PlaceInLine {
        client: Arc::clone(client),
        key: layout.place(queue, revision),
        to_delete: None,
    };
    let mut waiting_item = None::<(Bytes, Instant)>;
    loop {
        let view = place.look(&items, &line).await?;
        if !view.is_in_line && view.first_item.is_none() && place.enter().await? {
            continue;
        }
        if view.is_in_line {
            place.to_delete = Some(Range::of(place.key.clone()));
        }
        let Some(next) = view.ahead.first().filter(|_| view.is_in_line) else {
            if view.first_item.is_none() {
                until_pushed(view.revision).await?;
            }
            break;
        };
        waiting_item = view.first_item.map(|item| {
            let known = waiting_item.take().filter(|(known, _)| *known == item);
            known.unwrap_or((item, Instant::now() + STANDBY))
        });
        if (waiting_item.as_ref()).is_some_and(|(_, due)| *due <= Instant::now()) {
            // The takers that are alive notice, and line up again.
            drop(client.delete_once(Delete::of(line.clone())).await);
            break;
        }
        // The second in line may share the fate of the first, and the newest is the least likely to.
        let is_on_standby = view.ahead.len() == 1 || view.is_last;
        let standing_by = async {
            match &waiting_item {
                Some((_, due)) => sleep_until(*due).await,
                None if is_on_standby => until_pushed(view.revision).await?,
                None => pending().await,
            }
            Ok(())
        };
        let own_and_next = Range {
            range_end: successor(next),
            ..Range::of(place.key.clone())
        };
        if view.is_last {
            // Deleting the place ahead too makes its taker look again, and find that it is the last.
            place.to_delete = Some(own_and_next.clone());
        }
        tokio::select! {
            moved = watches.until_change(client, &own_and_next, view.revision, &[]) => moved?,
            stood_by = standing_by => stood_by?,
        }
    }
    Ok(Wake::exclusive(move || drop(place)))
}
