//! What all members agree on.

use std::fmt::Write;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use store_core::{Bytes, Error, ErrorKind, Result};

use super::keys::{Keys, ListKeys};
use super::policy::Stage;
use crate::encoding::from_json;
use crate::ranges::Ranges;

/// A cause names so many lost members.
const MOST_NAMED: usize = 5;
/// Nothing more is added to a cause of this length.
const LONGEST_CAUSE: usize = 1000;

/// All members read the record all the time, so it leaves out what it can.
fn is_default<T: Default + PartialEq>(field: &T) -> bool {
    *field == T::default()
}

/// What all members must have been given alike, but for `max` under a policy that takes any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Terms {
    pub(super) min: u32,
    pub(super) max: u32,
    pub(super) ttl_ms: u64,
    /// One store may be reached in a way that has leases, and in one that has none.
    pub(super) has_leases: bool,
}

/// The membership's record. A method that begins a round is given a `fresh` id for it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Agreement {
    /// Whoever finds no record makes one with a new id here.
    pub(super) origin: String,
    /// For two `ttl`s after it was made, the record gives way to one that the store has lost, and a member remembers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) is_provisional: bool,
    /// The run grows when a membership that was closed is used again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) run: u64,
    pub(super) version: u64,
    /// How often the store had lost the record, and a member wrote it again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) restored: u64,
    pub(super) terms: Terms,
    pub(super) watcher: Option<String>,
    /// The round changes whenever a generation forms or ends.
    pub(super) round: String,
    /// The latest generation.
    pub(super) formed: Option<Formed>,
    /// The latest ending, which may be of the generation before that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) ending: Option<Ending>,
    /// How many have answered the round.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) waiting: u32,
    /// How many of those are barred.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) waiting_barred: u32,
    /// The labels of members who get no seat. An outsider sets them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) barred: Vec<String>,
    /// How many of the latest generation have finished.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) finished: u32,
    /// The finished members who have gone, and so cannot say it again if the store loses it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) departed: Ranges,
    /// The members of the running generation who are silent, while the policy lets it run on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) silence: Option<Silence>,
    /// How many members that the latest generation has lost are alive, and have yet to answer or withdraw.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) stopping: u32,
    /// The ids of members outside the latest generation who may answer a round, if the policy asks for them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) outsiders: Vec<String>,
    /// Only a policy ever closes a membership.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) outcome: Option<Outcome>,
    /// What the policy remembers. A new run inherits it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) state: Value,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Formed {
    pub(super) number: u64,
    pub(super) list: String,
    pub(super) size: u32,
    /// The tag of its rank 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) tag: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Silence {
    pub(super) members: u32,
    /// What the cause would be, if it ended the generation.
    pub(super) cause: String,
    /// Whether all were found dead, without a wait for the `ttl`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) is_sudden: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Ending {
    pub(super) number: u64,
    pub(super) cause: String,
    pub(super) lost: Ranges,
    /// Whether a member gave notice, and so the others may be winding up their work with it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) is_orderly: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) loss: Option<Loss>,
}

/// Whom a generation has lost, at its end or since.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    /// The label of the first, unless the store has lost that.
    pub label: Option<String>,
    /// Whether the first fell silent. If not, it left.
    pub is_silent: bool,
    /// Whether it was found dead, without a wait for the `ttl`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_sudden: bool,
    /// What became of them all, for people to read.
    pub text: String,
}

/// How a membership was closed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// All its members finished.
    Succeeded,
    /// It failed, for this cause.
    Failed(String),
}

/// A member's place in a list.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Seat {
    pub(super) member: String,
    pub(super) label: String,
    /// What the member has said of itself since.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub(super) note: Value,
}

impl Seat {
    pub(super) fn new(member: &str, label: &str) -> Self {
        Self {
            member: member.into(),
            label: label.into(),
            note: Value::Null,
        }
    }

    /// From the values of a list's seats. A store that loses writes may lack some.
    pub(super) fn parse_all(values: &[Option<Bytes>]) -> Result<Vec<Option<Self>>> {
        (values
            .iter()
            .map(|seat| seat.as_deref().map(from_json).transpose()))
        .collect()
    }
}

/// As in `rank 5 (node-5) and rank 7 (node-7)`.
pub(super) fn named(noun: &str, members: &[(u32, &str)]) -> String {
    let mut text = String::new();
    for (index, (rank, label)) in members.iter().take(MOST_NAMED).enumerate() {
        let lead = match index {
            0 => "",
            _ if index + 1 == members.len() => " and ",
            _ => ", ",
        };
        let _ = write!(text, "{lead}{noun} {rank} ({label})");
    }
    if members.len() > MOST_NAMED {
        let _ = write!(text, " and {} more", members.len() - MOST_NAMED);
    }
    text
}

impl Ending {
    pub(super) fn error(&self) -> Error {
        let lost = self
            .lost
            .0
            .iter()
            .flat_map(Clone::clone)
            .map_while(|rank| u32::try_from(rank).ok());
        let message = format!("generation {} has ended: {}", self.number, self.cause);
        Error::new(ErrorKind::Aborted, message).with_missing_ranks(&Vec::from_iter(lost))
    }
}

impl Agreement {
    pub(super) fn new(run: u64, terms: Terms, fresh: &str) -> Self {
        Self {
            origin: fresh.into(),
            is_provisional: true,
            run,
            terms,
            round: fresh.into(),
            ..Self::default()
        }
    }

