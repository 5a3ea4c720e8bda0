//! A job as an outsider reads it from the store. As JSON, its fields are part of the product's interface.

#![allow(missing_docs)] // `docs/torchrun.md` has the fields.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use store_core::{KeyDeletion, KeyListing, Result, Store, StoreExt};

use super::job::JOBS;
use super::keys::{Keys, RECORDS};
use super::log::{Log, Says};
use super::record::{Ending, Outcome, Record, read_seats};
use super::tidying::delete_under;
use crate::encoding::from_json;
use crate::errors::invalid;
use crate::keys::read_json;
use crate::parts::Liveness;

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
    /// The latest that formed, or 0.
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
#[derive(Default, Deserialize)]
struct Note {
    server: Option<String>,
    ranks: Option<(u32, u32)>,
}

fn liveness(store: &Arc<dyn Store>, id: &str, record: &Record) -> Liveness {
    Liveness::new(
        Arc::clone(store),
        Keys::new(&[JOBS, id].concat()).alive(),
        Duration::from_millis(record.terms.ttl_ms),
    )
}

/// Within how long a living agent shows that it is.
fn sign_interval(liveness: &Liveness) -> Duration {
    match liveness.store.as_leasing() {
        Some(_) => liveness.lease_ttl(),
        None => liveness.ttl / 2,
    }
}

/// Without leases, it must watch the agents' keys until all have changed.
async fn are_alive(liveness: &Liveness, members: &[&str]) -> Result<Vec<bool>> {
    let (first, started) = (liveness.read(members).await?, tokio::time::Instant::now());
    if liveness.store.as_leasing().is_some() {
        return Ok(first.iter().map(Option::is_some).collect());
    }
    loop {
        tokio::time::sleep(sign_interval(liveness) / 10).await;
        let now = liveness.read(members).await?;
        let alive = Vec::from_iter(
            first
                .iter()
                .zip(now)
                .map(|(first, now)| now.is_some() && now != *first),
        );
        if !alive.contains(&false) || started.elapsed() > sign_interval(liveness) {
            return Ok(alive);
        }
    }
}

fn state(record: &Record, is_anyone_alive: bool) -> JobState {
    match &record.outcome {
        Some(Outcome::Succeeded) => JobState::Succeeded,
        Some(Outcome::Failed(_)) => JobState::Failed,
        None if !is_anyone_alive => JobState::Abandoned,
        None if record.running().is_some() => JobState::Running,
        None => JobState::Forming,
    }
}

/// The store's jobs, by id.
pub async fn job_states(store: &Arc<dyn Store>) -> Result<Vec<(String, JobState)>> {
    let prefix = [RECORDS, JOBS].concat();
    let keys = store
        .capability::<dyn KeyListing>()?
        .list_keys(&prefix)
        .await?;
    let records = keys.iter().zip(store.try_multi_get(&keys).await?);
    let states = records
        .filter_map(|(key, bytes)| Some((key.strip_prefix(&prefix)?, bytes?)))
        .map(|(id, bytes)| async move {
            let record: Record = from_json(&bytes)?;
            let is_watched = match (&record.outcome, &record.watcher) {
                (None, Some(watcher)) => {
                    are_alive(&liveness(store, id, &record), &[watcher]).await? == [true]
                }
                _ => false,
            };
            let state = match state(&record, is_watched) {
                // Its watcher may have died just now.
                JobState::Abandoned => JobReport::of(store, id, record).await?.state,
                state => state,
            };
            Ok((id.to_owned(), state))
        });
    crate::keys::run_all(states.collect()).await
}

/// Deletes what is left of a job that is not alive, so that its id is free. It says whether there was one.
pub async fn remove_job(store: &Arc<dyn Store>, id: &str) -> Result<bool> {
    let Some(report) = JobReport::read(store, id).await? else {
        return Ok(false);
    };
    if report.state.is_alive() {
        return Err(invalid(format!(
            "the job {id:?} still has agents; stop them first"
        )));
    }
    let keys = Keys::new(&[JOBS, id].concat());
    delete_under(&**store, &keys.all).await?;
    delete_under(&**store, &format!("{id}/attempt-")).await?;
    store
        .capability::<dyn KeyDeletion>()?
        .delete_key(&keys.record)
        .await
}

impl JobReport {
    /// `None` if the store has no such job.
    pub async fn read(store: &Arc<dyn Store>, id: &str) -> Result<Option<Self>> {
        match read_json(&**store, &Keys::new(&[JOBS, id].concat()).record).await? {
            Some(record) => Self::of(store, id, record).await.map(Some),
            None => Ok(None),
        }
    }

    async fn of(store: &Arc<dyn Store>, id: &str, record: Record) -> Result<Self> {
        let (keys, liveness) = (
            Keys::new(&[JOBS, id].concat()),
            liveness(store, id, &record),
        );
        let (mut seats, mut log) = (Vec::new(), Log::new(record.next_keys(&keys)));
        if record.outcome.is_none() {
            log.read_on(&**store).await?;
            if let Some(formed) = &record.formed {
                seats = read_seats(&**store, &record.list_keys(&keys, formed), formed.size).await?;
            }
        }
        let mut answers = log.answers();
        answers.retain(|(_, answer)| answer.round == record.round);
        let seated = seats.iter().flatten().map(|seat| &*seat.member);
        let members = Vec::from_iter(seated.chain(answers.iter().map(|(member, _)| *member)));
        let alive: HashMap<_, _> = match members.is_empty() {
            true => HashMap::new(),
            false => members
                .iter()
                .copied()
                .zip(are_alive(&liveness, &members).await?)
                .collect(),
        };
        let is_alive = |member: &str| alive.get(member) == Some(&true);

        let mut server = None;
        let nodes = (0..).zip(&seats).map(|(node, seat)| {
            let note = seat
                .as_ref()
                .and_then(|seat| Note::deserialize(&seat.note).ok())
                .unwrap_or_default();
            server = server.take().or(note.server);
            let member = seat.as_ref().map_or("", |seat| &seat.member);
            NodeReport {
                node,
                host: seat
                    .as_ref()
                    .map_or("unknown", |seat| &seat.label)
                    .to_owned(),
                ranks: note.ranks,
                is_alive: is_alive(member),
                has_finished: log.said_by(member) == Some(&Says::Finished),
            }
        });
        let nodes = nodes.collect();
        let waiting = answers.iter().filter(|(member, _)| is_alive(member));
        let mut waiting = Vec::from_iter(waiting.map(|(_, answer)| answer.label.clone()));
        alphanumeric_sort::sort_str_slice(&mut waiting);
        let mut endings: Vec<Ending> = read_json(&**store, &keys.endings(record.run))
            .await?
            .unwrap_or_default();
        endings.extend(
            record
                .ending
                .clone()
                .filter(|_| record.outcome != Some(Outcome::Succeeded)),
        );
        endings.dedup_by_key(|ending| ending.number);
        Ok(Self {
            id: id.to_owned(),
            state: state(&record, alive.values().any(|is_alive| *is_alive)),
            attempt: record.number(),
            min_nodes: record.terms.min,
            max_nodes: record.terms.max,
            server,
            nodes,
            waiting,
            endings: endings
                .into_iter()
                .map(|Ending { number, cause, .. }| EndingReport {
                    attempt: number,
                    cause,
                })
                .collect(),
            sign_of_life_seconds: sign_interval(&liveness).as_secs_f64(),
            failure: match record.outcome {
                Some(Outcome::Failed(cause)) => Some(cause),
                _ => None,
            },
        })
    }
}
