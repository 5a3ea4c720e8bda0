//! A store's jobs: listing, choosing and removing them.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use store_coord::supervised::{self, Outcome, Phase, Summary};
use store_core::{Error, ErrorKind, KeyDeletion, Result, Store, StoreExt};

use crate::cause::CauseKind;
use crate::history::history_key;
use crate::policy::{NAMESPACE, membership_name};
use crate::render::{shown, some_of};
use crate::report::workers_prefix;
use crate::run::Run;
use crate::time::Time;

/// How far a job has come.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    /// It has agents, and no attempt runs.
    Forming,
    /// An attempt runs.
    Running,
    /// All workers of its last attempt have succeeded.
    Succeeded,
    /// It has failed.
    Failed,
    /// It was never closed, and no agent is left.
    Abandoned,
}

impl JobState {
    /// Every state.
    pub const ALL: [Self; 5] = [
        Self::Forming,
        Self::Running,
        Self::Succeeded,
        Self::Failed,
        Self::Abandoned,
    ];

    /// As JSON has it.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Whether the job has agents.
    pub fn is_alive(self) -> bool {
        matches!(self, Self::Forming | Self::Running)
    }
}

/// What a job's record says of its latest launch.
#[derive(Clone, Debug)]
pub struct JobSummary {
    /// Its `--rdzv-id`.
    pub id: String,
    /// How far it has come.
    pub state: JobState,
    /// Why it failed.
    pub failure: Option<String>,
    /// The latest attempt that formed, or 0.
    pub attempt: u64,
    pub(crate) run: Run,
}

impl JobSummary {
    pub(crate) fn new(id: String, summary: Summary) -> Self {
        let (state, failure) = match summary.phase {
            Phase::Forming => (JobState::Forming, None),
            Phase::Running => (JobState::Running, None),
            Phase::Closed(Outcome::Succeeded) => (JobState::Succeeded, None),
            Phase::Closed(Outcome::Failed(cause)) => (JobState::Failed, Some(cause)),
            Phase::Abandoned => (JobState::Abandoned, None),
        };
        Self {
            id,
            state,
            failure,
            attempt: summary.generation,
            run: Run::from_state(&summary.state),
        }
    }

    /// Sorts the living jobs first, and among equals the latest.
    pub fn relevance(&self) -> (bool, Reverse<Option<Time>>) {
        (!self.state.is_alive(), Reverse(self.began()))
    }

    /// When its first agent came.
    pub fn began(&self) -> Option<Time> {
        self.run.launched
    }

    /// When it ended. Of an abandoned job, that is known only if its agents were stopped in good order.
    pub fn ended(&self) -> Option<Time> {
        let last = self
            .last_attempt_ended()
            .filter(|_| self.state == JobState::Abandoned);
        self.run.ended.or(last)
    }

    fn last_attempt_ended(&self) -> Option<Time> {
        self.run.current.as_ref()?.ended
    }

    /// How many restarts it has used, and how many it may.
    pub fn restarts(&self) -> (u32, Option<u32>) {
        (self.run.restarts, self.run.max_restarts)
    }

    /// How many of its attempts have ended for this kind of cause.
    pub fn attempts_ended_by(&self, kind: CauseKind) -> u64 {
        self.run.causes.get(&kind).copied().unwrap_or(0)
    }

    /// The time from each attempt's end, or a lost node's last sign of life, to the next attempt or `now`.
    pub fn time_lost(&self, now: Time) -> Duration {
        // Silence in a running attempt may pass, and a counter must not fall.
        let since = self
            .run
            .idle_since()
            .filter(|_| self.state != JobState::Running);
        let until = if self.state.is_alive() {
            Some(now)
        } else {
            self.ended()
        };
        let last = since.zip(until).map(|(since, until)| until.since(since));
        Duration::from_millis(self.run.lost_ms).saturating_add(last.unwrap_or_default())
    }

    /// As `rankstore jobs --json` shows it.
    pub fn to_json(&self) -> Value {
        let [began, ended] =
            [self.began(), self.ended()].map(|time| time.map(|time| time.to_string()));
        json!({"id": self.id, "state": self.state, "began": began, "ended": ended, "attempts": self.attempt})
    }
}

/// The store's jobs, by id.
pub async fn list_jobs(store: &Arc<dyn Store>) -> Result<Vec<JobSummary>> {
    let summaries = supervised::summaries(store, NAMESPACE).await?.into_iter();
    Ok(summaries
        .map(|(id, summary)| JobSummary::new(id, summary))
        .collect())
}

fn ids_of(jobs: &[JobSummary]) -> String {
    some_of(
        jobs.iter().map(|job| format!("\"{}\"", shown(&job.id))),
        jobs.len(),
    )
}

/// The error for an `id` that the store does not have. It lists those that it has.
pub async fn no_such_job(store: &Arc<dyn Store>, id: &str) -> Error {
    let known = match list_jobs(store).await {
        Ok(jobs) if jobs.is_empty() => "; the store has none".into(),
        Ok(jobs) => format!("; the store has {}", ids_of(&jobs)),
        Err(_) => String::new(),
    };
    let message = format!("there is no job \"{}\"{known}", shown(id));
    Error::new(ErrorKind::InvalidArgument, message).with_store(store.info().url())
}

/// The id of the store's only job, or of its only living one. It fails if there are several.
pub async fn only_job(store: &Arc<dyn Store>) -> Result<Option<String>> {
    let mut jobs = list_jobs(store).await?;
    let living = Vec::from_iter(jobs.iter().filter(|job| job.state.is_alive()));
    match (&living[..], &jobs[..]) {
        ([only], _) => Ok(Some(only.id.clone())),
        (_, [] | [_]) => Ok(jobs.pop().map(|only| only.id)),
        _ => {
            jobs.sort_by_key(JobSummary::relevance);
            let message = format!(
                "the store has {} jobs: {}; choose one with --job",
                jobs.len(),
                ids_of(&jobs)
            );
            Err(Error::new(ErrorKind::InvalidArgument, message))
        }
    }
}

/// Deletes what is left of a job that is not alive, so that its id is free. It says whether there was one.
pub async fn remove_job(store: &Arc<dyn Store>, id: &str) -> Result<bool> {
    let snapshot = supervised::Snapshot::read(store, &membership_name(id)).await?;
    if snapshot.is_some_and(|snapshot| {
        JobSummary::new(id.into(), snapshot.summary)
            .state
            .is_alive()
    }) {
        let message = format!(
            "the job \"{}\" still has agents; stop them first",
            shown(id)
        );
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    let had_history = store
        .capability::<dyn KeyDeletion>()?
        .delete_key(&history_key(id))
        .await?;
    let had_record = supervised::remove(&**store, &membership_name(id)).await?;
    if let Some(deletion) = store.as_prefix_deletion().filter(|_| had_record) {
        deletion.delete_prefix(&workers_prefix(id)).await?;
    }
    Ok(had_record || had_history)
}
