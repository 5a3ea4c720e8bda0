//! One member's part in the protocol, without I/O or a clock.
//!
//! The driver asks for the [next action](Machine::next_action), carries it out, and reports back. The machine
//! has one request open at a time. It works in *passes*, each of which goes through these stages, and ends
//! in a wait:
//!
//! ```text
//! read the record -> restore it, if the store has lost it -> enter, if this member has not yet
//!     -> adopt it -> end the generation, if the application wants that -> keep the seat -> answer
//!     -> watch the watcher, or be it
//! ```
//!
//! A stage that changes the record goes back to the second one, with what its `compare_set` found.

pub(super) mod decision;
mod formation;
mod io;
mod states;
#[cfg(test)]
mod tests;
pub(super) mod timers;
mod watcher;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use store_core::{Bytes, Error, ErrorKind, Result};

use super::agreement::{Agreement, Formed, Loss, Outcome, Seat, Terms, named};
use super::answers::{Answer, Entry, Message, log_at};
use super::keys::Keys;
use super::settings::Settings;
use crate::encoding::to_json;
use crate::parts::{Election, Observer, Record, look_interval};
use decision::{Decision, Reason};
pub(super) use io::{Action, Departure, Event, Request, Response, Wishes};
use states::{OwnSeat, State, Step};
use timers::{Timer, Timers};
use watcher::{Context, Watcher};

const DEPUTIES: u64 = 128;

pub(super) struct Machine {
    id: String,
    /// Counts on from this member's random number, and so gives ids that no other member has.
    last_fresh: u64,
    settings: Settings,
    keys: Keys,
    state: State,
    timers: Timers,
    wishes: Wishes,
    /// The latest record that this member has taken part in. It is the default while the member is entering.
    record: Record<Agreement>,
    has_entered: bool,
    outcome: Option<Outcome>,
    /// The tag of the latest generation.
    tag: Option<String>,
    /// When the store was last found to have lost writes.
    last_loss: Option<Instant>,
    own_seat: Option<OwnSeat>,
    /// The list in which this member has last looked for itself.
    examined: String,
    /// This member's latest entry in the log, with its key.
    own_entry: Option<(String, Entry)>,
    /// How many of those whom the application has found dead are in a log.
    deaths_told: usize,
    /// Whether the next pass answers the round, also if it does not read the record.
    is_answer_due: bool,
    observer: Observer,
    watcher: Option<Watcher>,
    queued: VecDeque<(Request, Step)>,
    open: Option<Step>,
    events: Vec<Event>,
}

/// Whether trying again could help.
pub(super) fn may_pass(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), Timeout | Unreachable | ConnectionLost | Io)
}

/// Chooses about [`DEPUTIES`] of so many `members` by their `random` numbers, and so from all racks alike.
fn is_deputy(random: u64, members: u32) -> bool {
    u128::from(random) * u128::from(members) < u128::from(DEPUTIES) << u64::BITS
}

/// What calls on a generation's store fail with once its member has left.
pub(super) fn has_left() -> Error {
    Error::new(ErrorKind::Aborted, "this member has left")
}

/// What the driver calls.
impl Machine {
    /// `random` must differ among members. The member must give signs of life under its [`id`](Self::id)
    /// before the first action.
    pub(super) fn new(settings: Settings, random: u64, now: Instant) -> Self {
        let mut timers = Timers::default();
        timers.set(Timer::ReadRecord, now);
        Self {
            id: format!("{random:016x}"),
            last_fresh: random,
            keys: Keys::new(&settings.name),
            settings,
            state: State::Entering,
            timers,
            wishes: Wishes::default(),
            record: Record::default(),
            has_entered: false,
            outcome: None,
            tag: None,
            last_loss: None,
            own_seat: None,
            examined: String::new(),
            own_entry: None,
            deaths_told: 0,
            is_answer_due: false,
            observer: Observer::default(),
            watcher: None,
            queued: VecDeque::new(),
            open: None,
            events: Vec::new(),
        }
    }

    pub(super) fn id(&self) -> &str {
        &self.id
    }

    /// The latest record, once this member has taken part.
    pub(super) fn agreement(&self) -> Option<&Agreement> {
        self.has_entered.then_some(&self.record)
    }

