//! A membership as an outsider reads it from the store.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use store_core::{KeyListing, Result, Store, StoreExt};

use super::agreement::{Agreement, Outcome, Seat};
use super::answers::{Answers, Message};
use super::keys::{Keys, RECORDS};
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

/// What can be said of a membership without a look at each member.
#[derive(Debug)]
#[non_exhaustive]
pub struct Summary {
    /// How far it has come.
    pub phase: Phase,
    /// The latest generation, or 0.
    pub generation: u64,
    /// What its policy remembers.
    pub state: serde_json::Value,
}

/// A membership at about one moment.
#[derive(Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// How it stands as a whole.
    pub summary: Summary,
    /// The least and the greatest size.
    pub sizes: (u32, u32),
    /// The seats of the latest generation, by rank. A closed membership has none.
    pub seats: Vec<SeatSnapshot>,
    /// The labels of the living members that have answered the round, in natural order.
    pub waiting: Vec<String>,
    /// Those of them that have no seat.
    pub newcomers: Vec<String>,
    /// The labels of members who get no seat.
    pub barred: Vec<String>,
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
    /// What the record and its own last message say of it.
    pub state: SeatState,
}

/// Where a member of the latest generation stands, apart from its signs of life.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SeatState {
    /// It has said nothing, or that it is stopping.
    Held,
    /// It has answered a round.
    Joining,
    /// It has said that its work is done.
    Finished,
    /// It has said that it goes.
    Withdrawn,
    /// The generation has lost it, and it has not answered since.
    Lost,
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

fn summary(agreement: &Agreement, is_anyone_alive: bool) -> Summary {
    let phase = match &agreement.outcome {
        Some(outcome) => Phase::Closed(outcome.clone()),
        None if !is_anyone_alive => Phase::Abandoned,
        None if agreement.running().is_some() => Phase::Running,
        None => Phase::Forming,
    };
    Summary {
        phase,
        generation: agreement.number(),
        state: agreement.state.clone(),
    }
}

/// The memberships whose names start with `namespace`, each with the rest of its name.
pub async fn summaries(store: &Arc<dyn Store>, namespace: &str) -> Result<Vec<(String, Summary)>> {
    let prefix = [RECORDS, namespace].concat();
    let keys = store
        .capability::<dyn KeyListing>()?
        .list_keys(&prefix)
        .await?;
    let records = keys.iter().zip(store.try_multi_get(&keys).await?);
    let records = records.filter_map(|(key, bytes)| Some((key.strip_prefix(&prefix)?, bytes?)));
    let summaries = records.map(|(name, bytes)| async move {
        let agreement: Agreement = from_json(&bytes)?;
        let keys = Keys::new(&[namespace, name].concat());
        let is_watched = match (&agreement.outcome, &agreement.watcher) {
            (None, Some(watcher)) => {
                are_alive(&liveness(store, &keys, &agreement), &[watcher]).await? == [true]
            }
            _ => false,
        };
        let mut summary = summary(&agreement, is_watched);
        // The watcher may have died just now.
        if summary.phase == Phase::Abandoned {
            summary = Snapshot::of(store, &keys, agreement).await?.summary;
        }
        Ok((name.to_owned(), summary))
    });
    run_all(summaries.collect()).await
}

/// The answers so far, and the seats of the latest generation. A closed membership has neither.
pub(super) async fn read_round(
    store: &dyn Store,
    keys: &Keys,
    agreement: &Agreement,
) -> Result<(Answers, Vec<Option<Seat>>)> {
    if agreement.outcome.is_some() {
        return Ok(Default::default());
    }
    let answers = Answers::read(store, agreement.next_keys(keys)).await?;
    let Some(formed) = &agreement.formed else {
        return Ok((answers, Vec::new()));
    };
    let seats = agreement.list_keys(keys, formed).seats(formed.size);
    Ok((
        answers,
        Seat::parse_all(&store.try_multi_get(&seats).await?)?,
    ))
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
        let (answers, seats) = read_round(&**store, keys, &agreement).await?;
        let joining = answers.to_round(&agreement.round);
        let seated = seats.iter().flatten().map(|seat| &*seat.member);
        let members = Vec::from_iter(seated.chain(joining.iter().map(|(member, _)| *member)));
        let (liveness, mut alive) = (liveness(store, keys, &agreement), HashSet::new());
        if !members.is_empty() {
            let signs = members.iter().zip(are_alive(&liveness, &members).await?);
            alive.extend(signs.filter_map(|(member, is_alive)| is_alive.then_some(*member)));
            alive.retain(|member| !answers.has_died(member));
        }

        let seated = HashSet::<_>::from_iter(seats.iter().flatten().map(|seat| &*seat.member));
        let seats = (0..).zip(&seats).map(|(rank, seat)| {
            let member = seat.as_ref().map_or("", |seat| &seat.member);
            SeatSnapshot {
                label: seat.as_ref().map(|seat| seat.label.clone()),
                note: seat
                    .as_ref()
                    .map(|seat| seat.note.clone())
                    .unwrap_or_default(),
                is_alive: alive.contains(member),
                state: match answers.last_of(member) {
                    Some(Message::Finished(_)) => SeatState::Finished,
                    Some(Message::Withdrawn) => SeatState::Withdrawn,
                    Some(Message::Join(_)) if alive.contains(member) => SeatState::Joining,
                    _ if agreement.has_lost(rank) => SeatState::Lost,
                    _ => SeatState::Held,
                },
            }
        });
        let labels = |with_seated: bool| {
            let is_named =
                |member| alive.contains(member) && (with_seated || !seated.contains(member));
            let named = joining.iter().filter(|(member, _)| is_named(member));
            let mut labels = Vec::from_iter(named.map(|(_, answer)| answer.label.clone()));
            alphanumeric_sort::sort_str_slice(&mut labels);
            labels
        };
        Ok(Self {
            summary: summary(&agreement, !alive.is_empty()),
            sizes: (agreement.terms.min, agreement.terms.max),
            seats: seats.collect(),
            waiting: labels(true),
            newcomers: labels(false),
            barred: agreement.barred.clone(),
            sign_interval: sign_interval(&liveness),
        })
    }
}
