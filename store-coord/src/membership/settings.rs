use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use store_core::{Result, Store};

use super::record::Terms;
use crate::errors::invalid;
use crate::parts::check_ttl;

const LONGEST_LABEL: usize = 256;

/// Opens a job's store again, after that has lost its data.
pub type Reopen = Arc<dyn Fn() -> BoxFuture<'static, Result<Arc<dyn Store>>> + Send + Sync>;

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) name: String,
    pub(super) min: u32,
    pub(super) max: u32,
    pub(super) ttl: Duration,
    pub(super) has_leases: bool,
    pub(super) label: String,
    pub(super) settle: Duration,
    pub(super) rejoin: Duration,
    pub(super) fixed_rank: Option<u32>,
    pub(super) timeout: Duration,
    pub(super) job: Option<JobSettings>,
}

/// A job is a membership that is closed when its members have finished, or one has failed.
#[derive(Clone)]
pub(super) struct JobSettings {
    pub(super) reopen: Reopen,
    /// Whether it may run again after it has succeeded.
    pub(super) is_repeatable: bool,
}

impl Settings {
    pub(super) fn terms(&self) -> Terms {
        Terms {
            min: self.min,
            max: self.max,
            ttl_ms: self.ttl.as_millis() as u64,
            has_leases: self.has_leases,
        }
    }

    pub(super) fn is_job(&self) -> bool {
        self.job.is_some()
    }

    /// For how long a member that has read the record takes its generation to be running. A job's agents
    /// make few calls on its store, so they read the record for each, and nobody has to wait for them.
    pub(super) fn record_validity(&self) -> Duration {
        Duration::from_millis(if self.is_job() { 0 } else { 250 })
    }

    /// What a member is called. A job's ranks are its workers.
    pub(super) fn noun(&self) -> &'static str {
        if self.is_job() { "node" } else { "rank" }
    }

    pub(super) fn check(&self, store: &dyn Store) -> Result<()> {
        check_ttl(store, self.ttl)?;
        let Self { min, max, .. } = self;
        Err(invalid(match self.fixed_rank {
            Some(_) if min != max => format!("a fixed rank needs one size, and not {min} to {max}"),
            Some(rank) if rank >= *max => {
                format!("rank {rank} is out of range for a size of {max}")
            }
            _ if self.label.len() > LONGEST_LABEL => {
                format!("a label has at most {LONGEST_LABEL} bytes")
            }
            _ => return Ok(()),
        }))
    }
}
