//! The replies to a session's writes, kept until the client has them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;

use super::output::SHARE_FROM;
use crate::native::ReplyHeader;
use crate::{RefusalKind, Refused, Reply};

const RECEIPT_OVERHEAD: usize = 160;

/// A native reply that has at most a number and a value, as that to every write does.
#[derive(Debug)]
pub(super) struct Receipt {
    pub(super) header: ReplyHeader,
    pub(super) value: Option<Bytes>,
}

impl Receipt {
    /// A reply with a list has no such form, and is given back.
    #[inline]
    pub(super) fn of<V>(id: u64, reply: Reply<V>) -> Result<Self, Reply<V>> {
        let (number, has_more, value) = match reply {
            Reply::Done | Reply::Ready => (0, false, None),
            Reply::Flag(flag) => (flag.into(), false, None),
            Reply::Flags(flags) => (0, false, Some(flags.into_iter().map(u8::from).collect())),
            Reply::Number(number) => (number, false, None),
            Reply::Value(value) | Reply::Popped { item: value, .. } => (0, false, value),
            Reply::Counted { keys, next } => {
                (keys as i64, next.is_some(), next.map(Bytes::from_owner))
            }
            Reply::Deleted { keys, has_more } => (keys as i64, has_more, None),
            list => return Err(list),
        };
        let header = ReplyHeader {
            id,
            number,
            has_more,
            refused: None,
        };
        Ok(Self { header, value })
    }

    pub(super) fn refusal(id: u64, refused: Refused) -> Self {
        let header = ReplyHeader {
            id,
            refused: Some(refused.into()),
            ..ReplyHeader::default()
        };
        Self {
            header,
            value: None,
        }
    }

    /// A long value is counted where it is stored, or among the retired.
    fn own_bytes(&self) -> usize {
        let value = self.value.as_ref().map_or(0, Bytes::len);
        let cause = (self.header.refused.as_ref()).map_or(0, |refused| refused.cause.len());
        RECEIPT_OVERHEAD + value.min(SHARE_FROM) + cause
    }
}

#[derive(Debug)]
pub(super) struct Receipts {
    /// By request, each with the time from which its age counts.
    kept: BTreeMap<u64, (Duration, Receipt)>,
    /// Up to this request, a write without a receipt may have been applied all the same.
    forgotten_up_to: u64,
    own_bytes: usize,
}

impl Receipts {
    pub(super) fn new(forgotten_up_to: u64) -> Self {
        Self {
            kept: BTreeMap::new(),
            forgotten_up_to,
            own_bytes: 0,
        }
    }

    /// The receipts that are kept stay good.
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

    pub(super) fn remove(&mut self, ids: RangeInclusive<u64>) {
        for (_, (_, receipt)) in self.kept.extract_if(ids, |_, _| true) {
            self.own_bytes -= receipt.own_bytes();
        }
    }

    /// Forgets those from before `oldest`.
    pub(super) fn expire(&mut self, oldest: Duration) {
        for (id, (_, receipt)) in self.kept.extract_if(.., |_, (since, _)| *since < oldest) {
            self.own_bytes -= receipt.own_bytes();
            self.forgotten_up_to = self.forgotten_up_to.max(id);
        }
    }

    /// The memory that they take, apart from long values.
    pub(super) fn own_bytes(&self) -> usize {
        self.own_bytes
    }

    /// The values that they keep alive.
    pub(super) fn values(&self) -> impl Iterator<Item = &Bytes> {
        self.kept
            .values()
            .filter_map(|(_, receipt)| receipt.value.as_ref())
    }
}
