//! Keeps a member from using its generation's store once that may have been deleted.
//!
//! An answer counts if the record is found to name the generation after it came, or was found to a moment
//! before. Whoever replaces or deletes a generation that a member may still use waits for that moment to pass.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use store_core::backend::Fence;
use store_core::{Error, Result, Store, async_trait};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::agreement::{Agreement, Formed};
use super::keys::Keys;
use super::machine::has_left;
use super::mailbox::{Mailbox, Place};
use crate::keys::read_json;

/// Between looks at a record that the store has lost.
const PAUSE: Duration = Duration::from_millis(50);

pub(super) struct GenerationFence {
    pub(super) place: Weak<Place>,
    pub(super) mailbox: Weak<Mailbox>,
    pub(super) base: Arc<dyn Store>,
    pub(super) keys: Keys,
    /// The record in which the member found the generation.
    pub(super) record: Agreement,
    pub(super) formed: Formed,
    /// See [`Policy::record_validity`](super::policy::Policy::record_validity).
    pub(super) validity: Duration,
    /// When the last read that found it running was sent. The wall clock also runs while a machine is suspended.
    pub(super) confirmed: watch::Sender<Option<(Instant, SystemTime)>>,
}

impl GenerationFence {
    fn is_confirmed(&self) -> bool {
        self.confirmed
            .borrow()
            .is_some_and(|(sent, by_wall_clock)| {
                let elapsed = by_wall_clock.elapsed().unwrap_or(Duration::MAX);
                sent.elapsed().max(elapsed) < self.validity
            })
    }

    /// Why the generation has ended, if `found` shows that it has.
    fn cause_in(&self, found: &Agreement) -> Option<Error> {
        let (number, run) = (self.formed.number, self.record.run);
        let is_over =
            (found.run, found.number()) > (run, number) || found.ending_of(number).is_some();
        (found.origin == self.record.origin && found.run >= run && is_over)
            .then(|| found.cause_of(number))
    }
}

#[async_trait]
impl Fence for GenerationFence {
    async fn check(&self) -> Result<()> {
        let mut is_last_read = self.validity.is_zero();
        while !self.is_confirmed() {
            let sent = (Instant::now(), SystemTime::now());
            let found: Option<Agreement> = read_json(&*self.base, &self.keys.record).await?;
            if found.as_ref().and_then(Agreement::running) == Some(&self.formed) {
                self.confirmed.send_replace(Some(sent));
                // A read that took long, as across a freeze, is repeated. Only once, since the store may just be slow.
                match std::mem::replace(&mut is_last_read, true) {
                    true => return Ok(()),
                    false => continue,
                }
            }
            let (Some(place), Some(mailbox)) = (self.place.upgrade(), self.mailbox.upgrade())
            else {
                return Err(has_left());
            };
            // This wakes the task, which also restores a record that the store has lost.
            mailbox.wishes.send_modify(|_| {});
            if let Some(cause) = found.and_then(|found| self.cause_in(&found)) {
                place.end(&cause);
                return Err(cause);
            }
            sleep(PAUSE).await;
        }
        Ok(())
    }
}

impl fmt::Debug for GenerationFence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GenerationFence({})", self.formed.number)
    }
}
