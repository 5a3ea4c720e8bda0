//! The agents of a torchrun job, as a membership that outlasts its store's data and is closed at the end.

use std::sync::Arc;
use std::time::Duration;

use store_core::{Result, Store};

use super::generation::Generation;
use super::handle::Membership;
use super::record::Outcome;
use super::settings::{JobSettings, Reopen};
use super::state::{Departure, shortened};

/// What the name of a job's membership starts with.
pub(super) const JOBS: &str = "torchrun/";

/// One agent's part in a job.
#[derive(Debug)]
pub struct Job(Membership);

impl Job {
    /// `membership` is named by the job's id. Unless it `is_repeatable`, a job that has succeeded is refused.
    pub fn new(mut membership: Membership, reopen: Reopen, is_repeatable: bool) -> Result<Self> {
        let settings = &mut membership.settings;
        settings.name.insert_str(0, JOBS);
        (settings.timeout, settings.job) = (
            Duration::MAX,
            Some(JobSettings {
                reopen,
                is_repeatable,
            }),
        );
        settings.check(&*membership.store)?;
        Ok(Self(membership))
    }

    /// As [`Membership::join`], with no deadline.
    pub async fn join(&mut self) -> Result<Generation> {
        self.0.join().await
    }

    /// What a join is waiting for.
    pub async fn progress(&self) -> String {
        self.0.progress().await
    }

    /// The size of the attempt that is running, if one is.
    pub fn running(&self) -> Option<u32> {
        self.0.shared.view.borrow().running
    }

    /// Whether this agent's workers should stop for another attempt. It asks the store nothing.
    pub fn should_restart(&self) -> bool {
        let view = self.0.shared.view.borrow();
        view.place.as_ref().is_some_and(|place| {
            let can_grow =
                place.size < self.0.settings.max && view.waiting > 0 && view.finished == 0;
            !place.is_live() || can_grow
        })
    }

    /// For how long the store has not answered.
    pub fn out_of_touch(&self) -> Duration {
        self.0
            .shared
            .view
            .borrow()
            .last_contact
            .map_or(Duration::ZERO, |last| last.elapsed())
    }

    /// How the job has ended, if it has.
    pub fn outcome(&self) -> Option<Outcome> {
        self.0.shared.view.borrow().outcome.clone()
    }

    /// Whether it found the job open, as a member or a spare.
    pub fn has_taken_part(&self) -> bool {
        self.0.shared.view.borrow().log.is_some()
    }

    /// Whether other nodes had finished when this one came.
    pub fn came_late(&self) -> bool {
        self.0.shared.view.borrow().came_late == Some(true)
    }

    /// The handle that it uses now.
    pub fn store(&self) -> Arc<dyn Store> {
        let view = self.0.shared.view.borrow();
        Arc::clone(view.log.as_ref().map_or(&self.0.store, |(store, ..)| store))
    }

    /// Says more of this node in the current attempt, for its status.
    pub fn set_note(&self, note: serde_json::Value) {
        self.0
            .shared
            .requests
            .send_modify(|requests| requests.note = Some((self.0.given, note)));
    }

    /// Says that this node's workers are done, and ends when the attempt does.
    pub async fn finish(&self) {
        self.0
            .shared
            .requests
            .send_modify(|requests| requests.has_finished = true);
        let place = self.0.shared.view.borrow().place.clone();
        if let Some(place) = place {
            Generation {
                place,
                shared: Arc::clone(&self.0.shared),
            }
            .ended()
            .await;
        }
    }

    /// After [`finish`](Self::finish) it just leaves. Before, it `ends_job` as failed, or only the attempt.
    pub async fn leave(&mut self, deed: &str, ends_job: bool) -> Result<()> {
        let has_finished = self.0.shared.requests.borrow().has_finished;
        let departure = match (has_finished, ends_job) {
            (true, _) => Departure::Leave,
            (false, true) => Departure::Fail(shortened(deed)),
            (false, false) => Departure::Quit(shortened(deed)),
        };
        let departed = self.0.depart(departure).await;
        // If the job has ended, there is nothing to leave.
        self.outcome().map_or(departed, |_| Ok(()))
    }
}
