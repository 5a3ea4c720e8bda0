//! What a client is told.

use std::sync::Arc;

use bytes::Bytes;

/// A lease's name, token and value.
pub type ListedLease = (Arc<[u8]>, u64, Bytes);

/// A value, or none, for each key of a read.
pub trait Values {
    /// In the order of the keys.
    fn each(&self) -> impl Iterator<Item = Option<&Bytes>>;
}

impl Values for Arc<[Option<Bytes>]> {
    fn each(&self) -> impl Iterator<Item = Option<&Bytes>> {
        self.iter().map(Option::as_ref)
    }
}

/// The answer to a [`Command`](crate::Command). `V` has the [`Values`] of a read: a
/// [`Lookup`](crate::Lookup) in a table, or by default a list that can outlive it.
#[derive(Clone, Debug)]
#[allow(missing_docs)] // The commands explain them.
pub enum Reply<V = Arc<[Option<Bytes>]>> {
    Done,
    Ready,
    Flag(bool),
    Flags(Vec<bool>),
    Number(i64),
    Value(Option<Bytes>),
    Values(V),
    /// Values that are all present, each behind its length, as both protocols send them.
    Encoded(Bytes),
    Popped {
        item: Option<Bytes>,
        len_before: usize,
    },
    Keys {
        keys: Vec<Arc<[u8]>>,
        next: Option<Arc<[u8]>>,
    },
    Counted {
        keys: usize,
        next: Option<Arc<[u8]>>,
    },
    Deleted {
        keys: usize,
        has_more: bool,
    },
    Leases {
        leases: Vec<ListedLease>,
        next: Option<Arc<[u8]>>,
    },
}

impl Reply {
    /// The values or the item that it has.
    pub fn values(&self) -> &[Option<Bytes>] {
        match self {
            Self::Value(value) | Self::Popped { item: value, .. } => std::slice::from_ref(value),
            Self::Values(values) => values,
            _ => &[],
        }
    }
}
