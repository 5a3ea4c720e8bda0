//! What a job decides when an attempt ends: its cause, whether that costs a restart, and who is seated next. This
//! does no I/O, and reads no clock.
//!
//! The state is part of the membership's record. So all agents have the same budget, and it changes in one step
//! with the attempt that it pays for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use store_coord::supervised::{Outcome, Review, Stage, Tally};
use store_core::text::counted;

use crate::cause::{Cause, CauseKind};
use crate::failure::{Evidence, Failure};
use crate::history::Entry;
use crate::hosts::{Fault, Hosts};
use crate::time::Time;

/// What an agent tells the watcher.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Statement {
    /// `None` from an agent that is not ours, and counts restarts by itself.
    pub(crate) max_restarts: Option<u32>,
    pub(crate) hosts_store: bool,
    /// The attempt that the `failures` of this node's workers were in.
    pub(crate) attempt: u64,
    pub(crate) failures: Vec<Failure>,
    /// The stall for which node 0 has ended that attempt, with the culprit's node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) stall: Option<(u32, Failure)>,
}

/// One run of a job, from its launch to its end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Run {
    number: u64,
    pub(crate) launched: Option<Time>,
    pub(crate) ended: Option<Time>,
    /// The attempt before the `current` one, for agents who have yet to put it in the history.
    previous: Option<Entry>,
    pub(crate) current: Option<Entry>,
    /// The likeliest culprit so far, with its node, while the current attempt has ended and has no cause yet.
    suspect: Option<(u32, Failure)>,
    pub(crate) restarts: u32,
    pub(crate) max_restarts: Option<u32>,
    pub(crate) causes: BTreeMap<CauseKind, u64>,
    /// The time that no attempt could use, up to the start of the current one.
    pub(crate) lost_ms: u64,
    /// Since when a node of the current attempt has been silent, if one is, or was at its end.
    silent_since: Option<Time>,
    pub(crate) hosts: Hosts,
    /// The node whose agent hosts the job's store.
    pub(crate) store_host: Option<String>,
    /// Whether a node of the current attempt has seen spares.
    pub(crate) has_spares: bool,
}

impl Run {
    pub(crate) fn from_state(state: &Value) -> Self {
        Self::deserialize(state).unwrap_or_default()
    }

    /// All agents read it all the time, so it leaves out what it can.
    pub(crate) fn to_state(&self) -> Value {
        let (mut state, defaults) = (json!(self), json!(Self::default()));
        if let Some(fields) = state.as_object_mut() {
            fields.retain(|name, value| defaults[name] != *value);
        }
        state
    }

    /// For the history, where an end without a cause is a success.
    pub(crate) fn entries(&self) -> impl Iterator<Item = Entry> {
        let current = self.current.clone().map(|entry| Entry {
            ended: (entry.ended).filter(|_| entry.cause.is_some() || self.ended.is_some()),
            ..entry
        });
        self.previous.clone().into_iter().chain(current)
    }

    /// The current attempt as it would be if no node said more, while it has a suspect.
    pub(crate) fn likely_entry(&self) -> Option<Entry> {
        let (_, failure) = self.suspect.clone()?;
        Some(Entry {
            cause: Some(failure.cause),
            ..self.current.clone()?
        })
    }

    /// Since when the current attempt has been of no use: it has ended, or a node is silent.
    pub(crate) fn idle_since(&self) -> Option<Time> {
        (self
            .current
            .as_ref()?
            .ended
            .into_iter()
            .chain(self.silent_since))
        .min()
    }

    fn cause(&self) -> Option<&Cause> {
        self.current.as_ref()?.cause.as_ref()
    }

    fn settle(&mut self, cause: Cause, now: Time) {
        if let Some(current) = self
            .current
            .as_mut()
            .filter(|current| current.cause.is_none())
        {
            *self.causes.entry(cause.kind).or_default() += 1;
            current.ended.get_or_insert(now.max(current.began));
            (current.cause, self.suspect) = (Some(cause), None);
        }
    }

