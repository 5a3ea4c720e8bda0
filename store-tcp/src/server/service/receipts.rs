//! The replies to a session's writes, kept until the client has them.

use std::collections::BTreeMap;
use std::time::Duration;

use store_core::Bytes;

use crate::protocol::native::{RefusalKind, Refused, ReplyHeader};
use crate::server::output::SHARE_FROM;

const RECEIPT_OVERHEAD: usize = 160;

pub(in crate::server) struct Receipt {
    pub(in crate::server) header: ReplyHeader,
    pub(in crate::server) value: Option<Bytes>,
}

impl Receipt {
    pub(in crate::server) fn new(header: ReplyHeader, value: Option<Bytes>) -> Self {
        Self { header, value }
    }

    /// A long value is counted where it is stored, or among the retired.
    fn own_bytes(&self) -> usize {
        let value = self.value.as_ref().map_or(0, Bytes::len);
        let cause = (self.header.refused.as_ref()).map_or(0, |refused| refused.cause.len());
        RECEIPT_OVERHEAD + value.min(SHARE_FROM) + cause
    }
}

pub(super) struct Receipts {
    /// By request, each with the time from which its age counts.
    kept: BTreeMap<u64, (Duration, Receipt)>,
    /// Up to this request, a write without a receipt may have been applied all the same.
    forgotten_up_to: u64,
    pub(super) own_bytes: usize,
}

impl Receipts {
    pub(super) fn new(forgotten_up_to: u64) -> Self {
        Self {
            kept: BTreeMap::new(),
            forgotten_up_to,
            own_bytes: 0,
        }
    }

    /// The receipts that it has stay good.
    pub(super) fn forget_up_to(&mut self, id: u64) {
        self.forgotten_up_to = self.forgotten_up_to.max(id);
    }

    /// `None` means that the write is new.
    pub(super) fn get(&self, id: u64) -> Result<Option<&Receipt>, Refused> {
        match self.kept.get(&id) {
            None if id <= self.forgotten_up_to => Err(Refused::new(
                RefusalKind::Forgotten,
                "the connection was lost, and the server no longer knows what became of this request, or another replica had it",
            )),
            found => Ok(found.map(|(_, receipt)| receipt)),
        }
    }

    pub(super) fn insert(&mut self, receipt: Receipt, now: Duration) {
        self.own_bytes += receipt.own_bytes();
        if let Some((_, replaced)) = self.kept.insert(receipt.header.id, (now, receipt)) {
            self.own_bytes -= replaced.own_bytes();
        }
    }

    pub(super) fn remove(&mut self, id: u64) {
        if let Some((_, receipt)) = self.kept.remove(&id) {
            self.own_bytes -= receipt.own_bytes();
        }
    }

    pub(super) fn ids_before(&self, id: u64) -> Vec<u64> {
        self.kept.range(..id).map(|(id, _)| *id).collect()
    }

    /// Forgets those from before `oldest`. That of a request which is still parked is as good as new.
    pub(super) fn expire(
        &mut self,
        oldest: Duration,
        now: Duration,
        is_parked: impl Fn(u64) -> bool,
    ) {
        self.kept.retain(|id, (since, receipt)| {
            if is_parked(*id) {
                *since = now;
            }
            if *since < oldest {
                self.own_bytes -= receipt.own_bytes();
                self.forgotten_up_to = self.forgotten_up_to.max(*id);
            }
            *since >= oldest
        });
    }

    /// The values that they keep alive.
    pub(super) fn values(&self) -> impl Iterator<Item = &Bytes> {
        self.kept
            .values()
            .filter_map(|(_, receipt)| receipt.value.as_ref())
    }
}
