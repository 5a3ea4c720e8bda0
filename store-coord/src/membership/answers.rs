//! What members tell the watcher on the way to the next generation.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use store_core::{Bytes, Result, Store, StoreExt};

use crate::encoding::from_json;
use crate::parts::Log;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) member: String,
    #[serde(rename = "says")]
    pub(super) message: Message,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Message {
    Join(Answer),
    /// The member has ended its generation, with this statement, and will join once it has wound up its work.
    Stopping(Value),
    /// The member has done its work, with this statement.
    Finished(Value),
    Withdrawn,
    /// Another member writes this in its name, having found that its process has ended.
    Died,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Answer {
    pub(super) round: String,
    pub(super) label: String,
    pub(super) fixed_rank: Option<u32>,
    pub(super) order: u32,
    pub(super) max: u32,
    pub(super) tag: String,
    /// What the member tells the policy.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub(super) statement: Value,
}

impl Message {
    pub(super) fn answer(&self) -> Option<&Answer> {
        match self {
            Self::Join(answer) => Some(answer),
            Self::Stopping(_) | Self::Finished(_) | Self::Withdrawn | Self::Died => None,
        }
    }

    pub(super) fn statement(&self) -> Option<&Value> {
        match self {
            Self::Join(Answer { statement, .. })
            | Self::Stopping(statement)
            | Self::Finished(statement) => Some(statement),
            Self::Withdrawn | Self::Died => None,
        }
    }
}

/// The log for the generation whose keys start with `prefix`.
pub(super) fn log_at(prefix: &str) -> Log {
    Log::new(format!("{prefix}log/"), format!("{prefix}log/count"))
}

/// What has been read of one log: each member's latest message.
#[derive(Default)]
pub(super) struct Answers {
    prefix: String,
    log: Log,
    by_member: HashMap<String, Latest>,
    /// The number of the latest entry that says so of a member. Its own last message still counts beside that.
    deaths: HashMap<String, u64>,
}

struct Latest {
    /// The number of the member's first entry, which decides who is taken if too many come.
    first: u64,
    number: u64,
    message: Message,
}

impl Answers {
    pub(super) fn new(prefix: String) -> Self {
        Self {
            log: log_at(&prefix),
            prefix,
            ..Self::default()
        }
    }

    /// Reads a whole log, for someone who only looks on.
    pub(super) async fn read(store: &dyn Store, prefix: String) -> Result<Self> {
        let mut answers = Self::new(prefix);
        let count = answers.log.count(store).await?;
        let unread = answers.take_count(count);
        answers.take_entries(store.try_multi_get(&unread).await?)?;
        Ok(answers)
    }

    pub(super) fn prefix(&self) -> &str {
        &self.prefix
    }

    pub(super) fn counter_key(&self) -> String {
        self.log.counter_key().to_owned()
    }

    /// Takes the counter's value, and gives the keys of the entries that are still to be read.
    pub(super) fn take_count(&mut self, count: u64) -> Vec<String> {
        if count < self.log.len() {
            // The store has lost writes.
            *self = Self::new(std::mem::take(&mut self.prefix));
        }
        self.log.extend_to(count);
        (self.log.gaps().map(|number| self.log.entry_key(number))).collect()
    }

    /// Takes the values of those keys.
    pub(super) fn take_entries(&mut self, values: Vec<Option<Bytes>>) -> Result<()> {
        for (number, entry) in Vec::from_iter(self.log.gaps()).into_iter().zip(values) {
            if let Some(entry) = entry {
                self.insert(number, from_json(&entry)?);
            }
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, number: u64, Entry { member, message }: Entry) {
        self.log.fill(number);
        if message == Message::Died {
            let latest = self.deaths.entry(member).or_default();
            *latest = number.max(*latest);
            return;
        }
        let latest = match self.by_member.remove(&member) {
            Some(known) if known.number > number => known,
            known => Latest {
                first: known.map_or(number, |known| known.first),
                number,
                message,
            },
        };
        self.by_member.insert(member, latest);
    }

    /// The keys whose coming would be news: the next entry's, and that of the newest gap.
    pub(super) fn awaited_keys(&self) -> impl Iterator<Item = String> {
        let numbers = [self.log.len() + 1]
            .into_iter()
            .chain(self.log.gaps().next_back());
        numbers.map(|number| self.log.entry_key(number))
    }

    pub(super) fn last_of(&self, member: &str) -> Option<&Message> {
        self.by_member.get(member).map(|latest| &latest.message)
    }

    /// Whether another member has found this one dead, and it has said nothing since.
    pub(super) fn has_died(&self, member: &str) -> bool {
        let spoke = self.by_member.get(member).map(|latest| &latest.number);
        self.deaths.get(member) > spoke
    }

    /// The members whose last message is an answer, to whichever round, in no order.
    pub(super) fn joining(&self) -> impl Iterator<Item = (&str, &Answer)> {
        (self.by_member.iter())
            .filter_map(|(member, latest)| Some((&**member, latest.message.answer()?)))
    }

    /// The members whose last message answers `round`, in the order in which they first came.
    pub(super) fn to_round(&self, round: &str) -> Vec<(&str, &Answer)> {
        let mut answers =
            Vec::from_iter(self.joining().filter(|(_, answer)| answer.round == round));
        answers.sort_by_cached_key(|(member, _)| self.by_member[*member].first);
        answers
    }
}