    /// Catches up with the record. A lost node is the cause of whatever failed beside it.
    pub(crate) fn follow(&mut self, stage: &Stage<'_>, now: Time) {
        if self.launched.is_none() || self.number != stage.run {
            // The history is in the order of launches, whichever clocks they went by.
            let after_the_last = Time(self.launched.map_or(0, |last| last.0.saturating_add(1)));
            *self = Self {
                number: stage.run,
                launched: Some(now.max(after_the_last)),
                previous: self.entries().last(),
                ..Self::default()
            };
        }
        if stage.generation > self.current.as_ref().map_or(0, |current| current.attempt) {
            self.begin(stage, now);
        }
        if stage.outcome.is_some() {
            self.ended.get_or_insert(now);
        }
        let Some(current) = &mut self.current else {
            return;
        };
        self.silent_since = stage.silence.map(|silence| {
            let since = now.before(silence);
            self.silent_since.unwrap_or(since.max(current.began))
        });
        if stage.ending.is_some() || stage.outcome.is_some() {
            current.ended.get_or_insert(now.max(current.began));
        }
        let loss = (stage.loss).map(|loss| Cause::of_loss(loss, self.store_host.as_deref()));
        // Nobody stops an agent unnoticed, so an exception that was told before that came first.
        let has_raised_first = stage.loss.is_some_and(|loss| !loss.is_silent)
            && (self.suspect.iter()).any(|(_, failure)| {
                failure.evidence <= Evidence::Own && failure.cause.message.is_some()
            });
        match (&mut current.cause, loss, stage.outcome) {
            (Some(cause), Some(loss), _) if cause.is_loss() => cause.message = loss.message,
            (Some(_), ..) | (None, _, Some(Outcome::Succeeded)) => {}
            (None, Some(loss), _) if !has_raised_first => self.settle(loss, now),
            (None, _, Some(Outcome::Failed(why))) => {
                let cause = self.suspect.take().map(|(_, failure)| failure.cause);
                self.settle(
                    cause.unwrap_or_else(|| Cause::new(CauseKind::NodeLeft, None, why)),
                    now,
                );
            }
            (None, _, None) => {}
        }
    }

    fn begin(&mut self, stage: &Stage<'_>, now: Time) {
        let last_ended = self.current.as_ref().and_then(|last| last.ended);
        let began = now.max(last_ended.unwrap_or_default());
        let lost = began.since(self.idle_since().unwrap_or(began));
        self.lost_ms = self.lost_ms.saturating_add(lost.as_millis() as u64);
        self.previous = self.entries().last();
        self.current = Some(Entry {
            launched: self.launched.unwrap_or(now),
            attempt: stage.generation,
            began,
            ended: None,
            nodes: stage.size,
            cause: None,
            stall: None,
        });
        (self.suspect, self.silent_since, self.has_spares) = (None, None, false);
    }

    /// The watcher's decision.
    pub(crate) fn review(mut self, tally: &Tally<'_>, now: Time) -> Review {
        self.follow(&tally.stage, now);
        let (mut ending, mut outcome) = (None, None);
        if tally.finished > 0 && tally.finished == tally.stage.size {
            outcome = Some(Outcome::Succeeded);
        } else if tally.stage.generation > 0 && tally.stage.ending.is_none() {
            self.has_spares |= tally.is_watcher_seated && !tally.waiting.is_empty();
            if let Some(cause) = self.reason_to_restart(tally) {
                ending = Some(cause.to_string());
                self.settle(cause, now);
            }
        } else {
            let failures = self.take_statements(tally);
            outcome = self.judge(tally, &failures, now).map(Outcome::Failed);
        }
        Review {
            state: self.to_state(),
            ending,
            outcome,
            last_resort: self.hosts.bad().map(str::to_owned).collect(),
        }
    }

    /// Why an attempt in which nothing has failed should end.
    fn reason_to_restart(&self, tally: &Tally<'_>) -> Option<Cause> {
        let cause = |kind, host, what| Cause::new(kind, Some(host), &format!("{host} {what}"));
        if let Some(host) = tally.barred {
            return Some(cause(CauseKind::Drained, host, "was drained"));
        }
        let is_welcome = |host: &&&str| self.hosts.bad().all(|bad| bad != **host);
        let newcomer = tally
            .waiting
            .iter()
            .find(is_welcome)
            .filter(|_| tally.has_room)?;
        Some(cause(
            CauseKind::Grew,
            newcomer,
            "came, and the job had room",
        ))
    }

