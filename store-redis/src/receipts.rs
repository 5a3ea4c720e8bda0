//! Numbers a handle's writes, so that the script can tell a resent one from a new one.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;

use crate::layout::Shard;

#[derive(Default)]
struct WriteIds {
    last_id: u64,
    in_use: BTreeSet<u64>,
    /// A copy of some write may yet arrive, which only the receipts would stop.
    has_copy_in_flight: bool,
}

#[derive(Default)]
pub(crate) struct Receipts(Mutex<HashMap<Shard, WriteIds>>);

/// One write's id. Once it is dropped, later writes tell the script to forget it.
pub(crate) struct PendingWrite<'a> {
    receipts: &'a Receipts,
    shard: Shard,
    pub(crate) id: u64,
    /// The lowest id in use.
    pub(crate) floor: u64,
    /// Set once every copy that was sent has been answered.
    pub(crate) is_settled: bool,
}

impl Receipts {
    pub(crate) fn issue(&self, shard: Shard) -> PendingWrite<'_> {
        let mut by_shard = self.0.lock();
        let ids = by_shard.entry(shard).or_default();
        ids.last_id += 1;
        ids.in_use.insert(ids.last_id);
        PendingWrite {
            receipts: self,
            shard,
            id: ids.last_id,
            floor: ids.in_use.first().copied().unwrap_or(ids.last_id),
            is_settled: false,
        }
    }

    /// The shards whose receipts can be removed without waiting for them to expire.
    pub(crate) fn settled_shards(&self) -> Vec<Shard> {
        let by_shard = self.0.lock();
        let settled =
            (by_shard.iter()).filter(|(_, ids)| ids.in_use.is_empty() && !ids.has_copy_in_flight);
        settled.map(|(shard, _)| *shard).collect()
    }
}

impl Drop for PendingWrite<'_> {
    fn drop(&mut self) {
        if let Some(ids) = self.receipts.0.lock().get_mut(&self.shard) {
            ids.in_use.remove(&self.id);
            ids.has_copy_in_flight |= !self.is_settled;
        }
    }
}
