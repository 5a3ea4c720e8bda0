//! The names of a ledger's keys.

use crate::keys::key_prefix;
use crate::parts::Log;

/// The key that has the id of a ledger's latest run.
pub(super) fn latest_run_key(name: &str) -> String {
    format!("{}run", key_prefix("ledger", name))
}

/// The keys of one run.
#[derive(Clone, Debug)]
pub(super) struct RunKeys(String);

impl RunKeys {
    pub(super) fn new(name: &str, id: &str) -> Self {
        Self(format!("{}{id}/", key_prefix("ledger", name)))
    }

    pub(super) fn prefix(&self) -> &str {
        &self.0
    }

    fn key(&self, name: &str) -> String {
        [&self.0, name].concat()
    }

    /// The checkpoint from which the run began.
    pub(super) fn start(&self) -> String {
        self.key("start")
    }

    pub(super) fn cursor(&self) -> String {
        self.key("cursor")
    }

    pub(super) fn finishes(&self) -> Log {
        Log::new(self.0.clone(), self.key("entries"))
    }

    /// The record that names the latest summary of the finishes.
    pub(super) fn head(&self) -> String {
        self.key("head")
    }

    pub(super) fn recovery(&self) -> String {
        self.key("recovery")
    }

    pub(super) fn worker_counter(&self) -> String {
        self.key("workers")
    }

    pub(super) fn holding(&self, worker: &str) -> String {
        self.key("held/") + worker
    }

    pub(super) fn liveness_prefix(&self) -> String {
        self.key("alive/")
    }

    /// The counters and records, which any worker may write.
    pub(super) fn common(&self, has_ttl: bool) -> Vec<String> {
        let mut keys = vec![self.cursor(), self.key("entries"), self.head()];
        if has_ttl {
            keys.extend([self.worker_counter(), self.recovery()]);
        }
        keys
    }
}
