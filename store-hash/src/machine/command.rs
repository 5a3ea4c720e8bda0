//! What goes into the machine, and what comes out.

use std::sync::Arc;
use std::time::Duration;

use store_core::{Bytes, Error};

/// Who gave a command. A session may have any number of commands parked, each under its own request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Caller<S> {
    /// Whatever tells its owner's sessions apart.
    pub session: S,
    /// It is not among those that the session has parked.
    pub request: u64,
}

/// Borrowed byte strings, which can be gone through again.
pub trait List<'a>: Iterator<Item = &'a [u8]> + Clone {}

impl<'a, L: Iterator<Item = &'a [u8]> + Clone> List<'a> for L {}

/// Some of the keys under a prefix, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page<'a> {
    /// What they start with.
    pub prefix: &'a [u8],
    /// Where to go on: the `next` of the page before, or nothing.
    pub first: &'a [u8],
    /// How many at most.
    pub len: usize,
}

/// An operation, which borrows its arguments. `L` is a [`List`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command<'a, L> {
    /// Gives [`Reply::Values`].
    Get(L),
    /// Gives [`Reply::Flag`]: whether every name is a key, or a queue with an item.
    Check(L),
    /// Gives [`Reply::Flags`], with that for each name.
    Presence(L),
    /// Gives [`Reply::Ready`] or [`Reply::Parked`]. It ends when each name has been present.
    Wait(L),
    /// Keys and values in turn. It writes all of them or none.
    Set(L),
    /// A key, and bytes for the end of its value.
    Append(&'a [u8], &'a [u8]),
    /// A key, the expected value and the desired one. Gives [`Reply::Value`], as it is afterwards.
    CompareSet(&'a [u8], &'a [u8], &'a [u8]),
    /// Gives the sum as a [`Reply::Number`].
    Add(&'a [u8], i64),
    /// Gives the [`Reply::Number`] of keys deleted.
    Delete(&'a [u8]),
    /// Gives the [`Reply::Number`] of all keys.
    Count,
    /// Gives [`Reply::Keys`].
    List(Page<'a>),
    /// Gives [`Reply::Counted`].
    CountPrefix(Page<'a>),
    /// Deletes up to so many keys and items under a prefix. Gives [`Reply::Deleted`].
    DeletePrefix(&'a [u8], usize),
    /// A queue and an item.
    Push(&'a [u8], &'a [u8]),
    /// Gives [`Reply::Popped`].
    Pop(&'a [u8]),
    /// Gives a [`Reply::Number`].
    QueueLen(&'a [u8]),
    /// Adds one to a counter, and is parked until an arrival brings that to its own world size.
    Barrier(&'a [u8], i64),
    /// The leases that have run out end first.
    Lease(LeaseCommand<'a>),
}

/// An operation on leases. The first string is a name, and the number after it the holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseCommand<'a> {
    /// With a value. Gives the token as a [`Reply::Number`], or 0 if another holds the name.
    Acquire(&'a [u8], u64, &'a [u8], Duration),
    /// Gives [`Reply::Flag`]: whether the holder had it.
    Renew(&'a [u8], u64, Duration),
    /// Gives [`Reply::Done`].
    Release(&'a [u8], u64),
    /// Gives [`Reply::Leases`].
    List(Page<'a>),
    /// Is parked until those under a prefix differ from the digest.
    Watch(&'a [u8], LeaseDigest),
}

/// A lease's name, token and value.
pub type ListedLease<'m> = (&'m [u8], u64, &'m Bytes);

/// Tells one set of leases from a later one. Tokens only grow, so a set with the same highest token has
/// gained none, and with the same count has then lost none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct LeaseDigest {
    pub count: u64,
    pub highest_token: u64,
}

impl LeaseDigest {
    /// Of the leases with these tokens.
    pub fn of(tokens: impl Iterator<Item = u64>) -> Self {
        let (count, highest_token) = tokens.fold((0, 0), |(count, highest), token| {
            (count + 1, token.max(highest))
        });
        Self {
            count,
            highest_token,
        }
    }
}

/// The answer to a [`Command`]. `V` gives a value, or none, for each key.
#[derive(Debug)]
#[allow(missing_docs)] // The commands explain them.
pub enum Reply<'m, V> {
    Done,
    Ready,
    /// An [`Event::Released`] follows, unless it is cancelled.
    Parked,
    Flag(bool),
    Flags(Vec<bool>),
    Number(i64),
    Value(Option<&'m Bytes>),
    Values(V),
    Popped {
        item: Option<Bytes>,
        len_before: usize,
    },
    Keys {
        keys: Vec<&'m [u8]>,
        next: Option<&'m [u8]>,
    },
    Counted {
        keys: usize,
        next: Option<&'m [u8]>,
    },
    Deleted {
        keys: usize,
        has_more: bool,
    },
    Leases {
        leases: Vec<ListedLease<'m>>,
        next: Option<&'m [u8]>,
    },
}

/// Why a command changed nothing.
#[derive(Debug)]
pub enum Refusal {
    /// The value is no counter.
    NotAnInteger(Error),
    /// An append would make a value too long.
    TooLong {
        /// Its length afterwards.
        len: usize,
        /// The most that it may have.
        limit: usize,
    },
    /// The data would take more than so many bytes.
    Full(usize),
    /// It would change the constant key.
    Constant,
}

/// What a command did beside its reply.
#[derive(Debug)]
pub enum Event<S> {
    /// A parked command is over.
    Released {
        /// Whose it was.
        caller: Caller<S>,
        /// The queue whose item woke this caller alone. If it takes none, pass the wake-up on.
        queue: Option<Arc<[u8]>>,
    },
    /// A long value or item has left the store. Replies may still refer to it.
    Removed(Bytes),
}