    /// How the membership was closed, if it was.
    pub(super) fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref()
    }

    pub(super) fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    /// Whether the member has yet to begin its departure, or to fail.
    pub(super) fn is_taking_part(&self) -> bool {
        matches!(self.state, State::Entering | State::Waiting | State::Seated)
    }

    pub(super) fn gives_signs_of_life(&self) -> bool {
        !matches!(self.state, State::Tidying { .. } | State::Stopped(_))
    }

    /// Whether the answer to the open request is the record.
    pub(super) fn is_asking_for_record(&self) -> bool {
        matches!(self.open, Some(Step::Record | Step::Change { .. }))
    }

    pub(super) fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub(super) fn next_action(&mut self, now: Instant) -> Action {
        if self.timers.is_due(Timer::GiveUp, now) {
            self.give_up(now);
        }
        if self.queued.is_empty() && self.timers.next_pass(now) <= now {
            self.begin_pass(now);
        }
        if let Some((request, step)) = self.queued.pop_front() {
            self.open = Some(step);
            let deadline = self.timers.get(Timer::GiveUp);
            return Action::Call { request, deadline };
        }
        if let State::Stopped(result) = &self.state {
            return Action::Stop(result.clone());
        }
        let round_over = self
            .agreement()
            .map(|agreement| agreement.round_over_key(&self.keys));
        let keys = round_over
            .into_iter()
            .chain(self.watcher.iter().flat_map(Watcher::awaited_keys));
        Action::Wait {
            until: self.timers.next_pass(now),
            keys: keys.collect(),
        }
    }

    /// Takes the outcome of the open request.
    pub(super) fn respond(&mut self, response: Result<Response>, now: Instant) {
        let outcome = match self.open.take() {
            None => Ok(()),
            Some(step @ (Step::Sweep | Step::Cleanup)) => {
                crate::keys::log_cleanup_error(response);
                self.resume(step, Response::default(), now)
            }
            Some(step) => response.and_then(|response| self.resume(step, response, now)),
        };
        if let Err(error) = outcome {
            self.fail(error, now);
        }
    }

    /// An awaited key has come, or the record may have changed in some other way.
    pub(super) fn wake(&mut self, now: Instant) {
        self.timers.set(Timer::ReadRecord, now);
        self.timers.set(Timer::Look, now);
    }

    /// Takes what the application now wants. A departure cuts the open request short.
    pub(super) fn wish(&mut self, wishes: Wishes, now: Instant) {
        // At each change of generation all members begin and stop joining, which is not worth a read each.
        match (wishes.differ_only_in_joining(&self.wishes), &self.state) {
            (true, State::Seated) if wishes.join_after.is_none() => {}
            (true, State::Waiting) => {
                self.is_answer_due = true;
                self.timers.set(Timer::Look, now);
            }
            _ => self.wake(now),
        }
        if let Some(departure) = wishes.departure.clone().filter(|_| self.is_taking_part()) {
            self.abandon_pass(now);
            self.timers.set(Timer::Pause, None);
            let time = timers::departure_time(self.settings.ttl, self.settings.store.timeout());
            self.timers.set(Timer::GiveUp, now + time);
            self.state = State::Departing(departure);
            if !self.has_entered {
                self.begin_tidying(Ok(()), now);
            }
        }
        self.wishes = wishes;
    }

    /// A request has failed, or the member's signs of life cannot be given.
    pub(super) fn fail(&mut self, error: Error, now: Instant) {
        self.abandon_pass(now);
        match &self.state {
            State::Tidying { result, .. } | State::Stopped(result) => {
                tracing::debug!("old keys are left in the store: {error}");
                self.state = State::Stopped(result.clone());
            }
            _ if may_pass(&error) => {
                tracing::debug!("a pass of the membership failed: {error}");
                (self.timers).set(Timer::Pause, now + timers::retry_pause(self.settings.ttl));
            }
            _ => self.begin_tidying(Err(error), now),
        }
    }

    /// The member goes on with a new handle, on a store that may have lost its data.
    pub(super) fn reopened(&mut self, now: Instant) {
        (self.observer, self.watcher) = (Observer::default(), None);
        self.abandon_pass(now);
    }
}

