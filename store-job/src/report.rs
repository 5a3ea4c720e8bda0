//! A job as an outsider reads it from the store. As JSON, its fields are part of the product's interface.

#![allow(missing_docs)] // `docs/torchrun.md` has the fields.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use store_coord::supervised::{SeatSnapshot, SeatState, Snapshot};
use store_core::{Result, Store};

use crate::dial::Offer;
use crate::hang::Stall;
use crate::history::History;
use crate::jobs::{JobState, JobSummary, no_such_job};
use crate::policy::membership_name;
use crate::time::Time;

const ENDINGS_LISTED: usize = 8;

#[derive(Clone, Debug)]
pub struct JobReport {
    pub summary: JobSummary,
    pub min_nodes: u32,
    pub max_nodes: u32,
    /// Where the attempt's workers meet.
    pub server: Option<String>,
    pub(crate) offer: Option<Offer>,
    pub stall: Option<Stall>,
    /// Those of the latest attempt.
    pub nodes: Vec<NodeReport>,
    /// The hosts that have asked for the next attempt. Beside a running one, they are its spares.
    pub waiting: Vec<String>,
    /// Those of them that are no nodes of the latest attempt.
    pub newcomers: Vec<String>,
    pub drained: Vec<String>,
    /// Those that get a seat only as a last resort.
    pub bad_hosts: Vec<String>,
    pub history: History,
    /// A node that is alive has given a sign of life within so many seconds.
    pub sign_of_life_seconds: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct NodeReport {
    pub node: u32,
    pub host: String,
    /// The first and the last of its workers' ranks.
    pub ranks: Option<(u32, u32)>,
    pub state: NodeState,
    pub is_alive: bool,
    pub has_finished: bool,
}

/// What a node is doing. Those that need a look come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    /// It gives no sign of life, and has not been written off yet.
    Silent,
    /// The attempt has ended, and its workers have not.
    Stopping,
    /// It has left, or was written off.
    Gone,
    /// It waits for the next attempt.
    Ready,
    Running,
    Finished,
    /// It has no seat, and would take one.
    Spare,
    /// It has no seat, and gets one only as a last resort.
    Bad,
    /// It has no seat, and gets none.
    Drained,
}

impl NodeState {
    pub const ALL: [Self; 9] = [
        Self::Running,
        Self::Finished,
        Self::Ready,
        Self::Stopping,
        Self::Silent,
        Self::Gone,
        Self::Spare,
        Self::Bad,
        Self::Drained,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn of(seat: &SeatSnapshot, job: JobState) -> Self {
        match (seat.state, seat.is_alive) {
            (SeatState::Finished, _) => Self::Finished,
            (SeatState::Withdrawn, _) | (SeatState::Lost, false) => Self::Gone,
            (_, false) => Self::Silent,
            (SeatState::Joining, true) => Self::Ready,
            (_, true) if job == JobState::Running => Self::Running,
            (_, true) => Self::Stopping,
        }
    }
}

/// What an agent adds to its seat.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Note {
    pub(crate) server: Option<String>,
    pub(crate) ranks: Option<(u32, u32)>,
    /// Spares find the attempt's line by node 0's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) offer: Option<Offer>,
    /// Node 0's verdict, while it stands.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) stall: Option<Stall>,
}

/// What the keys of a job's workers start with, where they use the job's own store.
pub(crate) fn workers_prefix(id: &str) -> String {
    format!("{id}/attempt-")
}

impl JobReport {
    /// It fails, and lists the store's jobs, if there is no such job.
    pub async fn read(store: &Arc<dyn Store>, id: &str) -> Result<Self> {
        match Self::try_read(store, id).await? {
            Some(report) => Ok(report),
            None => Err(no_such_job(store, id).await),
        }
    }

    /// `None` if the store has no such job.
    pub async fn try_read(store: &Arc<dyn Store>, id: &str) -> Result<Option<Self>> {
        let Some(snapshot) = Snapshot::read(store, &membership_name(id)).await? else {
            return Ok(None);
        };
        let history = History::load(&**store, id).await?;
        Ok(Some(Self::of(id, snapshot, history.unwrap_or_default())))
    }