    /// Gives the failures in the current attempt, each with its node.
    fn take_statements(&mut self, tally: &Tally<'_>) -> Vec<(u32, Failure)> {
        // Nodes that replace all of a job's at once, and were not its spares, are a new launch.
        let is_relaunch = tally.is_of_a_dead_run && !self.has_spares;
        if is_relaunch {
            (self.restarts, self.max_restarts, self.hosts) = Default::default();
        }
        let mut failures = Vec::new();
        for told in &tally.statements {
            let statement = Statement::deserialize(told.says).unwrap_or_default();
            if !is_relaunch || told.rank.is_none() {
                self.max_restarts = self.max_restarts.max(statement.max_restarts);
            }
            if statement.hosts_store {
                self.store_host = Some(told.label.to_owned());
            }
            if let Some(node) = told
                .rank
                .filter(|_| statement.attempt == tally.stage.generation)
            {
                failures.extend(
                    statement
                        .failures
                        .into_iter()
                        .map(|failure| (node, failure))
                        .chain(statement.stall),
                );
            }
        }
        Failure::sift(&mut failures, tally.have_all_answered);
        failures
    }

    /// Finds the cause of an attempt that has ended, once that can be done. It gives why the job fails, if it does.
    fn judge(
        &mut self,
        tally: &Tally<'_>,
        failures: &[(u32, Failure)],
        now: Time,
    ) -> Option<String> {
        if self.current.is_some() && self.cause().is_none() {
            let suspects = self
                .suspect
                .take()
                .into_iter()
                .chain(failures.iter().cloned());
            self.suspect = suspects.min_by_key(|(_, failure)| failure.order());
            let is_sure =
                (self.suspect.iter()).any(|(_, failure)| failure.evidence <= Evidence::Own);
            if !(tally.have_all_answered || (is_sure && tally.are_losses_known)) {
                return None;
            }
            match self.suspect.take() {
                Some((node, failure)) => {
                    self.settle(failure.cause.clone(), now);
                    if let Some(why) = self.spend_restart(tally, node, &failure, failures) {
                        return Some(why);
                    }
                }
                None => self.settle(
                    Cause::new(CauseKind::NodeLeft, None, tally.stage.ending?),
                    now,
                ),
            }
        }
        // A rerun owes nothing to the nodes of a dead run.
        let cause = self
            .cause()
            .filter(|_| tally.are_too_few && !tally.is_of_a_dead_run)?;
        if tally.finished > 0 {
            let finished = tally.finished;
            return Some(format!(
                "{cause}; {finished} of its nodes have finished, so too few are left to restart"
            ));
        }
        (self.max_restarts == Some(0) && !failures.is_empty()).then(|| {
            format!("{cause}; too few nodes are left, and with --max-restarts 0 the job waits for no others")
        })
    }

    /// It gives why the job fails, if no restart is left.
    fn spend_restart(
        &mut self,
        tally: &Tally<'_>,
        node: u32,
        failure: &Failure,
        all: &[(u32, Failure)],
    ) -> Option<String> {
        if tally.is_of_a_dead_run {
            return None;
        }
        let cause = &failure.cause;
        match self.max_restarts.filter(|most| self.restarts >= *most) {
            Some(0) => return Some(format!("{cause}; --max-restarts is 0")),
            Some(most) => {
                return Some(format!(
                    "{cause}; the job has used up its {}",
                    counted(most.into(), "restart")
                ));
            }
            None => self.restarts = self.restarts.saturating_add(1),
        }
        // Where all agents have one name, there is no other host to go to.
        if !tally.has_several_labels || cause.host.is_none() {
            return None;
        }
        let fault = |node, failure: &Failure| Fault::new(failure, node, tally.stage.size);
        let all = Vec::from_iter(
            all.iter()
                .map(|(node, failure)| (fault(*node, failure), failure.evidence)),
        );
        (self.hosts).charge(
            fault(node, failure),
            &all,
            Some(self.restarts) == self.max_restarts,
        );
        None
    }
}

#[cfg(test)]
mod tests;