/// The stages of a pass.
impl Machine {
    fn begin_pass(&mut self, now: Instant) {
        self.timers.set(Timer::Look, None);
        self.timers.set(Timer::Form, None);
        let is_answer_due = std::mem::take(&mut self.is_answer_due);
        match &mut self.state {
            State::Stopped(_) => {}
            State::Tidying {
                result,
                last_prefix,
            } => match last_prefix.take() {
                Some(prefix) => self.clean_up(Request::DeletePrefix(prefix)),
                None => self.state = State::Stopped(result.clone()),
            },
            State::Waiting | State::Seated
                if self.watcher.is_none() && !self.timers.is_due(Timer::ReadRecord, now) =>
            {
                match is_answer_due {
                    true => self.act_on_the_last_record(now),
                    false => self.watch(now),
                }
            }
            _ => {
                (self.timers).set(
                    Timer::ReadRecord,
                    now + timers::record_interval(self.settings.ttl),
                );
                self.get(self.keys.record.clone(), Step::Record);
            }
        }
    }

    fn resume(&mut self, step: Step, response: Response, now: Instant) -> Result<()> {
        match step {
            Step::Record => self.restore(Record::parse(response.value())?, now),
            Step::Change { before, round } => {
                let found = Record::parse(response.value())?;
                if let Some(after) = &found {
                    self.changed(*before, after, &round);
                }
                self.restore(found, now);
            }
            Step::RivalsWatcher(rival) => {
                let ttl = Duration::from_millis(rival.terms.ttl_ms).max(self.settings.ttl);
                self.observer.observe(response.look()?, ttl);
                self.judge_rival(&rival, ttl, now)?;
            }
            Step::OwnRank(formed) => {
                if let Some(rank) = response.json()? {
                    self.take_seat(&formed, rank);
                }
                self.examined = formed.list;
                self.act(now);
            }
            Step::OwnSeat => {
                self.own_seat
                    .iter_mut()
                    .for_each(|own| own.is_stored = true);
                self.answer(now);
            }
            Step::OwnEntry(entry) => match response.json()?.as_ref() == Some(&entry) {
                true => self.after_saying(now),
                false => self.append(entry),
            },
            Step::EntryNumber(entry) => {
                let key = log_at(&self.record.next_keys(&self.keys))
                    .entry_key(response.sum.unsigned_abs());
                self.call(
                    Request::Set(vec![(key.clone(), to_json(&entry))]),
                    Step::Entry(key, entry),
                );
            }
            Step::Entry(_, entry) if entry.message == Message::Died => {
                self.deaths_told += 1;
                self.answer(now);
            }
            Step::Entry(key, entry) => {
                self.own_entry = Some((key, entry));
                self.after_saying(now);
            }
            Step::WatchersSigns => {
                self.observer.observe(response.look()?, self.settings.ttl);
                self.stand_if_open(now);
            }
            Step::Watching => self.go_on_watching(response, now)?,
            Step::List(next) => self.change(&self.record.clone(), *next),
            Step::CountLeft => {
                let left = response.sum.unsigned_abs();
                // The record is read again, so that of one who leaves and one who is lost meanwhile, either sees the other.
                self.get(self.keys.record.clone(), Step::LastRecord { left });
            }
            Step::LastRecord { left } => self.delete_store_if_last(response.json()?, left, now),
            Step::Sweep => (self.own_seat.iter_mut()).for_each(|own| own.is_swept = true),
            Step::Cleanup => {}
        }
        Ok(())
    }

    /// Goes on with the record that was `found`, unless this member knows a later one, or there is none.
    fn restore(&mut self, found: Option<Record<Agreement>>, now: Instant) {
        let expected = match found {
            Some(found) if !self.has_entered => return self.enter(found, now),
            Some(found) if !found.gives_way_to(&self.record) => return self.adopt(found, now),
            outdated => outdated.map(|found| found.bytes().clone()),
        };
        let next = match self.has_entered {
            true => Agreement {
                restored: self.record.restored + 1,
                ..(*self.record).clone()
            },
            false => Agreement {
                watcher: Some(self.id.clone()),
                ..Agreement::new(0, self.settings.terms(), &self.fresh())
            },
        };
        self.replace(expected.unwrap_or_default(), next, Step::Record);
    }

