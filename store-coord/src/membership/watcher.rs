//! The duties of the one elected member. Two at once do no harm, since each decision is a `compare_set`.

use std::collections::HashMap;
use std::time::Duration;

use store_core::Result;
use tokio::time::Instant;

use super::formation::{Candidate, rank};
use super::keys::{Keys, ListKeys};
use super::log::{Log, Says};
use super::record::{Formed, Outcome, Record, Seat, Stored, named, new_id, read_seats};
use super::settings::Settings;
use super::tidying::tidy;
use crate::encoding::to_json;
use crate::parts::{Liveness, Observer, look_interval};

/// It keeps the record small.
const MOST_DEPARTED_RANGES: usize = 256;

/// What a watcher works with.
pub(super) struct Duty<'a> {
    /// The watcher's own.
    pub(super) id: &'a str,
    pub(super) settings: &'a Settings,
    pub(super) keys: &'a Keys,
    pub(super) liveness: &'a Liveness,
    pub(super) observer: &'a mut Observer,
    /// When the store was last found to have lost writes.
    pub(super) last_loss: Option<Instant>,
}

pub(super) struct Watcher {
    pub(super) log: Log,
    read_afresh: Instant,
    seats: Vec<Option<Seat>>,
    /// The list that the seats are of, and the record's count of restorations when they were read.
    seats_of: Option<(ListKeys, u64)>,
    /// Since when a seat has been missing.
    incomplete_since: Option<Instant>,
    round: String,
    round_began: Instant,
    /// How many have answered this round at most, and when that was reached.
    most_answers: (usize, Instant),
    /// When a generation may form without any further news.
    pub(super) next_decision: Option<Instant>,
}

/// What has become of one member of the latest generation.
#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Alive,
    Finished,
    Silent,
    Withdrawn,
    /// It has answered a round since.
    Joining,
}

