//! What makes a membership a job.

use std::time::Duration;

use store_coord::supervised::{Nouns, Outcome, Policy, Tally};
use store_core::text::escaped;

/// What the name of a job's membership starts with. The job's id follows.
pub(crate) const NAMESPACE: &str = "torchrun/";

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

    fn conclude(&self, tally: &Tally<'_>) -> Option<Outcome> {
        let finished = tally.finished;
        match tally.cause {
            _ if finished == 0 => None,
            _ if finished == tally.size => Some(Outcome::Succeeded),
            // A rerun owes nothing to the nodes of a dead run.
            Some(cause) if tally.are_too_few && !tally.is_of_a_dead_run => {
                Some(Outcome::Failed(format!(
                    "{cause}; {finished} of its nodes have finished, so too few are left to restart"
                )))
            }
            _ => None,
        }
    }

    fn is_closed_at_the_end(&self) -> bool {
        true
    }

    fn is_repeatable(&self) -> bool {
        self.is_repeatable
    }

    fn on_ending(&self, attempt: u64, cause: &str) {
        tracing::warn!("attempt {attempt} of the job has ended: {}", escaped(cause));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_ends_when_all_have_finished_or_too_few_are_left() {
        for (finished, cause, are_too_few, is_of_a_dead_run, expected) in [
            (0, None, false, false, "None"),
            (0, Some("node 1 left"), true, false, "None"),
            (2, None, true, false, "None"),
            (
                3,
                Some("all its members have left"),
                true,
                false,
                "Some(Succeeded)",
            ),
            (2, Some("node 1 left"), false, false, "None"),
            (2, Some("node 1 left"), true, true, "None"),
            (
                2,
                Some("node 1 left"),
                true,
                false,
                "Some(Failed(\"node 1 left; 2 of its nodes",
            ),
        ] {
            let tally = Tally {
                size: 3,
                finished,
                cause,
                are_too_few,
                is_of_a_dead_run,
            };
            let outcome = JobPolicy {
                is_repeatable: false,
                memory: Duration::ZERO,
            }
            .conclude(&tally);
            assert!(
                format!("{outcome:?}").starts_with(expected),
                "{tally:?}: {outcome:?}"
            );
        }
    }
}
