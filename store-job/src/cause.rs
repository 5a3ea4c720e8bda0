//! Why an attempt ended.

use std::fmt;

use serde::{Deserialize, Serialize};
use store_coord::supervised::Loss;
use store_core::text::shortened;

/// All agents read the latest cause with the job's record, so its message is cut to this many bytes.
pub(crate) const LONGEST_MESSAGE: usize = 500;

/// What kind of event ended an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CauseKind {
    /// A worker ended badly. This costs a restart.
    WorkerFailed,
    /// A node fell silent.
    NodeLost,
    /// A node's agent was stopped, or gave the attempt up.
    NodeLeft,
    /// The workers waited for each other for `stall_restart`. This costs a restart too.
    Stalled,
    /// A host of the attempt was drained.
    Drained,
    /// A node came, and the job had room for it.
    Grew,
}

impl CauseKind {
    /// Every kind.
    pub const ALL: [Self; 6] = [
        Self::WorkerFailed,
        Self::NodeLost,
        Self::NodeLeft,
        Self::Stalled,
        Self::Drained,
        Self::Grew,
    ];

    /// As JSON has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::WorkerFailed => "worker_failed",
            Self::NodeLost => "node_lost",
            Self::NodeLeft => "node_left",
            Self::Stalled => "stalled",
            Self::Drained => "drained",
            Self::Grew => "grew",
        }
    }
}

/// The one cause of an attempt's end. It displays as a sentence, with users' text unescaped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    /// What happened.
    pub kind: CauseKind,
    /// The rank of the worker that failed, or was waited for.
    pub rank: Option<u32>,
    /// The name of the node to which it happened.
    pub host: Option<String>,
    /// That worker's exit code.
    pub exit_code: Option<i32>,
    /// The name of the signal that killed it.
    pub signal: Option<String>,
    /// Its exception. For the other kinds, it is the whole sentence.
    pub message: Option<String>,
}

impl Cause {
    /// A cause that is no worker's.
    pub(crate) fn new(kind: CauseKind, host: Option<&str>, message: &str) -> Self {
        Self {
            kind,
            rank: None,
            host: host.map(str::to_owned),
            exit_code: None,
            signal: None,
            message: Some(shortened(message, LONGEST_MESSAGE)),
        }
    }

    /// A seat has no label if the store came back empty without its node. If an agent hosted the store, it is
    /// that one's.
    pub(crate) fn of_loss(loss: &Loss, store_host: Option<&str>) -> Self {
        let kind = if loss.is_silent {
            CauseKind::NodeLost
        } else {
            CauseKind::NodeLeft
        };
        match (&loss.label, store_host) {
            (None, Some(host)) => Self::new(
                kind,
                Some(host),
                &format!("{host} was lost, with the store that it hosted"),
            ),
            (label, _) => Self::new(kind, label.as_deref(), &loss.text),
        }
    }

    pub(crate) fn is_loss(&self) -> bool {
        matches!(self.kind, CauseKind::NodeLost | CauseKind::NodeLeft)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kind != CauseKind::WorkerFailed {
            return f.write_str(self.message.as_deref().unwrap_or(self.kind.name()));
        }
        let host = self.host.as_deref().unwrap_or("unknown");
        match self.rank {
            Some(rank) => write!(f, "rank {rank} ({host})"),
            None => write!(f, "a worker on {host}"),
        }?;
        match (&self.signal, self.exit_code) {
            (Some(signal), _) => write!(f, " was killed by {signal}"),
            (None, Some(code)) => write!(f, " exited with {code}"),
            (None, None) => write!(f, " failed"),
        }?;
        self.message
            .iter()
            .try_for_each(|message| write!(f, ": {message}"))
    }
}
