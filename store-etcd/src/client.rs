//! Runs transactions on the history that the handle knows, through outages and exactly once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use futures_util::{StreamExt, TryStreamExt, stream};
use store_core::backend::Reconnection;
use store_core::{Bytes, Error, ErrorKind, Result};

use crate::failure::{is_full, restored, unexpected_reply};
use crate::history::{History, KnownPut, new_epoch};
use crate::layout::Layout;
use crate::members::{MemberConnection, Members};
use crate::messages::{
    Compare, Delete, DeleteReply, KeyValue, Operation, Range, RangeReply, Txn, TxnReply,
};
use crate::receipts::{ReceiptLease, Receipts, Slot};

pub(crate) const TXN: &str = "/etcdserverpb.KV/Txn";
const DELETE: &str = "/etcdserverpb.KV/DeleteRange";
const APPLIED: &[u8] = b"applied";
const NOT_APPLIED: &[u8] = b"not applied";
const RANGES_IN_FLIGHT: usize = 16;

pub(crate) struct ReadReply {
    /// A revision at or before all of the reads.
    pub(crate) revision: i64,
    pub(crate) raft_term: u64,
    pub(crate) ranges: Vec<RangeReply>,
}

pub(crate) struct Client {
    pub(crate) members: Arc<Members>,
    pub(crate) reconnection: Reconnection,
    pub(crate) layout: Layout,
    pub(crate) receipts: Receipts,
    pub(crate) history: Arc<History>,
}

impl Client {
    pub(crate) fn new(
        members: Arc<Members>,
        reconnection: Reconnection,
        layout: Layout,
        history: History,
    ) -> Self {
        Self {
            members,
            reconnection,
            layout,
            receipts: Receipts::default(),
            history: Arc::new(history),
        }
    }

    /// Another client, which takes the store for reset exactly when this one does.
    pub(crate) fn with_own_connection(&self) -> Self {
        Self {
            members: self.members.with_own_connection(),
            reconnection: Reconnection::new(self.reconnection.window()),
            layout: self.layout.clone(),
            receipts: Receipts::default(),
            history: Arc::clone(&self.history),
        }
    }

    /// Learns the namespace's epoch, or gives it one. Reading comes first, since a full etcd refuses
    /// any transaction that might write.
    pub(crate) async fn load_history(members: &Arc<Members>, layout: &Layout) -> Result<History> {
        loop {
            let mut found = members.range(Range::of(layout.epoch())).await?;
            if let Some(epoch) = found.kvs.pop() {
                return Ok(History::new(epoch, found.header.revision));
            }
            let creation = Txn {
                compare: vec![Compare::has_version(layout.epoch(), 0)],
                success: vec![Operation::put(layout.epoch(), new_epoch(), 0)],
                failure: Vec::new(),
            };
            members.call::<TxnReply>(TXN, creation).await?;
        }
    }

    pub(crate) async fn read(&self, ranges: Vec<Range>) -> Result<ReadReply> {
        let attempt = || async {
            let seen = self.history.seen();
            let all = ranges.iter().cloned().chain(seen.probes()).collect();
            let mut reading = self.fetch(all).await?;
            let answers = reading.ranges.split_off(ranges.len());
            (self.history)
                .verify(&self.members, &seen, reading.revision, &answers)
                .await?;
            Ok(reading)
        };
        let reading = self.reconnection.retry(attempt).await?;
        // Items and turns are about to be deleted, so they are no use for noticing a restore.
        let values = self.layout.key("");
        let found = reading.ranges.iter().flat_map(|range| &range.kvs);
        let found = found.filter(|found| found.key.starts_with(&values));
        if let Some(newest) = found.max_by_key(|found| found.mod_revision) {
            self.history.note_read(newest);
        }
        Ok(reading)
    }

    async fn fetch(&self, ranges: Vec<Range>) -> Result<ReadReply> {
        let count = ranges.len();
        let txn = Txn {
            success: ranges.iter().cloned().map(Operation::range).collect(),
            ..Txn::default()
        };
        let (header, ranges) = match self.members.call::<TxnReply>(TXN, txn).await {
            // Past its quota, etcd refuses even a transaction that only reads.
            Err(error) if is_full(&error) => {
                let reads = stream::iter(ranges).map(|range| self.members.range(range));
                let ranges: Vec<_> = reads.buffered(RANGES_IN_FLIGHT).try_collect().await?;
                let headers = ranges.iter().map(|range| range.header.clone());
                let earliest = headers.min_by_key(|header| header.revision);
                (earliest.unwrap_or_default(), ranges)
            }
            Err(error) => return Err(error),
            Ok(reply) => (reply.header.clone(), reply.into_ranges().collect()),
        };
        (ranges.len() == count)
            .then_some(ReadReply {
                revision: header.revision,
                raft_term: header.raft_term,
                ranges,
            })
            .ok_or_else(unexpected_reply)
    }

    /// Gives the revision that was read too.
    pub(crate) async fn read_one(&self, range: Range) -> Result<(i64, RangeReply)> {
        let ReadReply {
            revision,
            mut ranges,
            ..
        } = self.read(vec![range]).await?;
        Ok((revision, ranges.pop().unwrap_or_default()))
    }

