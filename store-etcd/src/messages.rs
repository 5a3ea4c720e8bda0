//! The parts of etcd's v3 API that we use, with its field numbers. A `oneof` is written as optional
//! fields, which is the same on the wire.

use prost::Message;
use store_core::Bytes;

/// Stands for a message whose fields do not matter.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Ignored {}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Header {
    #[prost(int64, tag = "3")]
    pub(crate) revision: i64,
    #[prost(uint64, tag = "4")]
    pub(crate) raft_term: u64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct KeyValue {
    #[prost(bytes = "bytes", tag = "1")]
    pub(crate) key: Bytes,
    #[prost(int64, tag = "3")]
    pub(crate) mod_revision: i64,
    #[prost(int64, tag = "4")]
    pub(crate) version: i64,
    #[prost(bytes = "bytes", tag = "5")]
    pub(crate) value: Bytes,
    #[prost(int64, tag = "6")]
    pub(crate) lease: i64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Range {
    #[prost(bytes = "bytes", tag = "1")]
    pub(crate) key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub(crate) range_end: Bytes,
    #[prost(int64, tag = "3")]
    pub(crate) limit: i64,
    /// Revision 0 is the latest.
    #[prost(int64, tag = "4")]
    pub(crate) revision: i64,
    #[prost(bool, tag = "8")]
    pub(crate) keys_only: bool,
    #[prost(bool, tag = "9")]
    pub(crate) count_only: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct RangeReply {
    #[prost(message, required, tag = "1")]
    pub(crate) header: Header,
    #[prost(message, repeated, tag = "2")]
    pub(crate) kvs: Vec<KeyValue>,
    #[prost(bool, tag = "3")]
    pub(crate) more: bool,
    #[prost(int64, tag = "4")]
    pub(crate) count: i64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Put {
    #[prost(bytes = "bytes", tag = "1")]
    pub(crate) key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub(crate) value: Bytes,
    #[prost(int64, tag = "3")]
    pub(crate) lease: i64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Delete {
    #[prost(bytes = "bytes", tag = "1")]
    pub(crate) key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub(crate) range_end: Bytes,
    #[prost(bool, tag = "3")]
    pub(crate) prev_kv: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct DeleteReply {
    #[prost(int64, tag = "2")]
    pub(crate) deleted: i64,
    #[prost(message, repeated, tag = "3")]
    pub(crate) prev_kvs: Vec<KeyValue>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Operation {
    #[prost(message, optional, tag = "1")]
    pub(crate) range: Option<Range>,
    #[prost(message, optional, tag = "2")]
    pub(crate) put: Option<Put>,
    #[prost(message, optional, tag = "3")]
    pub(crate) delete: Option<Delete>,
    #[prost(message, optional, tag = "4")]
    pub(crate) txn: Option<Txn>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct OperationReply {
    #[prost(message, optional, tag = "1")]
    pub(crate) range: Option<RangeReply>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Compare {
    /// 0 is equal, 1 greater and 2 less.
    #[prost(int32, tag = "1")]
    pub(crate) result: i32,
    #[prost(int32, tag = "2")]
    pub(crate) target: i32,
    #[prost(bytes = "bytes", tag = "3")]
    pub(crate) key: Bytes,
    #[prost(int64, optional, tag = "4")]
    pub(crate) version: Option<i64>,
    #[prost(int64, optional, tag = "6")]
    pub(crate) mod_revision: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = "7")]
    pub(crate) value: Option<Bytes>,
    #[prost(bytes = "bytes", tag = "64")]
    pub(crate) range_end: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Txn {
    #[prost(message, repeated, tag = "1")]
    pub(crate) compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub(crate) success: Vec<Operation>,
    #[prost(message, repeated, tag = "3")]
    pub(crate) failure: Vec<Operation>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct TxnReply {
    #[prost(message, required, tag = "1")]
    pub(crate) header: Header,
    #[prost(bool, tag = "2")]
    pub(crate) succeeded: bool,
    #[prost(message, repeated, tag = "3")]
    pub(crate) responses: Vec<OperationReply>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct WatchRequest {
    #[prost(message, optional, tag = "1")]
    pub(crate) create: Option<WatchCreate>,
    #[prost(message, optional, tag = "2")]
    pub(crate) cancel: Option<WatchCancel>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct WatchCreate {
    #[prost(bytes = "bytes", tag = "1")]
    pub(crate) key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub(crate) range_end: Bytes,
    #[prost(int64, tag = "3")]
    pub(crate) start_revision: i64,
    #[prost(int32, repeated, tag = "5")]
    pub(crate) filters: Vec<i32>,
    #[prost(int64, tag = "7")]
    pub(crate) watch_id: i64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct WatchCancel {
    #[prost(int64, tag = "1")]
    pub(crate) watch_id: i64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct WatchReply {
    #[prost(int64, tag = "2")]
    pub(crate) watch_id: i64,
    #[prost(bool, tag = "4")]
    pub(crate) canceled: bool,
    #[prost(int64, tag = "5")]
    pub(crate) compact_revision: i64,
    #[prost(string, tag = "6")]
    pub(crate) cancel_reason: String,
    #[prost(message, repeated, tag = "11")]
    pub(crate) events: Vec<Ignored>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct LeaseGrant {
    #[prost(int64, tag = "1")]
    pub(crate) ttl: i64,
    /// With an id of 0, etcd chooses one.
    #[prost(int64, tag = "2")]
    pub(crate) id: i64,
}

/// The reply to a grant, or to a keep-alive.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct LeaseReply {
    #[prost(message, required, tag = "1")]
    pub(crate) header: Header,
    #[prost(int64, tag = "2")]
    pub(crate) id: i64,
    /// The ttl is not positive if the lease is gone.
    #[prost(int64, tag = "3")]
    pub(crate) ttl: i64,
}

/// A revocation, or a keep-alive.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct LeaseId {
    #[prost(int64, tag = "1")]
    pub(crate) id: i64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Authenticate {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(string, tag = "2")]
    pub(crate) password: String,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct AuthenticateReply {
    #[prost(string, tag = "2")]
    pub(crate) token: String,
}

/// A watch's filter.
pub(crate) const NO_DELETIONS: i32 = 1;

impl Compare {
    /// A missing key has version 0.
    pub(crate) fn has_version(key: Bytes, version: i64) -> Self {
        Self {
            target: 0,
            key,
            version: Some(version),
            ..Self::default()
        }
    }

    /// A missing key has revision 0.
    pub(crate) fn modified_at(key: Bytes, revision: i64) -> Self {
        Self {
            target: 2,
            key,
            mod_revision: Some(revision),
            ..Self::default()
        }
    }

    /// The comparison fails for a missing key.
    pub(crate) fn modified_since(key: Bytes, revision: i64) -> Self {
        Self {
            result: 1,
            ..Self::modified_at(key, revision.saturating_sub(1))
        }
    }

    /// The comparison fails for a missing key.
    pub(crate) fn has_value_below(key: Bytes, value: Bytes) -> Self {
        Self {
            result: 2,
            ..Self::has_value(key, value)
        }
    }

    /// The comparison fails for a missing key.
    pub(crate) fn has_value(key: Bytes, value: Bytes) -> Self {
        Self {
            target: 3,
            key,
            value: Some(value),
            ..Self::default()
        }
    }
}

impl Range {
    pub(crate) fn of(key: Bytes) -> Self {
        Self {
            key,
            ..Self::default()
        }
    }

    pub(crate) fn presence_of(key: Bytes) -> Self {
        Self {
            keys_only: true,
            ..Self::of(key)
        }
    }

    pub(crate) fn under(prefix: Bytes) -> Self {
        // UTF-8 never has this byte.
        let range_end = [&prefix[..], &[0xff]].concat().into();
        Self {
            range_end,
            ..Self::of(prefix)
        }
    }
}

impl Delete {
    pub(crate) fn of(range: Range) -> Self {
        Self {
            key: range.key,
            range_end: range.range_end,
            prev_kv: false,
        }
    }
}

/// The first key that sorts after `key`.
pub(crate) fn successor(key: &[u8]) -> Bytes {
    [key, b"\0"].concat().into()
}

impl Operation {
    pub(crate) fn range(range: Range) -> Self {
        Self {
            range: Some(range),
            ..Self::default()
        }
    }

    /// Lease 0 is none.
    pub(crate) fn put(key: Bytes, value: Bytes, lease: i64) -> Self {
        Self {
            put: Some(Put { key, value, lease }),
            ..Self::default()
        }
    }

    pub(crate) fn delete(key: Bytes) -> Self {
        Self::delete_range(Delete::of(Range::of(key)))
    }

    pub(crate) fn delete_range(delete: Delete) -> Self {
        Self {
            delete: Some(delete),
            ..Self::default()
        }
    }

    pub(crate) fn txn(txn: Txn) -> Self {
        Self {
            txn: Some(txn),
            ..Self::default()
        }
    }
}

impl TxnReply {
    pub(crate) fn into_ranges(self) -> impl Iterator<Item = RangeReply> {
        self.responses.into_iter().filter_map(|reply| reply.range)
    }
}
