//! A membership under a [`Policy`] of its owner's, and what an outsider can read of one.
//!
//! `store-job` builds a training job on this. Like that crate, this module may change in any release.

use std::sync::Arc;
use std::time::Duration;

use store_core::{Result, Store};

pub use super::agreement::Outcome;
use super::generation::Generation;
use super::handle::Membership;
use super::machine::Departure;
use super::mailbox::shortened;
pub use super::policy::{Nouns, Policy, Tally};
pub use super::snapshot::{Phase, SeatSnapshot, Snapshot, phases, remove};
pub use super::task::Reopen;

/// One member of a membership that its policy may close, and that outlasts its store's data.
#[derive(Debug)]
pub struct Supervised(Membership);

/// What a member knows now. Finding it out asks the store nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemberStatus {
    /// The size of this member's latest generation, and whether that still runs.
    pub own_generation: Option<(u32, bool)>,
    /// The size of the generation that is running, if one is.
    pub running: Option<u32>,
    /// The greatest size.
    pub max_size: u32,
    /// How many members wait for the next generation.
    pub waiting: u32,
    /// How many members of the latest generation have finished.
    pub finished: u32,
    /// Whether this member found the membership open.
    pub has_taken_part: bool,
    /// Whether other members had finished when this one came.
    pub came_late: bool,
    /// How the membership was closed, if it was.
    pub outcome: Option<Outcome>,
    /// For how long the store has not answered.
    pub out_of_touch: Duration,
}

impl Supervised {
    /// Puts `namespace` before the name of `membership`, which must not have joined yet. Its joins then have
    /// no deadline.
    pub fn new(
        mut membership: Membership,
        namespace: &str,
        policy: Arc<dyn Policy>,
        reopen: Reopen,
    ) -> Result<Self> {
        let settings = &mut membership.settings;
        settings.name.insert_str(0, namespace);
        (settings.timeout, settings.policy) = (Duration::MAX, policy);
        settings.check(&*membership.store)?;
        membership.reopen = Some(reopen);
        Ok(Self(membership))
    }

    /// As [`Membership::join`].
    pub async fn join(&mut self) -> Result<Generation> {
        self.0.join().await
    }

    /// What a join is waiting for, for people to read.
    pub async fn progress(&self) -> String {
        self.0.progress().await
    }

    /// What this member knows now.
    pub fn status(&self) -> MemberStatus {
        let view = self.0.mailbox.view.borrow();
        MemberStatus {
            own_generation: view
                .place
                .as_ref()
                .map(|place| (place.size, place.is_live())),
            running: view.running(),
            max_size: self.0.settings.max,
            waiting: view.waiting(),
            finished: view.agreement().map_or(0, |agreement| agreement.finished),
            has_taken_part: view.record.is_some(),
            came_late: view.came_late == Some(true),
            outcome: view.outcome.clone(),
            out_of_touch: view
                .last_contact
                .map_or(Duration::ZERO, |last| last.elapsed()),
        }
    }

    /// The handle that this member uses now.
    pub fn store(&self) -> Arc<dyn Store> {
        let view = self.0.mailbox.view.borrow();
        Arc::clone(
            view.record
                .as_ref()
                .map_or(&self.0.store, |(_, store)| store),
        )
    }

    /// Adds to this member's seat in the generation that it was last given, for a [`Snapshot`].
    pub fn set_note(&self, note: serde_json::Value) {
        (self.0.mailbox.wishes).send_modify(|wishes| wishes.note = Some((self.0.given, note)));
    }

    /// Says that this member's work is done, and ends when its generation does.
    pub async fn finish(&self) {
        let mailbox = Arc::clone(&self.0.mailbox);
        mailbox
            .wishes
            .send_modify(|wishes| wishes.has_finished = true);
        let place = mailbox.view.borrow().place.clone();
        if let Some(place) = place {
            Generation { place, mailbox }.ended().await;
        }
    }

    /// After [`finish`](Self::finish), this just leaves. Before, it ends the generation for a `reason` that
    /// follows the member's name, and also closes the membership if it `has_failed`.
    pub async fn leave(&mut self, reason: &str, has_failed: bool) -> Result<()> {
        let has_finished = self.0.mailbox.wishes.borrow().has_finished;
        let departure = match (has_finished, has_failed) {
            (true, _) => Departure::Leave,
            (false, true) => Departure::Fail(shortened(reason)),
            (false, false) => Departure::Quit(shortened(reason)),
        };
        let departed = self.0.depart(departure).await;
        // If the membership is closed, there is nothing to leave.
        self.status().outcome.map_or(departed, |_| Ok(()))
    }
}
