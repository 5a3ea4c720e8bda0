//! Joins what the store says of a job with what its workers' server and its agents say of the workers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use store_core::backend::Deadline;
use store_core::{Error, ErrorKind, KeyListing, Registry, Result, Store, StoreExt, StoreUrl};
use store_tcp::status::Status;

use crate::hang::SlowRank;
use crate::hang::exchange::{Exchange, Message, Roster};
use crate::hang::pace::slow_ranks;
use crate::hang::snapshot::Snapshot;
use crate::hang::waits::Ranks;
use crate::jobs::{JobState, only_job};
use crate::report::{JobReport, NodeState, workers_prefix};

/// Node 0 may be the one that is lost.
const WORKER_SERVER_TIMEOUT: Duration = Duration::from_secs(2);
const TIME_FOR_AGENTS: Duration = Duration::from_secs(2);

/// A job's report, with whom its workers are waiting for. It displays as one screen of text.
#[derive(Debug)]
pub struct Diagnosis {
    /// What the job's store says.
    pub report: JobReport,
    /// The ranks that others wait for.
    pub awaited: BTreeSet<u32>,
    /// Those that steadily come last, the slowest first.
    pub slow: Vec<SlowRank>,
    /// The status of the workers' server, if there is one.
    pub workers: Option<Result<Status>>,
}

/// The job whose status to show if none is named. If there is `no_status` of a server to show instead, it fails
/// without one.
pub async fn choose_job(
    store: &Arc<dyn Store>,
    no_status: Option<&Error>,
) -> Result<Option<String>> {
    let only = match no_status {
        Some(error) if error.kind() != ErrorKind::Unsupported => return Err(error.clone()),
        _ if store.as_key_listing().is_none() => Ok(None),
        _ => only_job(store).await,
    };
    match (only, no_status) {
        (Err(several), None) if several.kind() == ErrorKind::InvalidArgument => {
            tracing::info!("{several}");
            Ok(None)
        }
        (Ok(None), Some(error)) => {
            Err(Error::new(error.kind(), "no torchrun job is there").with_source(error.clone()))
        }
        (only, _) => only,
    }
}

impl Diagnosis {
    /// `server` is the status of `store` itself, if that has one.
    pub async fn read(
        registry: &Registry,
        store: &Arc<dyn Store>,
        id: &str,
        server: Option<&Status>,
    ) -> Result<Self> {
        let report = JobReport::read(store, id).await?;
        let mut diagnosis = Self {
            report,
            awaited: BTreeSet::new(),
            slow: Vec::new(),
            workers: None,
        };
        if diagnosis.report.summary.state != JobState::Running {
            return Ok(diagnosis);
        }
        if let Some(server) = server {
            diagnosis.note_absent(server, &workers_prefix(id));
        }
        if let Some(address) = diagnosis.report.server.clone() {
            diagnosis.workers = Some(diagnosis.ask_workers_server(registry, &address).await);
        }
        if diagnosis.report.stall.is_none() {
            let asked = Deadline::after(2 * TIME_FOR_AGENTS)
                .run(diagnosis.ask_agents(store))
                .await;
            if let Err(error) = asked.unwrap_or_else(|| Err("no answer".into())) {
                tracing::debug!("the agents were not asked about their workers: {error}");
            }
        }
        Ok(diagnosis)
    }

    async fn ask_agents(&mut self, store: &Arc<dyn Store>) -> Result<(), String> {
        let size = self.report.world_size();
        let nodes = self
            .report
            .nodes
            .iter()
            .filter(|node| node.ranks.is_some() && node.state == NodeState::Running);
        let nodes = Vec::from_iter(nodes.map(|node| node.node));
        let is_starting = match &self.workers {
            _ if nodes.is_empty() => return Ok(()),
            Some(Ok(status)) => status.waiting_clients > 0 || status.ranks_joined < size.into(),
            // With TLS, or from behind a firewall, the workers' server says nothing.
            _ if self
                .report
                .offer
                .as_ref()
                .is_some_and(|offer| offer.line.is_none()) =>
            {
                true
            }
            _ => return Ok(()),
        };
        let exchange = Exchange::reach(store, &self.report).await?;
        let starting = async {
            match is_starting {
                true => exchange
                    .ask(&Message::Starts, &nodes, TIME_FOR_AGENTS)
                    .await
                    .map(|starts| starts.items),
                false => Ok(Vec::new()),
            }
        };
        let pacing = exchange.ask(&Message::Paces, &nodes, TIME_FOR_AGENTS);
        let (starts, paces) =
            tokio::try_join!(starting, pacing).map_err(|error| error.to_string())?;
        self.slow = slow_ranks(&paces.items);
        self.note_late(starts);
        Ok(())
    }

