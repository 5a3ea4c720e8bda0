//! What the watcher decides: a function from the record, the answers and the signs of life, to the next record
//! and a reason.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::formation::{Candidate, choose, rank};
use super::timers::restoration_time;
use crate::membership::agreement::{Agreement, Formed, Loss, Seat, Silence, named};
use crate::membership::answers::{Answer, Answers, Message};
use crate::membership::policy::{Statement, Tally};
use crate::membership::settings::Settings;

/// The limit keeps the record small.
const MOST_DEPARTED_RANGES: usize = 256;
/// So does this one.
pub(in crate::membership) const MOST_OUTSIDERS: usize = 32;

/// All that a decision depends on.
pub(super) struct Facts<'a> {
    pub now: Instant,
    pub settings: &'a Settings,
    /// The watcher's own id.
    pub own_id: &'a str,
    /// An id that has never been used, for a new round and a new list.
    pub fresh: &'a str,
    pub agreement: &'a Agreement,
    /// Those of the latest generation, by rank. The store may have lost some.
    pub seats: &'a [Option<Seat>],
    pub answers: &'a Answers,
    pub is_silent: &'a dyn Fn(&str) -> bool,
    /// Whether a member has missed a sign of life, and may soon be silent.
    pub is_fading: &'a dyn Fn(&str) -> bool,
    /// Whether an outsider has been away for longer than the policy remembers it.
    pub is_forgotten: &'a dyn Fn(&str) -> bool,
    /// Whether the watcher has been in touch with the store for two `ttl`s.
    pub is_long_in_touch: bool,
    /// When the watcher first saw this round.
    pub round_began: Instant,
    /// How many have answered this round at most, and when that number was reached.
    pub most_answers: (usize, Instant),
    /// Since when a seat has been missing.
    pub incomplete_since: Option<Instant>,
    /// When the store was last found to have lost writes.
    pub last_loss: Option<Instant>,
}

pub(super) struct Decision {
    /// The record as it should be, which may be as it is.
    pub next: Agreement,
    pub reason: Reason,
    /// The seats of the generation that `next` begins, if it begins one. They must be written first.
    pub list: Vec<Seat>,
    /// How many living members have answered the round.
    pub answered: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reason {
    /// The generation runs on.
    Running,
    /// The record's ending is new, or names more members. It has the cause.
    Ended,
    /// The policy has closed the membership.
    Closed,
    /// Too few have answered for a generation.
    TooFew,
    /// Enough have answered, and a generation forms at this time if nothing changes. `None` means never.
    Delayed(Delay, Option<Instant>),
    Formed,
}

/// What a generation that has enough members still waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Delay {
    /// A member of the last generation may not know of its end, and still use its store.
    Fence,
    /// A living member of the last generation, or of an earlier round, has not answered yet.
    Rejoin,
    /// A first generation is below its greatest size, and more may come.
    Settle,
    /// The store has lost writes, and members who know more may be on their way back.
    Restoration,
}

/// What has become of one member of the latest generation.
#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Alive,
    Finished,
    Silent,
    /// Another member has found it dead.
    Dead,
    Withdrawn,
    /// It has answered a round since.
    Joining,
}

