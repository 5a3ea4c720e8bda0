//! What members tell the watcher on the way to the next generation. Each entry has a number from a counter.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use store_core::{Result, Store, StoreExt};

use crate::encoding::{from_json, to_json};
use crate::keys::read_json;

/// So many entries are read at a time, whatever the counter says.
const MOST_READ: u64 = 1 << 20;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) member: String,
    pub(super) says: Says,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Says {
    Join(Answer),
    Finished,
    Withdrawn,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Answer {
    pub(super) round: String,
    pub(super) label: String,
    pub(super) fixed_rank: Option<u32>,
}

fn entry_key(prefix: &str, number: u64) -> String {
    format!("{prefix}log/{number}")
}

fn count_key(prefix: &str) -> String {
    format!("{prefix}log/count")
}

/// Gives the entry's key.
pub(super) async fn append(store: &dyn Store, prefix: &str, entry: &Entry) -> Result<String> {
    let key = entry_key(
        prefix,
        store.add(&count_key(prefix), 1).await?.unsigned_abs(),
    );
    store.set(&key, &to_json(entry)).await?;
    Ok(key)
}

/// What has been read of one log.
#[derive(Default)]
pub(super) struct Log {
    pub(super) prefix: String,
    count: u64,
    /// Numbers that were taken, and whose entries have not come.
    gaps: BTreeSet<u64>,
    by_member: HashMap<String, Latest>,
}

struct Latest {
    /// The number of the member's first entry, which decides who is taken if too many come.
    first: u64,
    number: u64,
    says: Says,
}

impl Log {
    pub(super) fn new(prefix: String) -> Self {
        Self {
            prefix,
            ..Self::default()
        }
    }

    pub(super) async fn read_on(&mut self, store: &dyn Store) -> Result<()> {
        let count: u64 = read_json(store, &count_key(&self.prefix))
            .await?
            .unwrap_or(0);
        if count < self.count {
            *self = Self::new(std::mem::take(&mut self.prefix));
        }
        let count = count.min(self.count + MOST_READ);
        self.gaps.extend(self.count + 1..=count);
        self.count = count;
        let numbers = Vec::from_iter(self.gaps.iter().copied());
        let keys = Vec::from_iter(
            numbers
                .iter()
                .map(|number| entry_key(&self.prefix, *number)),
        );
        for (number, bytes) in numbers.into_iter().zip(store.try_multi_get(&keys).await?) {
            let Some(bytes) = bytes else { continue };
            let Entry { member, says } = from_json(&bytes)?;
            self.gaps.remove(&number);
            let latest = match self.by_member.remove(&member) {
                Some(known) if known.number > number => known,
                known => Latest {
                    first: known.map_or(number, |known| known.first),
                    number,
                    says,
                },
            };
            self.by_member.insert(member, latest);
        }
        Ok(())
    }

    /// The keys whose coming would be news: the next entry's, and that of the newest gap.
    pub(super) fn awaited_keys(&self) -> [String; 2] {
        let next = self.count + 1;
        [next, self.gaps.last().copied().unwrap_or(next)]
            .map(|number| entry_key(&self.prefix, number))
    }

    pub(super) fn said_by(&self, member: &str) -> Option<&Says> {
        self.by_member.get(member).map(|latest| &latest.says)
    }

    /// Those whose last word is an answer, to whichever round, in the order in which they first came.
    pub(super) fn answers(&self) -> Vec<(&str, &Answer)> {
        let answers = self
            .by_member
            .iter()
            .filter_map(|(member, latest)| match &latest.says {
                Says::Join(answer) => Some((latest.first, &**member, answer)),
                Says::Finished | Says::Withdrawn => None,
            });
        let mut answers = Vec::from_iter(answers);
        answers.sort_unstable_by_key(|(first, ..)| *first);
        answers
            .into_iter()
            .map(|(_, member, answer)| (member, answer))
            .collect()
    }
}
