//! A membership as an outsider reads it from the store.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use store_core::{KeyDeletion, KeyListing, Result, Store, StoreExt};

use super::agreement::{Agreement, Ending, Outcome, Seat};
use super::answers::{Answers, Message};
use super::keys::{Keys, RECORDS};
use super::tidying::delete_under;
use crate::encoding::from_json;
use crate::keys::{read_json, run_all};
use crate::parts::Liveness;

/// How far a membership has come.
#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// It has living members, and no generation runs.
    Forming,
    /// A generation runs.
    Running,
    /// Its policy has closed it.
    Closed(Outcome),
    /// It was never closed, and no member is left.
    Abandoned,
}

/// A membership at about one moment.
#[derive(Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// How far it has come.
    pub phase: Phase,
    /// The latest generation, or 0.
    pub generation: u64,
    /// The least and the greatest size.
    pub sizes: (u32, u32),
    /// The seats of the latest generation, by rank. A closed membership has none.
    pub seats: Vec<SeatSnapshot>,
    /// The labels of the living members that have answered the round, in natural order.
    pub waiting: Vec<String>,
    /// The number and the cause of the last few generations that have ended.
    pub endings: Vec<(u64, String)>,
    /// A member that is alive has given a sign of life within this time.
    pub sign_interval: Duration,
}

/// One member of a generation.
#[derive(Debug)]
#[non_exhaustive]
pub struct SeatSnapshot {
    /// `None` if the store has lost the seat.
    pub label: Option<String>,
    /// What the member has added to its seat.
    pub note: serde_json::Value,
    /// Whether it gives signs of life.
    pub is_alive: bool,
    /// Whether it has said that its work is done.
    pub has_finished: bool,
}

fn liveness(store: &Arc<dyn Store>, keys: &Keys, agreement: &Agreement) -> Liveness {
    let ttl = Duration::from_millis(agreement.terms.ttl_ms);
    Liveness::new(Arc::clone(store), keys.alive(), ttl)
}

/// Within how long a living member shows that it is.
fn sign_interval(liveness: &Liveness) -> Duration {
    match liveness.store.as_leasing() {
        Some(_) => liveness.lease_ttl(),
        None => liveness.ttl / 2,
    }
}

/// Without leases, it must watch the members' keys until all have changed.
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

fn phase(agreement: &Agreement, is_anyone_alive: bool) -> Phase {
    match &agreement.outcome {
        Some(outcome) => Phase::Closed(outcome.clone()),
        None if !is_anyone_alive => Phase::Abandoned,
        None if agreement.running().is_some() => Phase::Running,
        None => Phase::Forming,
    }
}

/// The memberships whose names start with `namespace`, each with the rest of its name.
pub async fn phases(store: &Arc<dyn Store>, namespace: &str) -> Result<Vec<(String, Phase)>> {
    let prefix = [RECORDS, namespace].concat();
    let keys = store
        .capability::<dyn KeyListing>()?
        .list_keys(&prefix)
        .await?;
    let records = keys.iter().zip(store.try_multi_get(&keys).await?);
    let records = records.filter_map(|(key, bytes)| Some((key.strip_prefix(&prefix)?, bytes?)));
    let phases = records.map(|(name, bytes)| async move {
        let agreement: Agreement = from_json(&bytes)?;
        let keys = Keys::new(&[namespace, name].concat());
        let is_watched = match (&agreement.outcome, &agreement.watcher) {
            (None, Some(watcher)) => {
                are_alive(&liveness(store, &keys, &agreement), &[watcher]).await? == [true]
            }
            _ => false,
        };
        let phase = match phase(&agreement, is_watched) {
            // The watcher may have died just now.
            Phase::Abandoned => Snapshot::of(store, &keys, agreement).await?.phase,
            phase => phase,
        };
        Ok((name.to_owned(), phase))
    });
    run_all(phases.collect()).await
}

/// Deletes a membership that has no living member, and says whether there was one.
pub async fn remove(store: &dyn Store, name: &str) -> Result<bool> {
    let keys = Keys::new(name);
    delete_under(store, &keys.all).await?;
    (store
        .capability::<dyn KeyDeletion>()?
        .delete_key(&keys.record))
    .await
}

impl Snapshot {
    /// `None` if the store has no membership of this name.
    pub async fn read(store: &Arc<dyn Store>, name: &str) -> Result<Option<Self>> {
        let keys = Keys::new(name);
        match read_json(&**store, &keys.record).await? {
            Some(agreement) => Self::of(store, &keys, agreement).await.map(Some),
            None => Ok(None),
        }
    }

    async fn of(store: &Arc<dyn Store>, keys: &Keys, agreement: Agreement) -> Result<Self> {
        let (mut seats, mut answers) = (Vec::new(), Answers::default());
        if agreement.outcome.is_none() {
            answers = Answers::read(&**store, agreement.next_keys(keys)).await?;
            if let Some(formed) = &agreement.formed {
                let keys = agreement.list_keys(keys, formed).seats(formed.size);
                seats = Seat::parse_all(&store.try_multi_get(&keys).await?)?;
            }
        }
        let joining = answers.to_round(&agreement.round);
        let seated = seats.iter().flatten().map(|seat| &*seat.member);
        let members = Vec::from_iter(seated.chain(joining.iter().map(|(member, _)| *member)));
        let (liveness, mut alive) = (liveness(store, keys, &agreement), HashSet::new());
        if !members.is_empty() {
            let signs = members.iter().zip(are_alive(&liveness, &members).await?);
            alive.extend(signs.filter_map(|(member, is_alive)| is_alive.then_some(*member)));
        }

        let seats = seats.iter().map(|seat| {
            let member = seat.as_ref().map_or("", |seat| &seat.member);
            SeatSnapshot {
                label: seat.as_ref().map(|seat| seat.label.clone()),
                note: seat
                    .as_ref()
                    .map(|seat| seat.note.clone())
                    .unwrap_or_default(),
                is_alive: alive.contains(member),
                has_finished: answers.last_of(member) == Some(&Message::Finished),
            }
        });
        let waiting = joining.iter().filter(|(member, _)| alive.contains(member));
        let mut waiting = Vec::from_iter(waiting.map(|(_, answer)| answer.label.clone()));
        alphanumeric_sort::sort_str_slice(&mut waiting);
        let earlier = read_json(&**store, &keys.endings(agreement.run)).await?;
        let mut endings: Vec<Ending> = earlier.unwrap_or_default();
        let has_succeeded = agreement.outcome == Some(Outcome::Succeeded);
        endings.extend(agreement.ending.clone().filter(|_| !has_succeeded));
        endings.dedup_by_key(|ending| ending.number);
        Ok(Self {
            phase: phase(&agreement, !alive.is_empty()),
            generation: agreement.number(),
            sizes: (agreement.terms.min, agreement.terms.max),
            seats: seats.collect(),
            waiting,
            endings: Vec::from_iter(
                endings
                    .into_iter()
                    .map(|ending| (ending.number, ending.cause)),
            ),
            sign_interval: sign_interval(&liveness),
        })
    }
}
