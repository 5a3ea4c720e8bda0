//! What the elected member reads in each pass, and remembers between passes, so that it can decide.

use std::collections::HashMap;
use std::time::Instant;

use store_core::Result;

use super::decision::{Decision, Facts, decide};
use super::io::{Request, Response};
use super::timers::watchers_look_interval;
use crate::membership::agreement::{Agreement, Seat};
use crate::membership::answers::Answers;
use crate::membership::keys::{Keys, ListKeys};
use crate::membership::settings::Settings;
use crate::parts::Observer;

/// What the watcher borrows from its member.
pub(super) struct Context<'a> {
    pub now: Instant,
    pub settings: &'a Settings,
    pub keys: &'a Keys,
    pub agreement: &'a Agreement,
    pub observer: &'a mut Observer,
}

/// What a pass reads, in this order. It leaves out what is not due.
#[derive(Clone, Copy, PartialEq)]
enum Reading {
    /// The counter and the entries of a log that is read from its start.
    FirstCount,
    FirstEntries,
    Seats,
    Signs,
    /// The log comes after the signs, since a member that leaves says so before it falls silent.
    Count,
    Entries,
}

pub(super) struct Watcher {
    reading: Reading,
    answers: Answers,
    /// A store that loses writes may give an entry's number to another, so the log is read again then.
    reread_at: Instant,
    seats: Vec<Option<Seat>>,
    /// The list that the seats are of, and the record's count of restorations when they were read.
    seats_of: Option<(ListKeys, u64)>,
    incomplete_since: Option<Instant>,
    round: String,
    round_began: Instant,
    most_answers: (usize, Instant),
    /// When each of the record's outsiders was last known to be alive, or else first seen there.
    outsiders: HashMap<String, Instant>,
}