pub(super) fn decide(facts: &Facts<'_>) -> Decision {
    let conditions = facts.conditions();
    let survivors = facts.survivors(&conditions);
    let answered = facts.candidates(&survivors);
    let mut candidates = answered.clone();
    candidates.retain(|candidate| !facts.agreement.is_barred(candidate.label));
    let awaited = facts.awaited(&survivors);

    let mut next = facts.agreement.clone();
    let finished = conditions.iter().filter(|is| **is == Condition::Finished);
    (next.waiting, next.finished) = (answered.len() as u32, finished.count() as u32);
    next.waiting_barred = next.waiting - candidates.len() as u32;
    next.is_provisional &= !facts.is_long_in_touch;
    facts.note_departed(&conditions, &mut next);
    let are_enough = || facts.are_enough(&survivors, &candidates);
    facts.end_if_due(&conditions, are_enough, &mut next);
    next.terms.max = facts.greatest_size(&candidates);
    next.stopping = facts.stopping(&conditions);
    next.outsiders = facts.outsiders(&answered, facts.seats.iter().flatten());

    let tally = facts.tally(&next, &survivors, &candidates, awaited);
    let review = facts.settings.policy.review(&next.state, &tally);
    next.state = review.state;
    if let Some(cause) = review.ending {
        next.end(cause, [], facts.fresh);
    }
    let mut list = Vec::new();
    let reason = if let Some(outcome) = review.outcome {
        next.close(outcome, facts.fresh);
        Reason::Closed
    } else if next.ending != facts.agreement.ending {
        Reason::Ended
    } else if next.running().is_some() {
        Reason::Running
    } else if candidates.len() < facts.settings.min as usize {
        // This spares most passes of a large membership the ranking.
        Reason::TooFew
    } else {
        let (chosen, needs_last_resort) =
            choose(&candidates, &review.last_resort, facts.settings.min);
        let ranked = rank(&chosen, next.terms.max, conditions.len());
        let prospect = Prospect {
            size: ranked.len(),
            // A spare that has yet to answer would be the better choice.
            is_full: ranked.len() == next.terms.max as usize && !needs_last_resort,
            has_survivor: needs_last_resort
                || answered.iter().any(|candidate| candidate.claim.is_some()),
        };
        let reason = facts.readiness(prospect, awaited, &conditions, &next);
        if reason == Reason::Formed {
            list.extend(
                ranked
                    .iter()
                    .map(|seated| Seat::new(seated.member, seated.label)),
            );
            next.formed = Some(Formed {
                number: next.number().saturating_add(1),
                list: facts.fresh.into(),
                size: list.len() as u32,
                tag: (ranked.first())
                    .and_then(|first| facts.answer_of(first.member))
                    .map_or_else(String::new, |answer| answer.tag.clone()),
            });
            (next.finished, next.departed, next.stopping) = (0, Default::default(), 0);
            next.outsiders = facts.outsiders(&answered, list.iter());
            next.begin_round(facts.fresh);
        }
        reason
    };
    Decision {
        next,
        reason,
        list,
        answered: answered.len(),
    }
}

/// How many living members have yet to answer this round.
#[derive(Clone, Copy)]
struct Unanswered {
    survivors: usize,
    /// Those who are in no generation, and answered an earlier round.
    others: usize,
}

/// The generation that would form now.
#[derive(Clone, Copy)]
struct Prospect {
    size: usize,
    is_full: bool,
    /// Whether a member of an earlier one has answered, and so this is no first generation.
    has_survivor: bool,
}