    /// The first record that a member finds may be that of another run, closed, dead or alive.
    fn enter(&mut self, found: Record<Agreement>, now: Instant) {
        match &found.outcome {
            Some(Outcome::Succeeded) if !self.settings.policy.is_repeatable() => {
                self.outcome = Some(Outcome::Succeeded);
                self.tag = found.formed.as_ref().map(|formed| formed.tag.clone());
                self.fail(self.closed("has succeeded before"), now);
            }
            Some(_) => {
                let again = Agreement {
                    origin: found.origin.clone(),
                    is_provisional: false,
                    restored: found.restored,
                    barred: found.barred.clone(),
                    state: found.state.clone(),
                    ..Agreement::new(
                        found.run.saturating_add(1),
                        self.settings.terms(),
                        &self.fresh(),
                    )
                };
                self.clean_up(Request::DeletePrefix(self.keys.run(found.run)));
                self.replace(found.bytes().clone(), again, Step::Record);
            }
            None if self.settings.agrees_with(found.terms) => self.adopt(found, now),
            None => {
                let watcher = Vec::from_iter(found.watcher.clone());
                self.call(Request::Look(watcher), Step::RivalsWatcher(found.into()));
            }
        }
    }

    /// Takes the place of a run with other terms if that is dead, and fails if it is alive.
    fn judge_rival(
        &mut self,
        rival: &Record<Agreement>,
        ttl: Duration,
        now: Instant,
    ) -> Result<()> {
        // By then a living member would have replaced a dead watcher.
        if !self.observer.was_in_touch(ttl / 2) {
            self.rest(None, now);
            return Ok(());
        }
        if Election::of(rival.watcher.as_deref(), &self.id, &self.observer) != Election::Open {
            return Err(self.disagreement(rival.terms));
        }
        let (mut next, cause) = (
            (**rival).clone(),
            "a run with other settings took its place",
        );
        next.end(cause.into(), [], &self.fresh());
        next.terms = self.settings.terms();
        self.change(rival, next);
        Ok(())
    }

    /// Brings this member's own state up to the record.
    fn adopt(&mut self, found: Record<Agreement>, now: Instant) {
        let had_entered = std::mem::replace(&mut self.has_entered, true);
        if had_entered && found.origin == self.record.origin && found.run != self.record.run {
            return self.stop_following(self.closed("has failed, and was started again"), now);
        }
        let before = std::mem::replace(&mut self.record, found);
        if had_entered {
            self.note_changes(&before, now);
        } else {
            self.state = State::Waiting;
        }
        self.outcome.clone_from(&self.record.outcome);
        self.tag = (self.record.formed.as_ref()).map(|formed| formed.tag.clone());
        match &self.record.outcome {
            Some(Outcome::Succeeded) => {
                return self.stop_following(self.closed("has succeeded"), now);
            }
            Some(Outcome::Failed(cause)) => {
                return self.stop_following(self.closed(&format!("has failed: {cause}")), now);
            }
            None if !self.settings.agrees_with(self.record.terms) => {
                return self.stop_following(self.disagreement(self.record.terms), now);
            }
            None => {}
        }
        if had_entered && before.number() + 2 < self.record.number() {
            // This member was away, and may have written where the watcher had already deleted.
            for number in [before.number(), before.number() + 1] {
                self.clean_up(Request::DeletePrefix(
                    self.keys.generation(before.run, number),
                ));
            }
        }
        match self
            .record
            .running()
            .filter(|formed| formed.list != self.examined)
            .cloned()
        {
            Some(formed) => {
                let key = self.record.list_keys(&self.keys, &formed).rank_of(&self.id);
                self.get(key, Step::OwnRank(formed));
            }
            None => self.act(now),
        }
    }

    fn note_changes(&mut self, before: &Agreement, now: Instant) {
        let record = &*self.record;
        if record.running().is_some() && before.silence != record.silence {
            let cause = record.silence.as_ref().map(|silence| silence.cause.clone());
            let number = record.number();
            self.events.push(Event::Silence { number, cause });
        }
        if (&before.origin, before.restored) != (&record.origin, record.restored) {
            self.last_loss = Some(now);
            self.own_seat
                .iter_mut()
                .for_each(|own| own.is_stored = false);
        }
        let running = record
            .running()
            .map(|formed| record.list_keys(&self.keys, formed));
        let Some(own) = self
            .own_seat
            .as_ref()
            .filter(|own| running.as_ref() != Some(&own.list))
        else {
            return;
        };
        let cause = match before.origin == record.origin {
            _ if matches!(self.state, State::Waiting) => return,
            true => record.cause_of(own.number),
            false => {
                let message = format!(
                    "generation {} has ended because the store lost its data, and another list took its place",
                    own.number
                );
                tracing::warn!("{message}");
                Error::new(ErrorKind::Aborted, message)
            }
        };
        self.events.push(Event::Unseated(cause));
        if matches!(self.state, State::Seated) {
            self.state = State::Waiting;
        }
    }

