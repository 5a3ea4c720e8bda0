//! Runs transactions on the epoch that the handle knows, through outages and exactly once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use store_core::internal::{Reconnection, nonce};
use store_core::{Bytes, Error, ErrorKind, Result};

use crate::failure::{reset, unexpected_reply};
use crate::layout::Layout;
use crate::members::Members;
use crate::messages::{Compare, Operation, Range, RangeReply, Txn, TxnReply};
use crate::receipts::{Lease, Receipts, Slot};

const TXN: &str = "/etcdserverpb.KV/Txn";
const APPLIED: &[u8] = b"applied";
const NOT_APPLIED: &[u8] = b"not applied";

pub(crate) struct Reading {
    pub(crate) revision: i64,
    pub(crate) ranges: Vec<RangeReply>,
}

pub(crate) struct Client {
    pub(crate) members: Arc<Members>,
    pub(crate) reconnection: Reconnection,
    pub(crate) layout: Layout,
    pub(crate) receipts: Receipts,
    epoch: Bytes,
}

impl Client {
    pub(crate) fn new(
        members: Arc<Members>,
        reconnection: Reconnection,
        layout: Layout,
        epoch: Bytes,
    ) -> Self {
        Self {
            members,
            reconnection,
            layout,
            receipts: Receipts::default(),
            epoch,
        }
    }

    /// Learns the namespace's epoch, or gives it one.
    pub(crate) async fn greet(members: &Arc<Members>, layout: &Layout) -> Result<Bytes> {
        let read = Operation::range(Range::of(layout.epoch()));
        let greeting = Txn {
            compare: vec![Compare::has_version(layout.epoch(), 0)],
            success: vec![
                Operation::put(layout.epoch(), nonce().into(), 0),
                read.clone(),
            ],
            failure: vec![read],
        };
        let reply: TxnReply = members.call(TXN, greeting).await?;
        let epoch = reply.into_ranges().flat_map(|range| range.kvs).next();
        epoch.map(|epoch| epoch.value).ok_or_else(unexpected_reply)
    }

    fn same_epoch(&self) -> Compare {
        Compare::has_value(self.layout.epoch(), self.epoch.clone())
    }

    pub(crate) async fn read(&self, ranges: Vec<Range>) -> Result<Reading> {
        let count = ranges.len();
        let txn = Txn {
            compare: vec![self.same_epoch()],
            success: ranges.into_iter().map(Operation::range).collect(),
            failure: Vec::new(),
        };
        let attempt = || async {
            let reply: TxnReply = self.members.call(TXN, txn.clone()).await?;
            if reply.succeeded {
                Ok(reply)
            } else {
                Err(reset())
            }
        };
        let reply = self.reconnection.persist(attempt).await?;
        let revision = reply.header.as_ref().ok_or_else(unexpected_reply)?.revision;
        let ranges: Vec<_> = reply.into_ranges().collect();
        (ranges.len() == count)
            .then_some(Reading { revision, ranges })
            .ok_or_else(unexpected_reply)
    }

    /// Gives the revision that was read too.
    pub(crate) async fn read_one(&self, range: Range) -> Result<(i64, RangeReply)> {
        let Reading {
            revision,
            mut ranges,
        } = self.read(vec![range]).await?;
        Ok((revision, ranges.pop().unwrap_or_default()))
    }

    /// Makes the changes if the conditions hold, and says whether they did.
    pub(crate) async fn commit(
        &self,
        conditions: &[Compare],
        changes: &[Operation],
    ) -> Result<bool> {
        loop {
            let lease = (self
                .reconnection
                .persist(|| self.receipts.lease(&self.members)))
            .await?;
            let copies = AtomicU32::new(0);
            let slot = lease.take_slot();
            let attempt = || self.send_copy(&lease, slot, conditions, changes, &copies);
            let outcome = self.reconnection.persist(attempt).await;
            let was_resent = copies.load(Ordering::Relaxed) > 1;
            match outcome {
                Ok(Some((is_applied, version))) => {
                    lease.return_slot(Slot { version, ..slot });
                    return Ok(is_applied);
                }
                Ok(None) if was_resent => {
                    let message = "the answer to a write was lost, and its receipt has expired";
                    return Err(
                        Error::new(ErrorKind::ConnectionLost, message).with_unknown_outcome()
                    );
                }
                Ok(None) => self.receipts.discard(&lease),
                Err(error) => return Err(error),
            }
        }
    }

    /// Gives whether the changes were made and the slot's new version, or `None` if the lease is gone.
    async fn send_copy(
        &self,
        lease: &Lease,
        slot: Slot,
        conditions: &[Compare],
        changes: &[Operation],
        copies: &AtomicU32,
    ) -> Result<Option<(bool, i64)>> {
        let member = self.members.current().await?;
        let is_resent = copies.fetch_add(1, Ordering::Relaxed) > 0;
        let receipt = self.layout.receipt(lease.id, slot.number);
        let sign = |text| Operation::put(receipt.clone(), Bytes::from_static(text), lease.id);
        let write = Txn {
            compare: conditions.to_vec(),
            success: [changes, &[sign(APPLIED)]].concat(),
            // This shuts out an earlier copy that is still on its way.
            failure: Vec::from_iter(is_resent.then(|| sign(NOT_APPLIED))),
        };
        let read = |key| Operation::range(Range::of(key));
        let guarded = Txn {
            compare: vec![
                self.same_epoch(),
                Compare::has_version(receipt.clone(), slot.version),
            ],
            success: vec![Operation::txn(write)],
            failure: vec![read(self.layout.epoch()), read(receipt.clone())],
        };
        let reply: TxnReply = match member.call(TXN, guarded).await {
            Ok(reply) => reply,
            Err(status) if status.message().contains("lease not found") => return Ok(None),
            Err(status) => {
                let error = self.members.failed(&member, &status);
                return Err(match error.kind() {
                    ErrorKind::CredentialsRefused | ErrorKind::TooLarge => error,
                    // Even a write that is refused for lack of space may have been applied.
                    _ => error.with_unknown_outcome(),
                });
            }
        };
        if reply.succeeded {
            let inner = reply.responses.first().and_then(|reply| reply.txn.as_ref());
            let is_applied = inner.ok_or_else(unexpected_reply)?.succeeded;
            return Ok(Some((
                is_applied,
                slot.version + i64::from(is_applied || is_resent),
            )));
        }
        let mut found = reply.into_ranges().map(|mut range| range.kvs.pop());
        if found
            .next()
            .flatten()
            .is_none_or(|epoch| epoch.value != self.epoch)
        {
            return Err(reset());
        }
        Ok((found.next().flatten()).map(|receipt| (receipt.value == APPLIED, receipt.version)))
    }
}