impl Facts<'_> {
    fn is_gone(&self, member: &str) -> bool {
        (self.is_silent)(member) || self.answers.has_died(member)
    }

    fn tally<'a>(
        &'a self,
        next: &'a Agreement,
        survivors: &HashMap<&str, u32>,
        candidates: &[Candidate<'a>],
        awaited: Unanswered,
    ) -> Tally<'a> {
        let statement = |rank, member: &str, label: &'a str| {
            let says = self.answers.last_of(member)?.statement()?;
            (!says.is_null()).then_some(Statement { rank, label, says })
        };
        let seats = || {
            (0..)
                .zip(self.seats)
                .filter_map(|(rank, seat)| Some((rank, seat.as_ref()?)))
        };
        let of_seated =
            seats().filter_map(|(rank, seat)| statement(Some(rank), &seat.member, &seat.label));
        let newcomers = (candidates.iter()).filter(|one| !survivors.contains_key(one.member));
        let of_newcomers = newcomers.filter_map(|one| statement(None, one.member, one.label));
        let barred = seats()
            .map(|(_, seat)| &*seat.label)
            .find(|label| next.is_barred(label));
        let is_watcher_seated = seats().any(|(_, seat)| seat.member == self.own_id);
        let waited = match next.round == self.agreement.round {
            true => self.now.saturating_duration_since(self.round_began),
            false => Duration::ZERO,
        };
        let mut labels = (seats().map(|(_, seat)| &seat.label))
            .chain(self.answers.joining().map(|(_, answer)| &answer.label));
        let first_label = labels.next();
        let is_whole = next.finished == 0 && next.silence.is_none();
        Tally {
            stage: next.stage(),
            finished: next.finished,
            statements: of_seated.chain(of_newcomers).collect(),
            waiting: candidates.iter().map(|one| one.label).collect(),
            has_room: is_whole && next.stage().size < next.terms.max,
            barred: barred.filter(|_| self.are_enough(survivors, candidates)),
            have_all_answered: awaited.survivors == 0 || waited >= self.settings.rejoin,
            are_losses_known: self.is_long_in_touch && waited >= 2 * self.settings.ttl,
            are_too_few: candidates.len() + awaited.survivors + awaited.others
                < self.settings.min as usize,
            has_several_labels: labels.any(|label| Some(label) != first_label),
            is_watcher_seated,
            is_of_a_dead_run: survivors.is_empty() && !is_watcher_seated,
        }
    }

    /// By rank.
    fn conditions(&self) -> Vec<Condition> {
        // A living member writes its seat again if the store has lost it.
        let restored_by =
            (self.incomplete_since).map(|since| since + restoration_time(self.settings.ttl));
        let is_overdue = self.is_long_in_touch && restored_by.is_some_and(|due| due <= self.now);
        let condition = |(rank, seat): (u64, &Option<Seat>)| match seat {
            _ if self.agreement.departed.0.contains(&rank) => Condition::Finished,
            None if is_overdue => Condition::Silent,
            None => Condition::Alive,
            Some(seat) => match self.answers.last_of(&seat.member) {
                Some(Message::Finished(_)) => Condition::Finished,
                Some(Message::Withdrawn) => Condition::Withdrawn,
                _ if self.answers.has_died(&seat.member) => Condition::Dead,
                _ if self.is_gone(&seat.member) => Condition::Silent,
                Some(Message::Join(_)) => Condition::Joining,
                Some(Message::Stopping(_) | Message::Died) | None => Condition::Alive,
            },
        };
        (0..).zip(self.seats).map(condition).collect()
    }

    /// The members of the latest generation who keep their claim to a rank, each with that rank.
    fn survivors(&self, conditions: &[Condition]) -> HashMap<&str, u32> {
        let living = (0..)
            .zip(self.seats)
            .zip(conditions)
            .filter(|((rank, _), condition)| {
                matches!(condition, Condition::Alive | Condition::Joining)
                    && !self.agreement.has_lost(*rank)
            });
        (living.filter_map(|((rank, seat), _)| Some((&*seat.as_ref()?.member, rank)))).collect()
    }

    fn candidates(&self, survivors: &HashMap<&str, u32>) -> Vec<Candidate<'_>> {
        let answers = self.answers.to_round(&self.agreement.round).into_iter();
        let answers = answers.filter(|(member, _)| !self.is_gone(member));
        let candidates = answers.map(|(member, answer)| Candidate {
            member,
            label: &answer.label,
            claim: answer.fixed_rank.or(survivors.get(member).copied()),
            is_fixed: answer.fixed_rank.is_some(),
            order: answer.order,
        });
        candidates.collect()
    }

    /// Whether a generation could form. Those who were cut off together do not fall silent at quite the same time.
    fn are_enough(&self, survivors: &HashMap<&str, u32>, candidates: &[Candidate<'_>]) -> bool {
        let is_barred = |rank: u32| {
            let seat = self.seats.get(rank as usize).and_then(Option::as_ref);
            seat.is_some_and(|seat| self.agreement.is_barred(&seat.label))
        };
        let staying = survivors.iter().filter(|(_, rank)| !is_barred(**rank));
        let living =
            (staying.map(|(member, _)| *member)).chain(candidates.iter().map(|one| one.member));
        let living = HashSet::<_>::from_iter(living.filter(|member| !(self.is_fading)(member)));
        living.len() >= self.settings.min as usize
    }

    fn answer_of(&self, member: &str) -> Option<&Answer> {
        self.answers.last_of(member)?.answer()
    }

    /// While a generation runs, its members do not answer, and the record speaks for them.
    fn greatest_size(&self, candidates: &[Candidate<'_>]) -> u32 {
        if !self.settings.policy.takes_any_max() {
            return self.settings.max;
        }
        let answers = (candidates.iter()).filter_map(|candidate| self.answer_of(candidate.member));
        let seated = self.agreement.running().map(|_| self.agreement.terms.max);
        let greatest = answers.map(|answer| answer.max).chain(seated).max();
        greatest.unwrap_or(self.settings.max).max(self.settings.min)
    }

    fn stopping(&self, conditions: &[Condition]) -> u32 {
        let is_awaited = self.settings.policy.memory_of_outsiders().is_some();
        let stopping = (0..).zip(conditions).filter(|(rank, condition)| {
            is_awaited && **condition == Condition::Alive && self.agreement.has_lost(*rank)
        });
        stopping.count() as u32
    }

    /// The members that may yet answer a round, but for those in `seats`. Those who have answered come first.
    fn outsiders<'a>(
        &self,
        candidates: &[Candidate<'_>],
        seats: impl Iterator<Item = &'a Seat>,
    ) -> Vec<String> {
        if self.settings.policy.memory_of_outsiders().is_none() {
            return Vec::new();
        }
        let mut seen = HashSet::<_>::from_iter(seats.map(|seat| &*seat.member));
        if seen.is_empty() {
            // Nobody asks before the first generation.
            return Vec::new();
        }
        let earlier = (self.agreement.outsiders.iter()).filter(|id| !(self.is_forgotten)(id));
        let earlier = earlier.chain(self.seats.iter().flatten().map(|seat| &seat.member));
        let earlier = earlier.map(String::as_str).filter(|member| {
            !matches!(
                self.answers.last_of(member),
                Some(Message::Finished(_) | Message::Withdrawn)
            ) && !self.answers.has_died(member)
        });
        let all = candidates
            .iter()
            .map(|candidate| candidate.member)
            .chain(earlier);
        let outside = all
            .filter(|member| seen.insert(member))
            .take(MOST_OUTSIDERS);
        let mut outsiders = Vec::from_iter(outside.map(str::to_owned));
        outsiders.sort_unstable();
        outsiders
    }

    fn awaited(&self, survivors: &HashMap<&str, u32>) -> Unanswered {
        let owes_an_answer = |member: &str| match self.answers.last_of(member) {
            Some(Message::Join(answer)) => answer.round != self.agreement.round,
            _ => true,
        };
        let others = self.answers.joining().map(|(member, _)| member);
        let others =
            others.filter(|member| !survivors.contains_key(member) && !self.is_gone(member));
        Unanswered {
            survivors: survivors
                .keys()
                .filter(|member| owes_an_answer(member))
                .count(),
            others: others.filter(|member| owes_an_answer(member)).count(),
        }
    }

    /// A member that has finished and gone cannot say so again, so the record must remember it.
    fn note_departed(&self, conditions: &[Condition], next: &mut Agreement) {
        for ((rank, seat), condition) in (0..).zip(self.seats).zip(conditions) {
            if *condition == Condition::Finished
                && seat.as_ref().is_some_and(|seat| self.is_gone(&seat.member))
                && next.departed.0.len() < MOST_DEPARTED_RANGES
            {
                next.departed.0.insert(rank..rank + 1);
            }
        }
    }

    fn end_if_due(
        &self,
        conditions: &[Condition],
        are_enough: impl Fn() -> bool,
        next: &mut Agreement,
    ) {
        use Condition::{Dead, Joining, Silent, Withdrawn};
        let [silent, dead, withdrawn, joining] = [Silent, Dead, Withdrawn, Joining].map(|wanted| {
            let seats = (0..).zip(self.seats).zip(conditions);
            let seats = seats
                .filter(|((rank, _), condition)| **condition == wanted && !next.has_lost(*rank));
            Vec::from_iter(seats.map(|((rank, seat), _)| {
                (rank, seat.as_ref().map_or("unknown", |seat| &seat.label))
            }))
        });
        let (noun, ttl) = (self.settings.policy.nouns().member, self.settings.ttl);
        let have = |lost: &[(u32, &str)], what: &str| {
            let verb = if lost.len() == 1 { "has" } else { "have" };
            format!("{} {verb} {what}", named(noun, lost))
        };
        let losses = [
            (
                Silent,
                &silent,
                have(&silent, &format!("been silent for {ttl:?}")),
            ),
            (Dead, &dead, have(&dead, "died")),
            (
                Withdrawn,
                &withdrawn,
                format!("{} left", named(noun, &withdrawn)),
            ),
        ];
        let losses = losses.into_iter().filter(|(_, lost, _)| !lost.is_empty());
        let unheard = silent.len() + dead.len();
        let runs_on = unheard > 0
            && next.running().is_some()
            && withdrawn.is_empty()
            && joining.is_empty()
            && !self.settings.policy.ends_on_silence(are_enough());
        next.silence = runs_on.then(|| Silence {
            members: unheard as u32,
            cause: Vec::from_iter(losses.clone().map(|(.., text)| text)).join("; "),
            is_sudden: silent.is_empty(),
        });
        for (condition, lost, text) in losses.filter(|_| !runs_on) {
            let seat = lost
                .first()
                .and_then(|(rank, _)| self.seats.get(*rank as usize)?.as_ref());
            let loss = Loss {
                label: seat.map(|seat| seat.label.clone()),
                is_silent: condition != Withdrawn,
                is_sudden: condition == Dead,
                text,
            };
            next.lose(loss, lost.iter().map(|(rank, _)| *rank), self.fresh);
        }
        if !joining.is_empty() {
            next.end(
                format!("{} joined again", named(noun, &joining)),
                [],
                self.fresh,
            );
        }
        if !conditions.is_empty() && conditions.iter().all(|is| *is == Condition::Finished) {
            next.end("all its members have left".into(), [], self.fresh);
        }
    }

    /// Whether the `prospect` forms now, and else why not.
    fn readiness(
        &self,
        prospect: Prospect,
        awaited: Unanswered,
        conditions: &[Condition],
        next: &Agreement,
    ) -> Reason {
        let settings = self.settings;
        let Prospect {
            size,
            is_full,
            has_survivor,
        } = prospect;
        if size < settings.min as usize {
            return Reason::TooFew;
        }
        let (most_answers, reached) = self.most_answers;
        let last_arrival = if next.waiting as usize > most_answers {
            self.now
        } else {
            reached
        };
        let knows_of_the_end =
            |is: &Condition| matches!(is, Condition::Joining | Condition::Withdrawn);
        let delays = [
            (!conditions.iter().all(knows_of_the_end)).then(|| {
                (
                    Delay::Fence,
                    self.round_began,
                    settings.policy.record_validity(),
                )
            }),
            (awaited.survivors > 0 || next.stopping > 0 || (awaited.others > 0 && !is_full))
                .then_some((Delay::Rejoin, self.round_began, settings.rejoin)),
            (!is_full && !has_survivor).then_some((Delay::Settle, last_arrival, settings.settle)),
            (self.last_loss).map(|loss| (Delay::Restoration, loss, restoration_time(settings.ttl))),
        ];
        let ends = (delays.into_iter().flatten())
            .map(|(delay, since, wait)| (delay, since.checked_add(wait)));
        match ends.max_by_key(|(_, end)| (end.is_none(), *end)) {
            Some((delay, end)) if end.is_none_or(|end| end > self.now) => {
                Reason::Delayed(delay, end)
            }
            _ => Reason::Formed,
        }
    }
}

#[cfg(test)]
mod tests;