    fn take_seat(&mut self, formed: &Formed, rank: u32) {
        self.own_seat = Some(OwnSeat {
            number: formed.number,
            rank,
            size: formed.size,
            list: self.record.list_keys(&self.keys, formed),
            seat: Seat::new(&self.id, &self.settings.label),
            is_stored: true,
            is_swept: false,
        });
        let formed = formed.clone();
        self.events.push(Event::Seated { formed, rank });
        match self.state {
            // The others would wait for this member.
            State::Departing(Departure::Leave) => {
                self.state = State::Departing(Departure::Quit("left before it began".into()));
            }
            State::Departing(_) => {}
            _ => self.state = State::Seated,
        }
    }

    /// Does what the application wants, now that this member is up to date.
    fn act(&mut self, now: Instant) {
        self.events.push(Event::Record);
        self.act_on_the_last_record(now);
    }

    fn act_on_the_last_record(&mut self, now: Instant) {
        if let Some(own) = &self.own_seat
            && own.number < self.record.number()
            && !own.is_swept
        {
            // The others have gone on without this member, and may have deleted before its last writes arrived.
            let keys = own.list.0.clone();
            self.call(Request::DeletePrefix(keys), Step::Sweep);
        }
        if let State::Departing(departure) = &self.state {
            return self.depart(departure.clone(), now);
        }
        if let (Some(what), Some(rank)) = (&self.wishes.notice, self.own_rank()) {
            let (mut next, cause) = (
                (*self.record).clone(),
                format!("{} {what}", self.own_name()),
            );
            next.take_notice(self.own_loss(cause), rank, &self.fresh());
            return self.change(&self.record.clone(), next);
        }
        let Some(own) = &mut self.own_seat else {
            return self.answer(now);
        };
        let (number, wishes) = (own.number, &self.wishes);
        let aborted = wishes
            .abort
            .as_ref()
            .filter(|(aborted, _)| *aborted == number);
        let what = (aborted.map(|(_, reason)| format!("aborted it: {reason}")))
            .or_else(|| (wishes.join_after >= Some(number)).then(|| "joined again".into()));
        if let (State::Seated, Some(what)) = (&self.state, what) {
            let (mut next, cause) = (
                (*self.record).clone(),
                format!("{} {what}", self.own_name()),
            );
            next.end(cause, [], &self.fresh());
            return self.change(&self.record.clone(), next);
        }
        if let Some((_, note)) = wishes
            .note
            .as_ref()
            .filter(|(of, note)| *of == number && *note != own.seat.note)
        {
            (own.seat.note, own.is_stored) = (note.clone(), false);
        }
        if own.is_stored || number != self.record.number() {
            return self.answer(now);
        }
        let seat = (own.list.seat(own.rank), to_json(&own.seat));
        self.call(Request::Set(vec![seat]), Step::OwnSeat);
    }

    fn answer(&mut self, now: Instant) {
        if let Some(member) = self.wishes.dead.get(self.deaths_told).cloned() {
            let message = Message::Died;
            return self.append(Entry { member, message });
        }
        if self.wishes.has_finished {
            return self.say_finished();
        }
        if matches!(self.state, State::Seated) {
            return self.watch(now);
        }
        let statement = self.wishes.statement.clone();
        if self.wishes.join_after.is_none() {
            let aborted = self.wishes.abort.as_ref().map(|(number, _)| *number);
            return match aborted == Some(self.record.number()) && !statement.is_null() {
                true => self.say(Message::Stopping(statement)),
                false => self.watch(now),
            };
        }
        self.say(Message::Join(Answer {
            round: self.record.round.clone(),
            label: self.settings.label.clone(),
            fixed_rank: self.settings.fixed_rank,
            order: self.settings.order,
            max: self.settings.max,
            tag: self.settings.tag.clone(),
            statement,
        }));
    }

    fn say_finished(&mut self) {
        self.say(Message::Finished(self.wishes.statement.clone()));
    }

