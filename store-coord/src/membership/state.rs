//! What a member's task and its handles tell each other.

use std::sync::Arc;

use store_core::{Error, ErrorKind, PrefixStore, Result, Store};
use tokio::sync::watch;
use tokio::time::Instant;

use super::keys::ListKeys;
use super::record::Outcome;

/// A cause is cut to this many bytes, since every member reads it with the record.
const LONGEST_REASON: usize = 500;

/// This member's part in one generation.
pub(super) struct Place {
    pub(super) number: u64,
    pub(super) rank: u32,
    pub(super) size: u32,
    pub(super) list: ListKeys,
    /// The store that the membership is on.
    pub(super) base: Arc<dyn Store>,
    pub(super) store: Arc<PrefixStore>,
    pub(super) ended: watch::Sender<Option<Error>>,
}

impl Place {
    pub(super) fn end(&self, cause: &Error) {
        self.ended.send_if_modified(|ended| {
            let is_first = ended.is_none();
            if is_first {
                self.store.abort(cause.clone());
                *ended = Some(cause.clone());
            }
            is_first
        });
    }

    pub(super) fn is_live(&self) -> bool {
        self.ended.borrow().is_none()
    }
}

/// What the application has asked for.
#[derive(Clone, Default)]
pub(super) struct Requests {
    /// It wants a generation that is later than this one.
    pub(super) join_after: Option<u64>,
    /// A generation, and the reason to end it.
    pub(super) abort: Option<(u64, String)>,
    /// A generation, and what to add to this member's seat there.
    pub(super) note: Option<(u64, serde_json::Value)>,
    /// It is done, but goes on watching.
    pub(super) has_finished: bool,
    pub(super) departure: Option<Departure>,
}

#[derive(Clone)]
pub(super) enum Departure {
    Leave,
    /// It ends the generation. The text follows the member's name.
    Quit(String),
    /// The same, and it closes the job as failed.
    Fail(String),
}

/// What the task has learnt.
#[derive(Clone, Default)]
pub(super) struct View {
    pub(super) place: Option<Arc<Place>>,
    /// A generation is running, of this size.
    pub(super) running: Option<u32>,
    pub(super) waiting: u32,
    pub(super) finished: u32,
    /// Whether some had finished when this member came.
    pub(super) came_late: Option<bool>,
    pub(super) outcome: Option<Outcome>,
    /// Why the last step failed, until one succeeds.
    pub(super) trouble: Option<Error>,
    /// The store, and the log of those who wait there.
    pub(super) log: Option<(Arc<dyn Store>, String, String)>,
    pub(super) last_contact: Option<Instant>,
    /// The task has ended: with a departure, or with this failure.
    pub(super) stopped: Option<Result<()>>,
}

#[derive(Default)]
pub(super) struct Shared {
    pub(super) requests: watch::Sender<Requests>,
    pub(super) view: watch::Sender<View>,
}

impl Shared {
    /// Ends when `find` finds something in the view.
    pub(super) async fn until<T>(&self, find: impl Fn(&View) -> Option<T>) -> T {
        let mut views = self.view.subscribe();
        loop {
            if let Some(found) = find(&views.borrow_and_update()) {
                return found;
            }
            // It cannot fail, since we have the sender.
            let _ = views.changed().await;
        }
    }
}

/// What calls on a generation's store fail with once its member has left.
pub(super) fn has_left() -> Error {
    Error::new(ErrorKind::Aborted, "this member has left")
}

pub(super) fn shortened(reason: &str) -> String {
    reason[..reason.floor_char_boundary(LONGEST_REASON)].to_owned()
}
