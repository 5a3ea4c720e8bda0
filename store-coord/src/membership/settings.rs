use std::sync::Arc;
use std::time::Duration;

use store_core::{Result, Store, StoreInfo};

use super::agreement::Terms;
use super::policy::{Open, Policy};
use crate::errors::invalid;
use crate::parts::check_ttl;

const DEFAULT_TTL: Duration = Duration::from_secs(10);
const LONGEST_LABEL: usize = 256;

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) name: String,
    pub(super) min: u32,
    pub(super) max: u32,
    pub(super) ttl: Duration,
    pub(super) has_leases: bool,
    pub(super) can_delete_prefixes: bool,
    /// The store's URL and timeout.
    pub(super) store: StoreInfo,
    pub(super) label: String,
    pub(super) settle: Duration,
    pub(super) rejoin: Duration,
    pub(super) fixed_rank: Option<u32>,
    /// Among members without a rank, the lower comes first.
    pub(super) order: u32,
    /// What a generation's record says of it, if this member is its rank 0.
    pub(super) tag: String,
    pub(super) timeout: Duration,
    pub(super) policy: Arc<dyn Policy>,
}

impl Settings {
    /// The defaults, for a store that has no capability.
    pub(super) fn new(name: &str, (min, max): (u32, u32), label: String, store: StoreInfo) -> Self {
        Self {
            name: name.to_owned(),
            min,
            max,
            ttl: DEFAULT_TTL.max(store.limits().min_lease_ttl.unwrap_or_default()),
            has_leases: false,
            can_delete_prefixes: false,
            label,
            settle: Duration::from_secs(5),
            rejoin: Duration::from_secs(90),
            fixed_rank: None,
            order: 0,
            tag: String::new(),
            timeout: store.timeout(),
            policy: Arc::new(Open),
            store,
        }
    }

    pub(super) fn terms(&self) -> Terms {
        Terms {
            min: self.min,
            max: self.max,
            ttl_ms: self.ttl.as_millis() as u64,
            has_leases: self.has_leases,
        }
    }

    pub(super) fn agrees_with(&self, others: Terms) -> bool {
        let max = match self.policy.takes_any_max() {
            true => self.max,
            false => others.max,
        };
        self.terms() == Terms { max, ..others }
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