    /// The number of the latest generation, or 0.
    pub(super) fn number(&self) -> u64 {
        self.formed.as_ref().map_or(0, |formed| formed.number)
    }

    pub(super) fn ending_of(&self, number: u64) -> Option<&Ending> {
        self.ending
            .as_ref()
            .filter(|ending| ending.number == number)
    }

    /// The error for a generation that has ended.
    pub(super) fn cause_of(&self, number: u64) -> Error {
        let missed = || format!("generation {number} has ended while this member was out of touch");
        (self.ending_of(number))
            .map_or_else(|| Error::new(ErrorKind::Aborted, missed()), Ending::error)
    }

    pub(super) fn running(&self) -> Option<&Formed> {
        self.formed
            .as_ref()
            .filter(|formed| self.ending_of(formed.number).is_none())
    }

    /// Whether a member who has seen `other` should write that in place of this.
    pub(super) fn gives_way_to(&self, other: &Self) -> bool {
        if self.origin != other.origin {
            return self.is_provisional && self.restored <= other.restored;
        }
        let age = |record: &Self| (record.run, record.number(), record.version);
        age(self) < age(other)
    }

    pub(super) fn list_keys(&self, keys: &Keys, formed: &Formed) -> ListKeys {
        ListKeys(format!(
            "{}{}/",
            keys.generation(self.run, formed.number),
            formed.list
        ))
    }

    /// What the keys for forming the next generation start with.
    pub(super) fn next_keys(&self, keys: &Keys) -> String {
        keys.generation(self.run, self.number().saturating_add(1))
    }

    /// A key that appears when the round changes. It only wakes those who would otherwise poll.
    pub(super) fn round_over_key(&self, keys: &Keys) -> String {
        format!("{}over/{}", self.next_keys(keys), self.round)
    }

    pub(super) fn stage(&self) -> Stage<'_> {
        let ending = self.ending_of(self.number());
        let loss = ending.and_then(|ending| ending.loss.as_ref());
        let is_sudden = (self.silence.as_ref().map(|silence| silence.is_sudden)).or(loss
            .filter(|loss| loss.is_silent)
            .map(|loss| loss.is_sudden));
        let waited =
            |is_sudden| Duration::from_millis(if is_sudden { 0 } else { self.terms.ttl_ms });
        Stage {
            run: self.run,
            generation: self.number(),
            size: self.formed.as_ref().map_or(0, |formed| formed.size),
            ending: ending.map(|ending| &*ending.cause),
            silence: is_sudden.map(waited),
            loss,
            outcome: self.outcome.as_ref(),
        }
    }

    pub(super) fn is_barred(&self, label: &str) -> bool {
        self.barred.iter().any(|barred| barred == label)
    }

    /// How many have answered this round, and could be seated.
    pub(super) fn candidates(&self) -> u32 {
        self.waiting.saturating_sub(self.waiting_barred)
    }

    pub(super) fn begin_round(&mut self, fresh: &str) {
        (self.round, self.waiting, self.waiting_barred) = (fresh.into(), 0, 0);
    }

    /// Ends the generation, if one is running.
    pub(super) fn end(&mut self, cause: String, lost: impl IntoIterator<Item = u32>, fresh: &str) {
        if let Some(number) = self.running().map(|formed| formed.number) {
            let lost = lost.into_iter().map(u64::from).collect();
            self.ending = Some(Ending {
                number,
                cause,
                lost,
                is_orderly: false,
                loss: None,
            });
            self.silence = None;
            self.begin_round(fresh);
        }
    }

    /// Ends the generation. If it had ended, those who are lost are added to that cause, since the others may
    /// well have noticed first.
    pub(super) fn lose(&mut self, loss: Loss, lost: impl IntoIterator<Item = u32>, fresh: &str) {
        let add_to = |text: &mut String| match text.len() {
            0 => text.clone_from(&loss.text),
            1..LONGEST_CAUSE => *text = format!("{text}; {}", loss.text),
            _ => {}
        };
        self.end(String::new(), [], fresh);
        let number = self.number();
        let Some(ending) = (self.ending.as_mut()).filter(|ending| ending.number == number) else {
            return;
        };
        let lost = lost.into_iter().map(u64::from);
        ending.lost.0.extend(lost.map(|rank| rank..rank + 1));
        add_to(&mut ending.cause);
        match &mut ending.loss {
            Some(earlier) => add_to(&mut earlier.text),
            None => ending.loss = Some(loss),
        }
    }

    /// As [`lose`](Self::lose), for a member that stays until it has wound up its work.
    pub(super) fn take_notice(&mut self, loss: Loss, rank: u32, fresh: &str) {
        self.lose(loss, [rank], fresh);
        self.stopping += 1;
        (self.ending.iter_mut()).for_each(|ending| ending.is_orderly = true);
    }

    pub(super) fn has_lost(&self, rank: u32) -> bool {
        self.ending_of(self.number())
            .is_some_and(|ending| ending.lost.0.contains(&rank.into()))
    }

    /// How many members of the latest generation are lost.
    pub(super) fn lost(&self) -> u64 {
        let ranges = self
            .ending_of(self.number())
            .into_iter()
            .flat_map(|ending| ending.lost.0.iter());
        ranges.map(|range| range.end - range.start).sum()
    }

    pub(super) fn close(&mut self, outcome: Outcome, fresh: &str) {
        self.outcome.get_or_insert(outcome);
        (self.watcher, self.stopping) = (None, 0);
        self.outsiders.clear();
        self.begin_round(fresh);
    }
}
