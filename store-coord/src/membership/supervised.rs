//! A membership under a [`Policy`] of its owner's, and what an outsider can read of one.
//!
//! `store-job` builds a training job on this. Like that crate, this module may change in any release.

use std::sync::Arc;
use std::time::Duration;

use store_core::Result;

pub use super::agreement::{Loss, Outcome};
use super::generation::Generation;
use super::handle::Membership;
use super::machine::Departure;
use super::machine::timers::record_interval;
use super::mailbox::{Mailbox, View, shortened};
pub use super::monitor::{MemberStatus, Monitor, News};
pub use super::outsider::{amend, remove};
pub use super::policy::{Nouns, Policy, Review, Stage, Statement, Tally};
pub use super::snapshot::{Phase, SeatSnapshot, SeatState, Snapshot, Summary, summaries};
pub use super::task::Reopen;

/// One member of a membership that its policy may close, and that outlasts its store's data.
#[derive(Debug)]
pub struct Supervised(Membership);

/// What sets one member apart from the others.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// Among members without a rank the lower comes first, and labels break ties.
    pub order: u32,
    /// The record keeps the tag of the latest generation's rank 0, also once it is closed.
    pub tag: String,
}

/// What a member says of one generation. Any task may use it, also during a join.
#[derive(Clone)]
pub struct Speaker {
    mailbox: Arc<Mailbox>,
    generation: u64,
}

impl std::fmt::Debug for Speaker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Speaker({})", self.generation)
    }
}

impl Speaker {
    /// Adds to the member's seat, for a [`Snapshot`].
    pub fn set_note(&self, note: serde_json::Value) {
        (self.mailbox.wishes).send_modify(|wishes| wishes.note = Some((self.generation, note)));
    }

    /// Sets what the member tells the policy with each answer, and when it finishes.
    pub fn set_statement(&self, statement: serde_json::Value) {
        (self.mailbox.wishes).send_modify(|wishes| wishes.statement = statement);
    }

    /// Tells the others that the process of the member `id` has ended, so that they do not wait for its `ttl`.
    pub fn report_death(&self, id: &str) {
        (self.mailbox.wishes).send_modify(|wishes| wishes.dead.push(id.to_owned()));
    }

    /// As [`Generation::abort`], without waiting. The policy gets the statement at once.
    pub fn abort(&self, reason: &str) {
        (self.mailbox.wishes)
            .send_modify(|wishes| wishes.abort = Some((self.generation, shortened(reason))));
    }
}

impl Supervised {
    /// Puts `namespace` before the name of `membership`, which must not have joined yet. Its joins then have
    /// no deadline.
    pub fn new(
        mut membership: Membership,
        namespace: &str,
        policy: Arc<dyn Policy>,
        profile: Profile,
        reopen: Reopen,
    ) -> Result<Self> {
        let settings = &mut membership.settings;
        settings.name.insert_str(0, namespace);
        (settings.timeout, settings.policy) = (Duration::MAX, policy);
        (settings.order, settings.tag) = (profile.order, profile.tag);
        // A member must be able to read the record a few times before its rank can be given away.
        settings.rejoin = settings.rejoin.max(4 * record_interval(settings.ttl));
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

    /// A view of what this member knows, which can be read during a join.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(&self.0)
    }

    /// A handle for the generation that this member was last given.
    pub fn speaker(&self) -> Speaker {
        Speaker {
            mailbox: Arc::clone(&self.0.mailbox),
            generation: self.0.given,
        }
    }

    /// Ends this member's generation for a `reason` that follows its name, as an orderly ending. The next
    /// generation waits until this member has left.
    pub fn give_notice(&self, reason: &str) {
        (self.0.mailbox.wishes).send_modify(|wishes| wishes.notice = Some(shortened(reason)));
    }

    /// Says that this member's work is done, and ends when the membership is closed.
    pub async fn finish(&self) {
        let mailbox = &self.0.mailbox;
        (mailbox.wishes)
            .send_if_modified(|wishes| !std::mem::replace(&mut wishes.has_finished, true));
        let is_over = |view: &View| view.stopped.is_some() || view.outcome.is_some();
        mailbox.until(|view| is_over(view).then_some(())).await;
    }

    /// Ends the generation for a `reason` that follows the member's name, and also closes the membership if it
    /// `has_failed`. After [`finish`](Self::finish), a member that has not failed just leaves.
    pub async fn leave(&mut self, reason: &str, has_failed: bool) -> Result<()> {
        let has_finished = self.0.mailbox.wishes.borrow().has_finished;
        let departure = match (has_finished, has_failed) {
            (_, true) => Departure::Fail(shortened(reason)),
            (true, false) => Departure::Leave,
            (false, false) => Departure::Quit(shortened(reason)),
        };
        let departed = self.0.depart(departure).await;
        // If the membership is closed, there is nothing to leave.
        let is_closed = self.0.mailbox.view.borrow().outcome.is_some();
        if is_closed { Ok(()) } else { departed }
    }
}