    fn of(id: &str, snapshot: Snapshot, mut history: History) -> Self {
        let summary = JobSummary::new(id.to_owned(), snapshot.summary);
        let first = snapshot
            .seats
            .first()
            .and_then(|seat| Note::deserialize(&seat.note).ok());
        let Note {
            server,
            offer,
            stall,
            ..
        } = first.unwrap_or_default();
        let nodes = (0..).zip(snapshot.seats).map(|(node, seat)| {
            let note = Note::deserialize(&seat.note).unwrap_or_default();
            NodeReport {
                node,
                state: NodeState::of(&seat, summary.state),
                host: seat.label.unwrap_or_else(|| "unknown".into()),
                ranks: note.ranks,
                is_alive: seat.is_alive,
                has_finished: seat.state == SeatState::Finished,
            }
        });
        // The record is a step ahead of the stored history. A dead job's nodes will say no more.
        let likely = summary
            .run
            .likely_entry()
            .filter(|_| !summary.state.is_alive());
        history.is_abandoned = summary.state == JobState::Abandoned;
        history.merge(summary.run.entries().chain(likely));
        Self {
            min_nodes: snapshot.sizes.0,
            max_nodes: snapshot.sizes.1,
            nodes: nodes.collect(),
            server,
            offer,
            stall: stall.filter(|_| summary.state == JobState::Running),
            waiting: snapshot.waiting,
            newcomers: snapshot.newcomers,
            drained: snapshot.barred,
            bad_hosts: summary.run.hosts.bad().map(str::to_owned).collect(),
            history,
            sign_of_life_seconds: snapshot.sign_interval.as_secs_f64(),
            summary,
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

    /// The host and the state of each node, and then of each agent that has no seat.
    pub fn agents(&self) -> impl Iterator<Item = (&str, NodeState)> {
        // Only beside nodes that are there is a newcomer a spare.
        let is_first = !self.nodes.iter().any(|node| node.is_alive);
        let unseated = self.newcomers.iter().map(move |host| match () {
            () if self.drained.contains(host) => (&**host, NodeState::Drained),
            () if self.bad_hosts.contains(host) => (&**host, NodeState::Bad),
            () if is_first => (&**host, NodeState::Ready),
            () => (&**host, NodeState::Spare),
        });
        self.nodes
            .iter()
            .map(|node| (&*node.host, node.state))
            .chain(unseated)
    }

    /// The number and the cause of the last few attempts of this launch that have ended.
    pub(crate) fn endings(&self) -> Vec<(u64, String)> {
        let history = self
            .history
            .of_launch(self.summary.began().unwrap_or_default());
        let endings = history
            .attempts()
            .iter()
            .filter_map(|entry| Some((entry.attempt, entry.cause.as_ref()?.to_string())));
        let mut endings = Vec::from_iter(endings);
        endings.split_off(endings.len().saturating_sub(ENDINGS_LISTED))
    }

    pub(crate) fn to_json(&self) -> Value {
        let endings = self
            .endings()
            .into_iter()
            .map(|(attempt, cause)| json!({"attempt": attempt, "cause": cause}));
        let (restarts, max_restarts) = self.summary.restarts();
        json!({
            "id": self.summary.id,
            "state": self.summary.state,
            "failure": self.summary.failure,
            "attempt": self.summary.attempt,
            "restarts": restarts,
            "max_restarts": max_restarts,
            "min_nodes": self.min_nodes,
            "max_nodes": self.max_nodes,
            "server": self.server,
            "stall": self.stall.as_ref().map(|stall| stall.to_json(Time::now())),
            "nodes": self.nodes,
            "waiting": self.waiting,
            "waiting_for": self.waiting_for(),
            "drained": self.drained,
            "bad_hosts": self.bad_hosts,
            "endings": Value::from_iter(endings),
            "sign_of_life_seconds": self.sign_of_life_seconds,
        })
    }
}

impl History {
    /// As the job's report has it. It needs no more of the job than the stored history.
    pub async fn read(store: &Arc<dyn Store>, id: &str) -> Result<Self> {
        if let Some(report) = JobReport::try_read(store, id).await? {
            return Ok(report.history);
        }
        match Self::load(&**store, id).await? {
            Some(history) => Ok(history),
            None => Err(no_such_job(store, id).await),
        }
    }
}