    /// Puts a message in the log, unless it is there.
    fn say(&mut self, message: Message) {
        let (prefix, member) = (self.record.next_keys(&self.keys), self.id.clone());
        let entry = Entry { member, message };
        match &self.own_entry {
            Some((key, said)) if key.starts_with(&prefix) && *said == entry => {
                self.get(key.clone(), Step::OwnEntry(entry));
            }
            _ => self.append(entry),
        }
    }

    fn append(&mut self, entry: Entry) {
        let counter = log_at(&self.record.next_keys(&self.keys))
            .counter_key()
            .to_owned();
        self.call(Request::Add(counter, 1), Step::EntryNumber(entry));
    }

    fn after_saying(&mut self, now: Instant) {
        match self.state {
            State::Departing(_) => self.begin_tidying(Ok(()), now),
            _ => self.watch(now),
        }
    }

    fn watch(&mut self, now: Instant) {
        if self.record.watcher.as_ref() == Some(&self.id) {
            let (watcher, cx) = self.as_watcher(now);
            let request = watcher.begin(&cx);
            return self.call(request, Step::Watching);
        }
        self.watcher = None;
        let interval = match self.watches_closely() {
            true => look_interval(self.settings.ttl),
            false => self.settings.ttl,
        };
        let is_look_due = self.observer.is_look_due(interval, now);
        match self.record.watcher.clone().filter(|_| is_look_due) {
            Some(watcher) => self.call(Request::Look(vec![watcher]), Step::WatchersSigns),
            None => self.stand_if_open(now),
        }
    }

    /// Whether this member looks at the watcher often enough to take its place. The deputies do, and so does whoever has
    /// missed a sign of the watcher's, since all deputies may have died with it.
    fn watches_closely(&self) -> bool {
        let is_fading = |id: &String| self.observer.is_fading(id, self.settings.ttl);
        is_deputy(self.last_fresh, self.members()) || self.record.watcher.iter().all(is_fading)
    }

    fn stand_if_open(&mut self, now: Instant) {
        let watcher = (self.record.watcher.as_ref()).filter(|id| !self.wishes.dead.contains(id));
        if Election::of(watcher.map(String::as_str), &self.id, &self.observer) != Election::Open {
            return self.rest(None, now);
        }
        let mut next = (*self.record).clone();
        next.watcher = Some(self.id.clone());
        // The answers so far may be those of a run that died with its watcher.
        if next.running().is_none() {
            next.begin_round(&self.fresh());
        }
        self.change(&self.record.clone(), next);
    }

    fn as_watcher(&mut self, now: Instant) -> (&mut Watcher, Context<'_>) {
        let cx = Context {
            now,
            settings: &self.settings,
            keys: &self.keys,
            agreement: &self.record,
            observer: &mut self.observer,
        };
        (self.watcher.get_or_insert_with(|| Watcher::new(now)), cx)
    }

    fn go_on_watching(&mut self, response: Response, now: Instant) -> Result<()> {
        let (id, fresh, last_loss) = (self.id.clone(), self.fresh(), self.last_loss);
        let (watcher, mut cx) = self.as_watcher(now);
        if let Some(request) = watcher.take(response, &mut cx)? {
            self.call(request, Step::Watching);
            return Ok(());
        }
        let Decision {
            next, reason, list, ..
        } = watcher.decide(&cx, &id, &fresh, last_loss);
        tracing::trace!(
            "the watcher of {:?} decides: {reason:?}",
            self.settings.name
        );
        match (reason, &next.formed) {
            (Reason::Formed, Some(formed)) => {
                let keys = next.list_keys(&self.keys, formed);
                let pairs = (0..).zip(&list).flat_map(|(rank, seat)| {
                    [
                        (keys.seat(rank), to_json(seat)),
                        (keys.rank_of(&seat.member), to_json(&rank)),
                    ]
                });
                self.call(Request::Set(pairs.collect()), Step::List(next.into()));
            }
            _ if next != *self.record => self.change(&self.record.clone(), next),
            (Reason::Delayed(_, due), _) => self.rest(due, now),
            _ => self.rest(None, now),
        }
        Ok(())
    }

