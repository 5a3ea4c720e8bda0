//! Numbers a handle's writes, so that the script can tell a resent one from a new one.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::layout::Shard;

/// How long receipts outlast a handle's last write to their shard.
pub(crate) const RECEIPT_LIFE: Duration = Duration::from_secs(600);

#[derive(Default)]
struct WriteIds {
    last_id: u64,
    in_use: BTreeSet<u64>,
    /// A copy of some write may yet arrive, which only the receipts would stop.
    has_copy_in_flight: bool,
    /// The highest id that was acknowledged, and when its write began.
    acknowledged: Option<(u64, Instant)>,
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
    pub(crate) is_acknowledged: bool,
    began: Instant,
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
            is_acknowledged: false,
            began: Instant::now(),
        }
    }

    /// The id of a receipt that the shard must have, or 0.
    pub(crate) fn required_of(&self, shard: Shard) -> u64 {
        let acknowledged = self.0.lock().get(&shard).and_then(|ids| ids.acknowledged);
        let recent = acknowledged.filter(|(_, began)| began.elapsed() < RECEIPT_LIFE / 2);
        recent.map_or(0, |(id, _)| id)
    }

    /// The shards whose receipts can be removed before their time is over.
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
            if self.is_acknowledged {
                ids.acknowledged = ids.acknowledged.max(Some((self.id, self.began)));
            }
        }
    }
}
