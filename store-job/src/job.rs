//! One agent's part in a job.

use std::sync::Arc;

use store_coord::supervised::{MemberStatus, Reopen, Supervised};
use store_coord::{Generation, Membership};
use store_core::{Result, Store};

use crate::policy::{JobPolicy, NAMESPACE};
use crate::report::Note;

/// One agent's part in a job.
#[derive(Debug)]
pub struct Job(Supervised);

impl Job {
    /// `membership` is named by the job's id. Unless it `is_repeatable`, a job that has succeeded is refused.
    pub fn new(membership: Membership, reopen: Reopen, is_repeatable: bool) -> Result<Self> {
        let policy = Arc::new(JobPolicy { is_repeatable });
        Supervised::new(membership, NAMESPACE, policy, reopen).map(Self)
    }

    /// Waits for an attempt with this node in it, with no deadline.
    pub async fn join(&mut self) -> Result<Generation> {
        self.0.join().await
    }

    /// What a join is waiting for, for people to read.
    pub async fn progress(&self) -> String {
        self.0.progress().await
    }

    /// What this agent knows now. It asks the store nothing.
    pub fn status(&self) -> MemberStatus {
        self.0.status()
    }

    /// Whether this agent's workers should stop for another attempt: theirs has ended, or can grow.
    pub fn should_restart(&self) -> bool {
        let status = self.status();
        status.own_generation.is_some_and(|(size, is_running)| {
            let can_grow = size < status.max_size && status.waiting > 0 && status.finished == 0;
            !is_running || can_grow
        })
    }

    /// The handle that this agent uses now.
    pub fn store(&self) -> Arc<dyn Store> {
        self.0.store()
    }

    /// Says where this attempt's workers meet, and the first and the last rank of this node's, for the report.
    pub fn set_note(&self, server: Option<String>, ranks: Option<(u32, u32)>) {
        self.0.set_note(serde_json::json!(Note { server, ranks }));
    }

    /// Says that this node's workers are done, and ends when the attempt does.
    pub async fn finish(&self) {
        self.0.finish().await;
    }

    /// After [`finish`](Self::finish), this just leaves. Before, it ends the attempt for a `reason` that follows
    /// the node's name, and with `ends_job` also fails the job.
    pub async fn leave(&mut self, reason: &str, ends_job: bool) -> Result<()> {
        self.0.leave(reason, ends_job).await
    }
}
