//! Where things are. All that belongs to a generation, or to the attempts to form it, is under its number.

use crate::keys::key_prefix;

/// What the keys of all records start with.
pub(super) const RECORDS: &str = "membership/v1/record/";

#[derive(Clone)]
pub(super) struct Keys {
    pub(super) record: String,
    /// What all other keys start with.
    pub(super) all: String,
}

impl Keys {
    pub(super) fn new(name: &str) -> Self {
        Self {
            record: [RECORDS, name].concat(),
            all: key_prefix("membership", name),
        }
    }

    pub(super) fn alive(&self) -> String {
        format!("{}alive/", self.all)
    }

    pub(super) fn run(&self, run: u64) -> String {
        format!("{}{run}/", self.all)
    }

    pub(super) fn generation(&self, run: u64, number: u64) -> String {
        format!("{}{number}/", self.run(run))
    }
}

/// The keys of one list of members. Of those that watchers write under one number, at most one is agreed on.
#[derive(Clone, PartialEq)]
pub(super) struct ListKeys(pub(super) String);

impl ListKeys {
    pub(super) fn seat(&self, rank: u32) -> String {
        format!("{}seat/{rank}", self.0)
    }

    pub(super) fn seats(&self, size: u32) -> Vec<String> {
        (0..size).map(|rank| self.seat(rank)).collect()
    }

    pub(super) fn rank_of(&self, member: &str) -> String {
        format!("{}rank/{member}", self.0)
    }

    /// The prefix of the generation's own store.
    pub(super) fn store(&self) -> String {
        format!("{}store", self.0)
    }

    /// Counts the members that have left.
    pub(super) fn left(&self) -> String {
        format!("{}left", self.0)
    }
}
