//! What a handle remembers of each master's replicas.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::Mutex;
use store_core::Endpoint;

/// What a handle knows of one master's replicas.
#[derive(Clone, Copy, Default)]
pub(crate) struct Replicas {
    /// How many replicas confirmed the last write.
    pub(crate) confirming: u16,
    /// Until when no more than that many replicas are waited for.
    pub(crate) settled_until: Option<Instant>,
    pub(crate) shortage: Option<Shortage>,
}

#[derive(Clone, Copy)]
pub(crate) struct Shortage {
    pub(crate) since: Instant,
    /// How many replicas there were before.
    pub(crate) of: u16,
}

impl Replicas {
    pub(crate) fn record(&mut self, confirming: u16, now: Instant) {
        if confirming < self.confirming {
            let (since, of) = (now, self.confirming);
            self.shortage = Some(Shortage { since, of });
        }
        self.shortage.take_if(|shortage| confirming >= shortage.of);
        self.confirming = confirming;
    }
}

/// The replicas by their master's address and run. A new connection could not see which have left.
#[derive(Default)]
pub(crate) struct KnownReplicas(Mutex<HashMap<(Endpoint, String), Replicas>>);

impl KnownReplicas {
    /// Applies `change`, and gives the result. A master that is new starts with `attached` replicas.
    pub(crate) fn update(
        &self,
        master: (Endpoint, String),
        attached: u16,
        change: impl FnOnce(&mut Replicas),
    ) -> Replicas {
        let mut known = self.0.lock();
        let replicas = known.entry(master).or_insert(Replicas {
            confirming: attached,
            ..Replicas::default()
        });
        change(replicas);
        *replicas
    }
}