    /// What follows from a change that may have been this member's.
    fn changed(&mut self, before: Agreement, after: &Agreement, round: &str) {
        let has_begun_round = before.round != round && after.round == round;
        if has_begun_round {
            self.clean_up(Request::Set(vec![(
                before.round_over_key(&self.keys),
                Vec::new(),
            )]));
        }
        if after.watcher.as_ref() == Some(&self.id) && before.watcher != after.watcher {
            self.clean_up(Request::Forget(Vec::from_iter(before.watcher.clone())));
        }
        if has_begun_round && after.number() > before.number() {
            let dead =
                (self.watcher.as_ref()).map_or_else(Vec::new, |own| own.gone(&self.observer));
            self.events.push(Event::Formed {
                before: before.into(),
                dead,
            });
        }
    }

    /// Ends a pass. News that came during it stays due.
    fn rest(&mut self, forms_at: Option<Instant>, now: Instant) {
        let mut interval = look_interval(self.settings.ttl);
        if self.watcher.is_some() {
            interval = timers::watchers_look_interval(self.settings.ttl);
            let pause = timers::watchers_pause(self.settings.ttl, self.members());
            self.timers.set(Timer::Pause, now + pause);
        }
        let next_pass = match self.watcher.is_some() || self.watches_closely() {
            true => Some(self.observer.next_look(interval, now)),
            false => self.timers.get(Timer::ReadRecord),
        };
        let news = self.timers.get(Timer::Look);
        self.timers.set(Timer::Look, news.or(next_pass));
        self.timers.set(Timer::Form, forms_at);
    }

    /// The next pass begins afresh, with the record.
    fn abandon_pass(&mut self, now: Instant) {
        self.open = None;
        self.queued.clear();
        self.wake(now);
    }
}

/// A member's end.
impl Machine {
    fn depart(&mut self, departure: Departure, now: Instant) {
        let (mut next, rank) = ((*self.record).clone(), self.own_rank());
        if let Departure::Quit(what) | Departure::Fail(what) = &departure {
            let name = rank.map_or_else(|| self.settings.label.clone(), |_| self.own_name());
            let (cause, fresh) = (format!("{name} {what}"), self.fresh());
            // Neither a spare nor a member that was written off speaks for all.
            let speaks_for_all =
                rank.is_some() || (self.own_seat.is_none() && next.running().is_none());
            match (rank, &self.wishes.notice) {
                // The departure has overtaken the notice.
                (Some(rank), Some(_)) => {
                    next.take_notice(self.own_loss(cause.clone()), rank, &fresh)
                }
                (Some(rank), None) => next.lose(self.own_loss(cause.clone()), [rank], &fresh),
                (None, _) => {}
            }
            if matches!(departure, Departure::Fail(_)) && speaks_for_all {
                next.close(Outcome::Failed(cause), &fresh);
            }
        }
        next.watcher.take_if(|watcher| *watcher == self.id);
        match departure {
            _ if next != *self.record => self.change(&self.record.clone(), next),
            _ if next.outcome.is_some() => self.begin_tidying(Ok(()), now),
            // The message comes last, or the watcher might end the generation with a vaguer cause.
            Departure::Leave => self.say_finished(),
            Departure::Quit(_) | Departure::Fail(_) => self.say(Message::Withdrawn),
        }
    }

    /// The membership is closed, or is no longer this member's. One that was departing has nothing left to do.
    fn stop_following(&mut self, error: Error, now: Instant) {
        let is_departing = matches!(self.state, State::Departing(_));
        self.begin_tidying(if is_departing { Ok(()) } else { Err(error) }, now);
    }

    fn give_up(&mut self, now: Instant) {
        let time = timers::departure_time(self.settings.ttl, self.settings.store.timeout());
        let timeout = Error::timeout(time).with_store(self.settings.store.url());
        self.timers.set(Timer::GiveUp, None);
        self.abandon_pass(now);
        match self.state {
            State::Departing(_) => self.begin_tidying(Err(timeout), now),
            _ => self.fail(timeout, now),
        }
    }