    /// NCCL's ranks wait for each other where the server cannot see it, and a stock client does not say its rank.
    fn note_late(&mut self, starts: Vec<(Snapshot, Option<bool>)>) {
        if starts
            .iter()
            .any(|(_, has_connected)| *has_connected == Some(true))
        {
            let unconnected = (starts.iter()).filter(|(seen, has_connected)| {
                *has_connected == Some(false) && seen.groups.is_empty()
            });
            self.awaited.extend(unconnected.map(|(seen, _)| seen.rank));
        }
        let snapshots = Vec::from_iter(starts.into_iter().map(|(snapshot, _)| snapshot));
        (self.awaited).extend(
            Ranks::new(&snapshots, self.report.world_size(), Duration::ZERO).late_for_a_group(),
        );
    }

    /// Our own clients say which rank they are. Where some wait for a key with `part` in it, the rest are absent.
    fn note_absent(&mut self, server: &Status, part: &str) {
        let groups = server
            .awaited
            .iter()
            .filter(|group| group.pattern.contains(part));
        let waiting = Vec::from_iter(groups.flat_map(|group| group.waiters.who.ranks.runs()));
        if !waiting.is_empty() {
            let is_absent =
                |rank: &u32| !waiting.iter().any(|ranks| ranks.contains(&(*rank).into()));
            self.awaited
                .extend((0..self.report.world_size()).filter(is_absent));
        }
    }

    async fn ask_workers_server(&mut self, registry: &Registry, address: &str) -> Result<Status> {
        let mut url = format!("tcp://{address}").parse::<StoreUrl>()?;
        if let Some(offer) = self.report.offer.as_ref().filter(|offer| offer.is_guarded) {
            url = url.with_password(&offer.secret.0);
        }
        let server = registry
            .open_url(url.into_visitor().with_timeout(WORKER_SERVER_TIMEOUT))
            .await?;
        let status = Status::of(&*server).await?;
        self.note_absent(&status, "");
        // In gloo's default group, each rank stores its address under its own number.
        let keys = status
            .awaited
            .iter()
            .filter_map(|group| group.keys.first()?.key.rsplit_once('/'));
        for (addresses, _) in keys.filter(|(start, _)| {
            start
                .trim_start_matches("default_pg/")
                .starts_with("0//cpu//")
        }) {
            let stored = server
                .capability::<dyn KeyListing>()?
                .list_keys(&format!("{addresses}/"))
                .await?;
            let present = BTreeSet::<u32>::from_iter(
                stored
                    .iter()
                    .filter_map(|key| key.rsplit('/').next()?.parse().ok()),
            );
            self.awaited
                .extend((0..self.report.world_size()).filter(|rank| !present.contains(rank)));
        }
        server.close().await.map(|()| status)
    }

    /// As `rankstore status --json` shows it.
    pub fn to_json(&self) -> Value {
        let mut job = self.report.to_json();
        job["awaited_ranks"] = json!(self.awaited);
        let roster = Roster::of(&self.report);
        job["slow_ranks"] = self.slow.iter().map(|slow| slow.rank).collect();
        let lateness = self.slow.iter().map(|slow| {
            let mut lateness = json!(slow);
            lateness["host"] = roster.host_of(slow.rank).into();
            lateness
        });
        job["lateness"] = lateness.collect();
        match &self.workers {
            Some(Ok(status)) => job["server_status"] = json!(status),
            Some(Err(error)) => job["server_error"] = json!(error.to_string()),
            None => {}
        }
        job
    }
}
