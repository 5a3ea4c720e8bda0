//! What a client asks of a store.

use std::time::Duration;

#[cfg(doc)]
use crate::Reply;
use crate::fields::Fields;

/// Borrowed byte strings, which can be gone through again.
pub trait List<'a>: Iterator<Item = &'a [u8]> + Clone {}

impl<'a, L: Iterator<Item = &'a [u8]> + Clone> List<'a> for L {}

/// A command that borrows from the bytes of its request.
pub type WireCommand<'a> = Command<&'a [u8], Fields<'a>>;

/// Some of the names under a prefix, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page<S> {
    /// What the names start with.
    pub prefix: S,
    /// Where to go on: the `next` of the page before, or nothing.
    pub first: S,
    /// How many names at most.
    pub len: usize,
    /// The page ends once its names and values take more bytes than this.
    pub bytes: usize,
}

impl<'a> Page<&'a [u8]> {
    /// All names under `prefix`, however many they are.
    pub const fn whole(prefix: &'a [u8]) -> Self {
        Self {
            prefix,
            first: &[],
            len: usize::MAX,
            bytes: usize::MAX,
        }
    }
}

impl<S> Page<S> {
    fn map<T>(self, string: impl Fn(S) -> T) -> Page<T> {
        Page {
            prefix: string(self.prefix),
            first: string(self.first),
            len: self.len,
            bytes: self.bytes,
        }
    }
}

/// An operation on a store. `S` is a byte string and `L` a list of them, borrowed or owned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command<S, L> {
    /// Gives [`Reply::Values`].
    Get(L),
    /// Gives [`Reply::Flag`]: whether every name is a key, or a queue with an item.
    Check(L),
    /// Gives [`Reply::Flags`], with that for each name.
    Presence(L),
    /// Gives [`Reply::Ready`], once each name has been present.
    Wait(L),
    /// Keys and values in turn. It writes all of them or none.
    Set(L),
    /// A key, and bytes for the end of its value.
    Append(S, S),
    /// A key, the expected value and the desired one. Gives [`Reply::Value`], as it is afterwards.
    CompareSet(S, S, S),
    /// Gives the sum as a [`Reply::Number`].
    Add(S, i64),
    /// Gives the [`Reply::Number`] of keys deleted.
    Delete(S),
    /// Gives the [`Reply::Number`] of all keys.
    Count,
    /// Gives [`Reply::Keys`].
    List(Page<S>),
    /// Gives [`Reply::Counted`].
    CountPrefix(Page<S>),
    /// Deletes up to so many keys and items under a prefix. Gives [`Reply::Deleted`].
    DeletePrefix(S, usize),
    /// A queue and an item.
    Push(S, S),
    /// Gives [`Reply::Popped`].
    Pop(S),
    /// Gives a [`Reply::Number`].
    QueueLen(S),
    /// Adds one to a counter, and gives [`Reply::Ready`] once an arrival brings that to its own world size.
    Barrier(S, i64),
    /// The leases that have run out end first.
    Lease(LeaseCommand<S>),
}

/// An operation on leases. The first string is a name, and the number after it the holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseCommand<S> {
    /// With a value. Gives the token as a [`Reply::Number`], or 0 if another holds the name.
    Acquire(S, u64, S, Duration),
    /// Gives [`Reply::Flag`]: whether the holder had it.
    Renew(S, u64, Duration),
    /// Gives [`Reply::Done`].
    Release(S, u64),
    /// Gives [`Reply::Leases`].
    List(Page<S>),
    /// Gives [`Reply::Ready`] once the leases under a prefix differ from the digest.
    Watch(S, LeaseDigest),
}

impl<S, L> Command<S, L> {
    /// Whether giving it twice could differ from giving it once.
    pub fn writes(&self) -> bool {
        use Command::*;
        matches!(
            self,
            Set(_)
                | Append(..)
                | CompareSet(..)
                | Add(..)
                | Delete(_)
                | DeletePrefix(..)
                | Push(..)
                | Pop(_)
                | Barrier(..)
        )
    }

    /// The same command with other strings, such as copies that can outlive the request's bytes.
    pub fn map<T, M>(self, string: impl Fn(S) -> T, list: impl Fn(L) -> M) -> Command<T, M> {
        use Command::*;
        match self {
            Get(keys) => Get(list(keys)),
            Check(names) => Check(list(names)),
            Presence(names) => Presence(list(names)),
            Wait(names) => Wait(list(names)),
            Set(pairs) => Set(list(pairs)),
            Append(key, bytes) => Append(string(key), string(bytes)),
            CompareSet(key, old, new) => CompareSet(string(key), string(old), string(new)),
            Add(key, delta) => Add(string(key), delta),
            Delete(key) => Delete(string(key)),
            Count => Count,
            List(page) => List(page.map(string)),
            CountPrefix(page) => CountPrefix(page.map(string)),
            DeletePrefix(prefix, most) => DeletePrefix(string(prefix), most),
            Push(queue, item) => Push(string(queue), string(item)),
            Pop(queue) => Pop(string(queue)),
            QueueLen(queue) => QueueLen(string(queue)),
            Barrier(key, world_size) => Barrier(string(key), world_size),
            Lease(command) => Lease(command.map(string)),
        }
    }
}

impl<S> LeaseCommand<S> {
    fn map<T>(self, string: impl Fn(S) -> T) -> LeaseCommand<T> {
        use LeaseCommand::*;
        match self {
            Acquire(name, holder, value, ttl) => Acquire(string(name), holder, string(value), ttl),
            Renew(name, holder, ttl) => Renew(string(name), holder, ttl),
            Release(name, holder) => Release(string(name), holder),
            List(page) => List(page.map(string)),
            Watch(prefix, digest) => Watch(string(prefix), digest),
        }
    }
}

/// Tells one set of leases from a later one. Tokens only grow, so a set with the same highest token has
/// gained none, and with the same count has then lost none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseDigest {
    /// How many leases there are.
    pub count: u64,
    /// The token of the latest.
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