    /// Deletes in the one way that a full etcd allows. That leaves no receipt, so it is never sent again.
    pub(crate) async fn delete_once(&self, delete: Delete) -> Result<DeleteReply> {
        let deleting = |member: Arc<MemberConnection>| async move {
            let reply = member.call(DELETE, delete).await;
            reply.map_err(|status| self.members.failed(&member, &status))
        };
        self.reconnection
            .once(|| self.members.current(), deleting)
            .await
    }

    pub(crate) async fn lease(&self) -> Result<Arc<ReceiptLease>> {
        let attempt = || self.receipts.lease(&self.members);
        self.reconnection.retry(attempt).await
    }

    /// Makes the changes, and gives their revision.
    pub(crate) async fn write(&self, changes: &[Operation]) -> Result<i64> {
        loop {
            if let Some(revision) = self.commit(&[], changes).await? {
                return Ok(revision);
            }
        }
    }

    /// Gives the revision of the changes. It makes none if a condition fails, nor, rarely, if a known put
    /// or the lease is gone. Another try then goes without those.
    pub(crate) async fn commit(
        &self,
        conditions: &[Compare],
        changes: &[Operation],
    ) -> Result<Option<i64>> {
        let lease = self.lease().await?;
        let copies = AtomicU32::new(0);
        let slot = lease.take_slot();
        let attempt = || self.send_copy(&lease, slot, conditions, changes, &copies);
        match self.reconnection.retry(attempt).await? {
            Some((revision, version)) => {
                lease.return_slot(Slot { version, ..slot });
                Ok(revision)
            }
            None if copies.load(Ordering::Relaxed) > 1 => {
                let message = "the answer to a write was lost, and its receipt has expired";
                Err(Error::new(ErrorKind::ConnectionLost, message).with_unknown_outcome())
            }
            None => {
                self.receipts.discard(&lease);
                Ok(None)
            }
        }
    }

    /// Gives the revision of any changes and the slot's new version, or `None` if the lease is gone.
    async fn send_copy(
        &self,
        lease: &ReceiptLease,
        slot: Slot,
        conditions: &[Compare],
        changes: &[Operation],
        copies: &AtomicU32,
    ) -> Result<Option<(Option<i64>, i64)>> {
        let member = self.members.current().await?;
        let is_resent = copies.fetch_add(1, Ordering::Relaxed) > 0;
        let (seen, receipt) = (
            self.history.seen(),
            self.layout.receipt(lease.id, slot.number),
        );
        let has_no_receipt = Compare::has_version(receipt.clone(), slot.version);
        let put_receipt =
            |text| Operation::put(receipt.clone(), Bytes::from_static(text), lease.id);
        // This fences off an earlier copy that is still on its way.
        let fence = is_resent.then(|| Txn {
            compare: vec![seen.same_epoch(), has_no_receipt.clone()],
            success: vec![put_receipt(NOT_APPLIED)],
            failure: Vec::new(),
        });
        let probes = seen.probes().chain([Range::of(receipt.clone())]);
        let guards = seen.guards().chain([has_no_receipt]);
        let write = Txn {
            compare: guards.chain(conditions.iter().cloned()).collect(),
            // The changes are not in a nested transaction, whose puts etcd leaves out of its quota.
            success: [changes, &[put_receipt(APPLIED)]].concat(),
            failure: (probes.map(Operation::range))
                .chain(fence.map(Operation::txn))
                .collect(),
        };
        let applied_at = |revision| {
            self.history.note_write(KnownPut {
                key: receipt.clone(),
                revision,
                kept_until: Some(lease.held_until),
            });
            Ok(Some((Some(revision), slot.version + 1)))
        };
        let is_own_receipt = |found: &KeyValue| found.version == slot.version + 1;
        let reply: TxnReply = match member.call(TXN, write).await {
            Ok(reply) => reply,
            Err(status) if status.message().contains("lease not found") => return Ok(None),
            Err(status) => {
                let error = self.members.failed(&member, &status);
                // The write that crosses the quota may be both refused and applied.
                if is_full(&error)
                    && let Ok(mut found) = self.members.range(Range::of(receipt.clone())).await
                {
                    return match found.kvs.pop().filter(is_own_receipt) {
                        Some(found) if found.value == APPLIED => applied_at(found.mod_revision),
                        _ => Err(error),
                    };
                }
                return Err(match error.kind() {
                    ErrorKind::CredentialsRefused | ErrorKind::TooLarge => error,
                    _ => error.with_unknown_outcome(),
                });
            }
        };
        let revision = reply.header.revision;
        if reply.succeeded {
            (self.history.advance(&seen, revision)).map_err(Error::with_unknown_outcome)?;
            return applied_at(revision);
        }
        let mut answers = Vec::from_iter(reply.into_ranges());
        let found = answers.pop().and_then(|mut range| range.kvs.pop());
        (self
            .history
            .verify(&self.members, &seen, revision, &answers))
        .await?;
        match found {
            Some(found) if is_own_receipt(&found) => match found.value == APPLIED {
                true => applied_at(found.mod_revision),
                false => Ok(Some((None, found.version))),
            },
            // Only this write can change its slot, so the receipt is that of an earlier write.
            Some(found) if found.version != slot.version => Err(restored()),
            None if slot.version > 0 => Ok(None),
            _ => Ok(Some((None, slot.version + i64::from(is_resent)))),
        }
    }
}
