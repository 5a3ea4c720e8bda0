//! A job as an outsider reads it from the store. As JSON, its fields are part of the product's interface.

#![allow(missing_docs)] // `docs/torchrun.md` has the fields.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use store_coord::supervised::{self, Outcome, Phase, Snapshot};
use store_core::{Error, ErrorKind, Result, Store};

use crate::dial::Offer;
use crate::policy::NAMESPACE;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Forming,
    Running,
    Succeeded,
    Failed,
    /// It was never closed, and no agent is left.
    Abandoned,
}

impl JobState {
    fn of(phase: &Phase) -> Self {
        match phase {
            Phase::Forming => Self::Forming,
            Phase::Running => Self::Running,
            Phase::Closed(Outcome::Succeeded) => Self::Succeeded,
            Phase::Closed(Outcome::Failed(_)) => Self::Failed,
            Phase::Abandoned => Self::Abandoned,
        }
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn is_alive(self) -> bool {
        matches!(self, Self::Forming | Self::Running)
    }
}

#[derive(Debug, Serialize)]
pub struct JobReport {
    pub id: String,
    pub state: JobState,
    /// Why it failed.
    pub failure: Option<String>,
    /// The latest attempt that formed, or 0.
    pub attempt: u64,
    pub min_nodes: u32,
    pub max_nodes: u32,
    /// Where the attempt's workers meet.
    pub server: Option<String>,
    pub nodes: Vec<NodeReport>,
    /// The hosts that have asked for the next attempt. Beside a running one, they are its spares.
    pub waiting: Vec<String>,
    pub endings: Vec<EndingReport>,
    /// A node that is alive has given a sign of life within so many seconds.
    pub sign_of_life_seconds: f64,
}

#[derive(Debug, Serialize)]
pub struct NodeReport {
    pub node: u32,
    pub host: String,
    /// The first and the last of its workers' ranks.
    pub ranks: Option<(u32, u32)>,
    pub is_alive: bool,
    pub has_finished: bool,
}

#[derive(Debug, Serialize)]
pub struct EndingReport {
    pub attempt: u64,
    pub cause: String,
}

/// What an agent adds to its seat.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Note {
    pub(crate) server: Option<String>,
    pub(crate) ranks: Option<(u32, u32)>,
    /// Spares find the attempt's line by node 0's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) offer: Option<Offer>,
}

/// What the keys of a job's workers start with, where they use the job's own store.
pub(crate) fn workers_prefix(id: &str) -> String {
    format!("{id}/attempt-")
}

/// The store's jobs, by id.
pub async fn job_states(store: &Arc<dyn Store>) -> Result<Vec<(String, JobState)>> {
    let phases = supervised::phases(store, NAMESPACE).await?.into_iter();
    Ok(phases
        .map(|(id, phase)| (id, JobState::of(&phase)))
        .collect())
}

/// Deletes what is left of a job that is not alive, so that its id is free. It says whether there was one.
pub async fn remove_job(store: &Arc<dyn Store>, id: &str) -> Result<bool> {
    let Some(report) = JobReport::read(store, id).await? else {
        return Ok(false);
    };
    if report.state.is_alive() {
        let message = format!("the job {id:?} still has agents; stop them first");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    if let Some(deletion) = store.as_prefix_deletion() {
        deletion.delete_prefix(&workers_prefix(id)).await?;
    }
    supervised::remove(&**store, &[NAMESPACE, id].concat()).await
}

impl JobReport {
    /// `None` if the store has no such job.
    pub async fn read(store: &Arc<dyn Store>, id: &str) -> Result<Option<Self>> {
        let snapshot = Snapshot::read(store, &[NAMESPACE, id].concat()).await?;
        Ok(snapshot.map(|snapshot| Self::of(id, snapshot)))
    }

    fn of(id: &str, snapshot: Snapshot) -> Self {
        let mut server = None;
        let nodes = (0..).zip(snapshot.seats).map(|(node, seat)| {
            let note = Note::deserialize(&seat.note).unwrap_or_default();
            server = server.take().or(note.server);
            NodeReport {
                node,
                host: seat.label.unwrap_or_else(|| "unknown".into()),
                ranks: note.ranks,
                is_alive: seat.is_alive,
                has_finished: seat.has_finished,
            }
        });
        let endings = snapshot.endings.into_iter();
        Self {
            id: id.to_owned(),
            state: JobState::of(&snapshot.phase),
            attempt: snapshot.generation,
            min_nodes: snapshot.sizes.0,
            max_nodes: snapshot.sizes.1,
            nodes: nodes.collect(),
            server,
            waiting: snapshot.waiting,
            endings: Vec::from_iter(
                endings.map(|(attempt, cause)| EndingReport { attempt, cause }),
            ),
            sign_of_life_seconds: snapshot.sign_interval.as_secs_f64(),
            failure: match snapshot.phase {
                Phase::Closed(Outcome::Failed(cause)) => Some(cause),
                _ => None,
            },
        }
    }

    /// The number of workers, as far as their nodes have told it.
    pub fn world_size(&self) -> u32 {
        let ranks = self.nodes.iter().filter_map(|node| node.ranks);
        ranks
            .map(|(_, last)| last.saturating_add(1))
            .max()
            .unwrap_or(0)
    }
}
