//! Joins what the store says of a job with what its workers' server says of their waits.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use store_core::{Error, ErrorKind, KeyListing, Registry, Result, Store, StoreExt, StoreUrl};
use store_tcp::status::Status;

use crate::jobs::{JobState, only_job};
use crate::report::{JobReport, workers_prefix};

/// Node 0 may be the one that is lost.
const WORKER_SERVER_TIMEOUT: Duration = Duration::from_secs(2);

/// A job's report, with whom its workers are waiting for. It displays as one screen of text.
#[derive(Debug)]
pub struct Diagnosis {
    /// What the job's store says.
    pub report: JobReport,
    /// The ranks that others wait for.
    pub awaited: BTreeSet<u32>,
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
        Ok(diagnosis)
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
        let url = format!("tcp://{address}").parse::<StoreUrl>()?;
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
        match &self.workers {
            Some(Ok(status)) => job["server_status"] = json!(status),
            Some(Err(error)) => job["server_error"] = json!(error.to_string()),
            None => {}
        }
        job
    }
}