impl Watcher {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self {
            log: Log::default(),
            read_afresh: now,
            seats: Vec::new(),
            seats_of: None,
            incomplete_since: None,
            round: String::new(),
            round_began: now,
            most_answers: (0, now),
            next_decision: None,
        }
    }

    pub(super) fn look_interval(ttl: Duration) -> Duration {
        look_interval(ttl) / 2
    }

    /// Gives the record afterwards, if it tried to change it.
    pub(super) async fn step(
        &mut self,
        duty: &mut Duty<'_>,
        stored: &Stored,
    ) -> Result<Option<Stored>> {
        let (record, store) = (&stored.record, &*duty.liveness.store);
        self.read(duty, record).await?;
        let standings =
            (0..)
                .zip(&self.seats)
                .map(|(rank, seat)| match record.departed.0.contains(&rank) {
                    true => Standing::Finished,
                    false => self.standing(duty, seat.as_ref()),
                });
        let standings = Vec::from_iter(standings);
        let finished = standings
            .iter()
            .filter(|standing| **standing == Standing::Finished)
            .count() as u32;
        let candidates = self.candidates(duty, record, &standings);
        let mut next = record.clone();
        (next.waiting, next.finished) = (candidates.len() as u32, finished);
        next.is_young &= !duty.observer.was_in_touch(duty.settings.ttl);
        self.note_departed(duty, &standings, &mut next);
        self.end_if_due(duty, &standings, &mut next);
        let mut next_decision = None;
        if next.running().is_none() {
            let awaited = self.awaited(duty, record, &standings);
            let list = rank(&candidates, duty.settings.max);
            let is_short =
                candidates.len() + awaited.iter().sum::<usize>() < duty.settings.min as usize;
            // A rerun owes nothing to the nodes of a dead run.
            let is_same_run = || {
                !self.survivors(record, &standings).is_empty()
                    || self
                        .seats
                        .iter()
                        .flatten()
                        .any(|seat| seat.member == duty.id)
            };
            if duty.settings.is_job() && finished > 0 && is_short && is_same_run() {
                let ended = next.ending.as_ref().map_or("", |ending| &ending.cause);
                next.close(Outcome::Failed(format!(
                    "{ended}; {finished} of its nodes have finished, so too few are left to restart"
                )));
            } else if let Some(due) = self
                .time_to_form(duty, &list, awaited, &standings)
                .filter(|_| next.ending == record.ending)
            {
                if due <= Instant::now() {
                    return self.form(duty, stored, &list).await.map(Some);
                }
                next_decision = Some(due);
            }
        }
        if candidates.len() > self.most_answers.0 {
            self.most_answers = (candidates.len(), Instant::now());
        }
        self.next_decision = next_decision;
        if next == *record {
            return Ok(None);
        }
        stored
            .change(store, duty.keys, |record| *record = next)
            .await
            .map(Some)
    }

    async fn read(&mut self, duty: &mut Duty<'_>, record: &Record) -> Result<()> {
        let (store, now, ttl) = (&*duty.liveness.store, Instant::now(), duty.settings.ttl);
        if self.round != record.round {
            (self.round, self.round_began, self.most_answers) =
                (record.round.clone(), now, (0, now));
        }
        // A store that loses writes may give an entry's number to another.
        if self.log.prefix != record.next_keys(duty.keys) || now >= self.read_afresh {
            let mut log = Log::new(record.next_keys(duty.keys));
            log.read_on(store).await?;
            (self.log, self.read_afresh) = (log, now + ttl);
        }
        let is_look_due = duty
            .observer
            .is_look_due(Self::look_interval(ttl), Instant::now().into_std());
        let seats_of = record
            .formed
            .as_ref()
            .map(|formed| (record.list_keys(duty.keys, formed), record.restored));
        let is_new = seats_of != self.seats_of;
        if is_new || (is_look_due && self.incomplete_since.is_some()) {
            self.seats = match (&seats_of, &record.formed) {
                (Some((list, _)), Some(formed)) => read_seats(store, list, formed.size).await?,
                _ => Vec::new(),
            };
            let since = self.incomplete_since.filter(|_| !is_new).unwrap_or(now);
            self.incomplete_since = self.seats.iter().any(Option::is_none).then_some(since);
            self.seats_of = seats_of;
        }
        if is_look_due {
            let seated = self.seats.iter().flatten().map(|seat| &*seat.member);
            let mut members = Vec::from_iter(
                seated.chain(self.log.answers().into_iter().map(|(member, _)| member)),
            );
            members.sort_unstable();
            members.dedup();
            let look = duty
                .liveness
                .look((&members).iter().map(|id| id.to_string()).collect())
                .await?;
            duty.observer.observe(look, duty.liveness.ttl);
        }
        // After the look, since one who leaves says so before it falls silent.
        self.log.read_on(store).await
    }

    fn standing(&self, duty: &Duty<'_>, seat: Option<&Seat>) -> Standing {
        let Some(seat) = seat else {
            // The store has lost it, and a living member writes it again.
            let ttl = duty.settings.ttl;
            let is_overdue = self
                .incomplete_since
                .is_some_and(|since| since.elapsed() >= 2 * ttl);
            return if is_overdue && duty.observer.was_in_touch(ttl) {
                Standing::Silent
            } else {
                Standing::Alive
            };
        };
        match self.log.said_by(&seat.member) {
            Some(Says::Finished) => Standing::Finished,
            Some(Says::Withdrawn) => Standing::Withdrawn,
            _ if duty.observer.is_silent(&seat.member) => Standing::Silent,
            Some(Says::Join(_)) => Standing::Joining,
            None => Standing::Alive,
        }
    }

    fn note_departed(&self, duty: &Duty<'_>, standings: &[Standing], record: &mut Record) {
        for ((rank, seat), standing) in (0..).zip(&self.seats).zip(standings) {
            let is_gone = seat
                .as_ref()
                .is_some_and(|seat| duty.observer.is_silent(&seat.member));
            if *standing == Standing::Finished
                && is_gone
                && record.departed.0.len() < MOST_DEPARTED_RANGES
            {
                record.departed.0.insert(rank..rank + 1);
            }
        }
    }

    fn end_if_due(&self, duty: &Duty<'_>, standings: &[Standing], record: &mut Record) {
        let [silent, withdrawn, joining] =
            [Standing::Silent, Standing::Withdrawn, Standing::Joining].map(|wanted| {
                let seats = (0..).zip(&self.seats).zip(standings);
                let seats = seats.filter(|((rank, _), standing)| {
                    **standing == wanted && !record.has_lost(*rank)
                });
                Vec::from_iter(seats.map(|((rank, seat), _)| {
                    (rank, seat.as_ref().map_or("unknown", |seat| &seat.label))
                }))
            });
        let (noun, ttl) = (duty.settings.noun(), duty.settings.ttl);
        let have = if silent.len() == 1 { "has" } else { "have" };
        for (lost, deed) in [
            (silent, format!("{have} been silent for {ttl:?}")),
            (withdrawn, "left".into()),
        ] {
            if !lost.is_empty() {
                record.lose(
                    format!("{} {deed}", named(noun, &lost)),
                    lost.iter().map(|(rank, _)| *rank),
                );
            }
        }
        if !joining.is_empty() {
            record.end(format!("{} joined again", named(noun, &joining)), []);
        }
        if !standings.is_empty()
            && standings
                .iter()
                .all(|standing| *standing == Standing::Finished)
        {
            record.end("all its members have left".into(), []);
            if duty.settings.is_job() {
                record.close(Outcome::Succeeded);
            }
        }
    }

    /// Those of the latest generation who keep their claim to a rank, with that.
    fn survivors(&self, record: &Record, standings: &[Standing]) -> HashMap<&str, u32> {
        let living = (0..)
            .zip(&self.seats)
            .zip(standings)
            .filter(|((rank, _), standing)| {
                matches!(standing, Standing::Alive | Standing::Joining) && !record.has_lost(*rank)
            });
        living
            .filter_map(|((rank, seat), _)| Some((&*seat.as_ref()?.member, rank)))
            .collect()
    }

    fn candidates(
        &self,
        duty: &Duty<'_>,
        record: &Record,
        standings: &[Standing],
    ) -> Vec<Candidate<'_>> {
        let survivors = self.survivors(record, standings);
        let answers = self.log.answers().into_iter();
        let answers = answers.filter(|(member, answer)| {
            answer.round == record.round && !duty.observer.is_silent(member)
        });
        answers
            .map(|(member, answer)| Candidate {
                member,
                label: &answer.label,
                claim: answer.fixed_rank.or(survivors.get(member).copied()),
                is_fixed: answer.fixed_rank.is_some(),
            })
            .collect()
    }

    /// How many living survivors, and how many others who answered an earlier round, have yet to answer this one.
    fn awaited(&self, duty: &Duty<'_>, record: &Record, standings: &[Standing]) -> [usize; 2] {
        let survivors = self.survivors(record, standings);
        let has_answered = |member: &str| matches!(self.log.said_by(member), Some(Says::Join(answer)) if answer.round == record.round);
        let others = self.log.answers().into_iter().map(|(member, _)| member);
        let others = others
            .filter(|member| !survivors.contains_key(member) && !duty.observer.is_silent(member));
        [
            survivors
                .keys()
                .filter(|member| !has_answered(member))
                .count(),
            others.filter(|member| !has_answered(member)).count(),
        ]
    }

    /// When `list` is to form, if nothing changes.
    fn time_to_form(
        &self,
        duty: &Duty<'_>,
        list: &[Candidate<'_>],
        [survivors, others]: [usize; 2],
        standings: &[Standing],
    ) -> Option<Instant> {
        let (settings, now) = (duty.settings, Instant::now());
        if list.len() < settings.min as usize {
            return None;
        }
        let is_full = list.len() == settings.max as usize;
        let has_survivor = list.iter().any(|candidate| candidate.claim.is_some());
        let (most_answers, reached) = self.most_answers;
        let last_arrival = if list.len() > most_answers {
            now
        } else {
            reached
        };
        let knows_of_the_end =
            |standing| matches!(standing, &Standing::Joining | &Standing::Withdrawn);
        let waits = [
            (!standings.iter().all(knows_of_the_end))
                .then_some((self.round_began, settings.record_validity())),
            (survivors > 0 || (others > 0 && !is_full))
                .then_some((self.round_began, settings.rejoin)),
            (!is_full && !has_survivor).then_some((last_arrival, settings.settle)),
            // Members who knew more than we do may be on their way back.
            duty.last_loss.map(|loss| (loss, 2 * settings.ttl)),
        ];
        (waits.into_iter().flatten()).try_fold(now, |due, (since, wait)| {
            Some(due.max(since.checked_add(wait)?))
        })
    }

    async fn form(
        &self,
        duty: &Duty<'_>,
        stored: &Stored,
        list: &[Candidate<'_>],
    ) -> Result<Stored> {
        let (store, record) = (&*duty.liveness.store, &stored.record);
        let formed = Formed {
            number: record.number().saturating_add(1),
            list: new_id(),
            size: list.len() as u32,
        };
        let (keys, mut pairs) = (record.list_keys(duty.keys, &formed), Vec::new());
        for (rank, Candidate { member, label, .. }) in (0..).zip(list) {
            let seat = Seat {
                member: (*member).into(),
                label: (*label).into(),
                note: Default::default(),
            };
            pairs.extend([
                (keys.seat(rank), to_json(&seat)),
                (keys.rank_of(member), to_json(&rank)),
            ]);
        }
        store
            .multi_set(&Vec::from_iter(
                pairs.iter().map(|(key, value)| (&**key, &**value)),
            ))
            .await?;
        let round = new_id();
        let forming = |record: &mut Record| {
            (record.formed, record.round, record.waiting, record.finished) =
                (Some(formed), round.clone(), 0, 0);
            record.departed = Default::default();
        };
        let after = stored.change(store, duty.keys, forming).await?;
        if after.record.round == round {
            let seated = self.seats.iter().flatten().map(|seat| &*seat.member);
            let known = seated.chain(self.log.answers().into_iter().map(|(member, _)| member));
            let dead = Vec::from_iter(
                known
                    .filter(|member| duty.observer.is_silent(member))
                    .map(str::to_owned),
            );
            tokio::spawn(tidy(
                duty.liveness.clone(),
                duty.keys.clone(),
                record.clone(),
                dead,
            ));
        }
        Ok(after)
    }
}
