//! What a member's task and its handles tell each other.

use std::sync::{Arc, OnceLock};

use store_core::{Error, PrefixStore, Result, Store};
use tokio::sync::watch;
use tokio::time::Instant;

use super::agreement::{Agreement, Outcome};
use super::keys::ListKeys;
use super::machine::Wishes;
use crate::parts::Liveness;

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

/// What the task has learnt.
#[derive(Clone, Default)]
pub(super) struct View {
    pub(super) place: Option<Arc<Place>>,
    /// The latest record, with this member's signs of life on the store where it was read.
    pub(super) record: Option<(Agreement, Liveness)>,
    /// When that read was sent.
    pub(super) read_at: Option<Instant>,
    /// When the last read was sent that found this member's generation running.
    pub(super) confirmed_at: Option<Instant>,
    /// The tag of the latest generation.
    pub(super) tag: Option<String>,
    /// Whether some members had finished when this one came.
    pub(super) came_late: Option<bool>,
    pub(super) outcome: Option<Outcome>,
    /// Why the last request failed, until one succeeds.
    pub(super) trouble: Option<Error>,
    pub(super) last_contact: Option<Instant>,
    /// The task has ended: with a departure, or with this failure.
    pub(super) stopped: Option<Result<()>>,
}

impl View {
    pub(super) fn agreement(&self) -> Option<&Agreement> {
        self.record.as_ref().map(|(agreement, _)| agreement)
    }

    /// The size of the generation that is running, if one is.
    pub(super) fn running(&self) -> Option<u32> {
        Some(self.agreement()?.running()?.size)
    }

    /// How many have answered the round.
    pub(super) fn waiting(&self) -> u32 {
        self.agreement().map_or(0, |agreement| agreement.waiting)
    }
}

#[derive(Default)]
pub(super) struct Mailbox {
    /// The member's id, once its task has begun.
    pub(super) id: OnceLock<String>,
    pub(super) wishes: watch::Sender<Wishes>,
    pub(super) view: watch::Sender<View>,
}

impl Mailbox {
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

pub(super) fn shortened(reason: &str) -> String {
    store_core::text::shortened(reason, LONGEST_REASON)
}