    fn begin_tidying(&mut self, result: Result<()>, now: Instant) {
        self.timers = Timers::default();
        self.timers.set(Timer::GiveUp, now + timers::TIDYING);
        self.watcher = None;
        self.clean_up(Request::Forget(vec![self.id.clone()]));
        if self.has_entered && self.record.outcome.is_some() {
            // Each member does this, after its own last write. Only the first finds much.
            self.clean_up(Request::DeletePrefix(self.keys.run(self.record.run)));
        }
        // No later generation may come to delete this one's store.
        if let Some(own) = self
            .own_seat
            .as_ref()
            .filter(|own| own.number == self.record.number())
            && result.is_ok()
            && self.settings.can_delete_prefixes
            && !self.settings.policy.is_closed_at_the_end()
        {
            let counting = Request::Add(own.list.left(), (!self.record.has_lost(own.rank)).into());
            self.events.push(Event::Unseated(has_left()));
            self.call(counting, Step::CountLeft);
        }
        self.state = State::Tidying {
            result,
            last_prefix: None,
        };
    }

    fn delete_store_if_last(&mut self, found: Option<Agreement>, left: u64, now: Instant) {
        let (Some(own), State::Tidying { last_prefix, .. }) = (&self.own_seat, &mut self.state)
        else {
            return;
        };
        let record = found
            .as_ref()
            .filter(|found| !found.gives_way_to(&self.record));
        let record = record.unwrap_or(&self.record);
        if record.number() != own.number {
            *last_prefix = Some(own.list.0.clone());
        } else if left + record.lost() >= own.size.into() {
            *last_prefix = Some(format!("{}/", own.list.store()));
            // Another member that was written off may not know that yet.
            if record.lost() > u64::from(self.record.has_lost(own.rank)) {
                (self.timers).set(Timer::Pause, now + self.settings.policy.record_validity());
            }
        }
    }
}

/// Requests, ids and words.
impl Machine {
    fn call(&mut self, request: Request, step: Step) {
        self.queued.push_back((request, step));
    }

    fn get(&mut self, key: String, step: Step) {
        self.call(Request::Get(vec![key]), step);
    }

    fn clean_up(&mut self, request: Request) {
        self.call(request, Step::Cleanup);
    }

    fn replace(&mut self, expected: Bytes, mut next: Agreement, step: Step) {
        next.version = next.version.saturating_add(1);
        next.state = self.settings.policy.follow(&next.state, &next.stage());
        let request = Request::CompareSet {
            key: self.keys.record.clone(),
            expected,
            desired: to_json(&next),
        };
        self.call(request, step);
    }

    fn change(&mut self, record: &Record<Agreement>, next: Agreement) {
        let step = Step::Change {
            before: Box::new((**record).clone()),
            round: next.round.clone(),
        };
        self.replace(record.bytes().clone(), next, step);
    }

    /// About how many there are, or are about to be.
    fn members(&self) -> u32 {
        (self.record.stage().size.max(self.record.waiting)).max(self.settings.min)
    }

    fn fresh(&mut self) -> String {
        self.last_fresh = self.last_fresh.wrapping_add(1);
        format!("{:016x}", self.last_fresh)
    }

    /// This member's rank in the latest generation, unless that has lost it.
    fn own_rank(&self) -> Option<u32> {
        let own = self.own_seat.as_ref()?;
        (own.number == self.record.number() && !self.record.has_lost(own.rank)).then_some(own.rank)
    }

    fn own_name(&self) -> String {
        let seated = Vec::from_iter(
            self.own_seat
                .iter()
                .map(|own| (own.rank, &*self.settings.label)),
        );
        named(self.settings.policy.nouns().member, &seated)
    }

    fn own_loss(&self, text: String) -> Loss {
        Loss {
            label: Some(self.settings.label.clone()),
            is_silent: false,
            is_sudden: false,
            text,
        }
    }

    fn closed(&self, what: &str) -> Error {
        let whole = self.settings.policy.nouns().whole;
        Error::new(ErrorKind::Closed, format!("{whole} {what}"))
    }

    fn disagreement(&self, others: Terms) -> Error {
        let own = self.settings.terms();
        let shown = |terms: Terms| match (own.has_leases == others.has_leases, terms.has_leases) {
            (true, _) => {
                let ttl = Duration::from_millis(terms.ttl_ms);
                format!("sizes {} to {} and a ttl of {ttl:?}", terms.min, terms.max)
            }
            (false, true) => "a URL with leases".into(),
            (false, false) => "a URL without leases".into(),
        };
        let (name, own, others) = (&self.settings.name, shown(own), shown(others));
        let message = format!(
            "the members of {name:?} disagree: this one has {own}, and others have {others}"
        );
        Error::new(ErrorKind::Disagreement, message).with_store(self.settings.store.url())
    }
}
