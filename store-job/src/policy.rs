//! What makes a membership a job.

use std::time::Duration;

use serde_json::Value;
use store_coord::supervised::{Nouns, Policy, Review, Stage, Tally};
use store_core::text::escaped;

use crate::run::Run;
use crate::time::Time;

/// What the name of a job's membership starts with. The job's id follows.
pub(crate) const NAMESPACE: &str = "torchrun/";

pub(crate) fn membership_name(id: &str) -> String {
    [NAMESPACE, id].concat()
}

pub(crate) struct JobPolicy {
    /// Whether the job may run again after it has succeeded.
    pub(crate) is_repeatable: bool,
    /// For how long an agent that has fallen silent may still come back.
    pub(crate) memory: Duration,
}

impl Policy for JobPolicy {
    /// A job's ranks are its workers, so its members are called nodes.
    fn nouns(&self) -> Nouns {
        Nouns {
            member: "node",
            whole: "the job",
        }
    }

    fn members_of(&self, _: &str) -> String {
        "nodes".into()
    }

    /// Agents make few calls on an attempt's store, so they read the record for each, and nobody has to wait
    /// for them.
    fn record_validity(&self) -> Duration {
        Duration::ZERO
    }

    /// Ending an attempt that none can follow gains nothing, and the silent node may be back in a moment.
    fn ends_on_silence(&self, are_enough: bool) -> bool {
        are_enough
    }

    fn memory_of_outsiders(&self) -> Option<Duration> {
        Some(self.memory)
    }

    /// An operator that scales a job up gives its new nodes a greater maximum.
    fn takes_any_max(&self) -> bool {
        true
    }

    fn follow(&self, state: &Value, stage: &Stage<'_>) -> Value {
        let mut run = Run::from_state(state);
        run.follow(stage, Time::now());
        run.to_state()
    }

    fn review(&self, state: &Value, tally: &Tally<'_>) -> Review {
        Run::from_state(state).review(tally, Time::now())
    }

    fn is_closed_at_the_end(&self) -> bool {
        true
    }

    fn is_repeatable(&self) -> bool {
        self.is_repeatable
    }

    fn on_silence(&self, attempt: u64, cause: Option<&str>) {
        match cause.map(escaped) {
            Some(cause) => tracing::warn!(
                "{cause}; attempt {attempt} goes on, since too few nodes are there for another"
            ),
            None => tracing::warn!("all nodes of attempt {attempt} are heard again"),
        }
    }
}