impl Watcher {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            reading: Reading::FirstCount,
            answers: Answers::default(),
            reread_at: now,
            seats: Vec::new(),
            seats_of: None,
            incomplete_since: None,
            round: String::new(),
            round_began: now,
            most_answers: (0, now),
            outsiders: HashMap::new(),
        }
    }

    /// The first request of a pass.
    pub(super) fn begin(&mut self, cx: &Context<'_>) -> Request {
        if self.round != cx.agreement.round {
            self.round.clone_from(&cx.agreement.round);
            (self.round_began, self.most_answers) = (cx.now, (0, cx.now));
        }
        let prefix = cx.agreement.next_keys(cx.keys);
        if self.answers.prefix() == prefix && cx.now < self.reread_at {
            return self.read_seats_if_due(cx);
        }
        (self.answers, self.reread_at) = (Answers::new(prefix), cx.now);
        self.read_count(Reading::FirstCount)
    }

    /// Takes a response, and gives the next request. With none, all is read.
    pub(super) fn take(
        &mut self,
        response: Response,
        cx: &mut Context<'_>,
    ) -> Result<Option<Request>> {
        match self.reading {
            Reading::FirstCount | Reading::Count => {
                let unread = self.answers.take_count(response.json()?.unwrap_or(0));
                self.reading = match self.reading {
                    Reading::FirstCount => Reading::FirstEntries,
                    _ => Reading::Entries,
                };
                match unread.is_empty() {
                    true => self.take(Response::default(), cx),
                    false => Ok(Some(Request::Get(unread))),
                }
            }
            Reading::FirstEntries => {
                self.answers.take_entries(response.values)?;
                self.reread_at = cx.now + cx.settings.ttl;
                Ok(Some(self.read_seats_if_due(cx)))
            }
            Reading::Seats => {
                self.seats = Seat::parse_all(&response.values)?;
                let seats_of = seats_of(cx);
                let since = self.incomplete_since.filter(|_| seats_of == self.seats_of);
                let is_incomplete = self.seats.iter().any(Option::is_none);
                self.incomplete_since = is_incomplete.then(|| since.unwrap_or(cx.now));
                self.seats_of = seats_of;
                Ok(Some(self.read_signs_if_due(cx)))
            }
            Reading::Signs => {
                cx.observer.observe(response.look()?, cx.settings.ttl);
                Ok(Some(self.read_count(Reading::Count)))
            }
            Reading::Entries => self.answers.take_entries(response.values).map(|()| None),
        }
    }

    fn read_count(&mut self, reading: Reading) -> Request {
        self.reading = reading;
        Request::Get(vec![self.answers.counter_key()])
    }

    fn read_seats_if_due(&mut self, cx: &Context<'_>) -> Request {
        let list = seats_of(cx);
        if list == self.seats_of && !(self.is_look_due(cx) && self.incomplete_since.is_some()) {
            return self.read_signs_if_due(cx);
        }
        self.reading = Reading::Seats;
        let seats = list.zip(cx.agreement.formed.as_ref());
        Request::Get(seats.map_or_else(Vec::new, |((list, _), formed)| list.seats(formed.size)))
    }

    fn read_signs_if_due(&mut self, cx: &Context<'_>) -> Request {
        if !self.is_look_due(cx) {
            return self.read_count(Reading::Count);
        }
        self.reading = Reading::Signs;
        Request::Look(self.members())
    }

    /// No generation forms on a look from before the last one ended: a member that was silent then may have come
    /// back, found its generation running, and gone on with its work.
    fn is_look_due(&self, cx: &Context<'_>) -> bool {
        let interval = watchers_look_interval(cx.settings.ttl);
        cx.observer.is_look_due(interval, cx.now) || !cx.observer.has_looked_since(self.round_began)
    }

    /// All members that are seated or want to be.
    fn members(&self) -> Vec<String> {
        let seated = self.seats.iter().flatten().map(|seat| &*seat.member);
        let joining = self.answers.joining().map(|(member, _)| member);
        let mut members = Vec::from_iter(seated.chain(joining));
        members.sort_unstable();
        members.dedup();
        members.into_iter().map(str::to_owned).collect()
    }

    /// Those of them who are silent, or were found dead.
    pub(super) fn gone(&self, observer: &Observer) -> Vec<String> {
        let mut members = self.members();
        members.retain(|member| observer.is_silent(member) || self.answers.has_died(member));
        members
    }

    /// The keys whose coming would be news.
    pub(super) fn awaited_keys(&self) -> impl Iterator<Item = String> {
        self.answers.awaited_keys()
    }

    /// For when all is read.
    pub(super) fn decide(
        &mut self,
        cx: &Context<'_>,
        own_id: &str,
        fresh: &str,
        last_loss: Option<Instant>,
    ) -> Decision {
        let is_alive = |id: &str| self.answers.last_of(id).is_some() && !cx.observer.is_silent(id);
        let outsiders = cx.agreement.outsiders.iter().map(|id| {
            let seen = self.outsiders.get(id).filter(|_| !is_alive(id));
            (id.clone(), seen.copied().unwrap_or(cx.now))
        });
        self.outsiders = outsiders.collect();
        let memory = cx.settings.policy.memory_of_outsiders().unwrap_or_default();
        let decision = decide(&Facts {
            now: cx.now,
            settings: cx.settings,
            own_id,
            fresh,
            agreement: cx.agreement,
            seats: &self.seats,
            answers: &self.answers,
            is_silent: &|member| cx.observer.is_silent(member),
            is_fading: &|member| cx.observer.is_fading(member, cx.settings.ttl),
            is_forgotten: &|id| {
                (self.outsiders.get(id)).is_some_and(|seen| cx.now - *seen > memory)
            },
            is_long_in_touch: cx.observer.was_in_touch(cx.settings.ttl),
            round_began: self.round_began,
            most_answers: self.most_answers,
            incomplete_since: self.incomplete_since,
            last_loss,
        });
        if decision.answered > self.most_answers.0 {
            self.most_answers = (decision.answered, cx.now);
        }
        decision
    }
}

fn seats_of(cx: &Context<'_>) -> Option<(ListKeys, u64)> {
    let list = cx
        .agreement
        .list_keys(cx.keys, cx.agreement.formed.as_ref()?);
    Some((list, cx.agreement.restored))
}
