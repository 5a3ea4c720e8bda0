use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use store_core::{Error, ErrorKind, Result, Store, StoreExt};

use super::agreement::Seat;
use super::mailbox::{Mailbox, Place, shortened};
use crate::deadlines::{within, writing_within};

/// An agreed list of members, which lasts until one is lost, aborts it or joins again.
#[derive(Clone)]
pub struct Generation {
    pub(super) place: Arc<Place>,
    pub(super) mailbox: Arc<Mailbox>,
}

impl Generation {
    /// It starts at 1 and grows. No two lists have the same.
    pub fn number(&self) -> u64 {
        self.place.number
    }

    /// This member's place in the list, from 0.
    pub fn rank(&self) -> u32 {
        self.place.rank
    }

    /// The number of members.
    pub fn size(&self) -> u32 {
        self.place.size
    }

    /// A namespace of this generation's own, which starts empty and is deleted when the next has formed
    /// or all have left.
    /// Once the generation ends, every call on it, pending or later, fails as [`Aborted`](ErrorKind::Aborted).
    pub fn store(&self) -> Arc<dyn Store> {
        Arc::clone(&self.place.store) as _
    }

    /// The members' labels, by rank.
    pub async fn members(&self) -> Result<Vec<String>> {
        let Place {
            base, list, size, ..
        } = &*self.place;
        let keys = list.seats(*size);
        let seats = tokio::select! {
            biased;
            cause = self.ended() => return Err(cause),
            seats = within(&**base, self.timeout(), base.try_multi_get(&keys)) => Seat::parse_all(&seats?)?,
        };
        let labels: Option<_> = seats.into_iter().map(|seat| Some(seat?.label)).collect();
        let gone = || format!("generation {} has ended: its list is gone", self.number());
        labels.ok_or_else(|| Error::new(ErrorKind::Aborted, gone()))
    }

    /// How many others wait to join, as of about a second ago. They get in when any member joins again.
    pub fn waiting(&self) -> u32 {
        self.mailbox.view.borrow().waiting()
    }

    /// Ends when the generation has, and gives the error with which calls on its store now fail.
    pub async fn ended(&self) -> Error {
        let mut ended = self.place.ended.subscribe();
        loop {
            if let Some(cause) = ended.borrow_and_update().clone() {
                return cause;
            }
            // It cannot fail, since we have the sender.
            let _ = ended.changed().await;
        }
    }

    /// Ends the generation for all. They see this member's name and the `reason`, unless it had ended before.
    pub async fn abort(&self, reason: &str) -> Result<()> {
        self.mailbox.wishes.send_if_modified(|wishes| {
            let is_first =
                (wishes.abort.as_ref()).is_none_or(|(number, _)| *number < self.number());
            if is_first {
                wishes.abort = Some((self.number(), shortened(reason)));
            }
            is_first
        });
        let ending = async {
            self.ended().await;
            Ok(())
        };
        writing_within(&*self.place.base, self.timeout(), ending).await
    }

    fn timeout(&self) -> Duration {
        self.place.base.info().timeout()
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Generation({}, rank {} of {})",
            self.number(),
            self.rank(),
            self.size()
        )
    }
}
