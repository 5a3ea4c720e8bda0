//! A command and its reply, which own their bytes and so can wait.

use std::sync::Arc;

use store_core::Bytes;
use store_hash::machine::{Command, Reply};

use crate::protocol::Fields;
use crate::protocol::names::{callers, name};
use crate::protocol::native::{RefusalKind, Refused};

/// Roughly what a request takes while it is on its way, beside its keys and values.
const REQUEST_OVERHEAD: usize = 1024;

/// The two protocols mean slightly different things by one command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::server) enum Asker {
    /// For it, a queue with an item is as good as a key.
    Stock,
    Native,
    /// A native client that waits for an item.
    Taker,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::server) enum Read {
    Get,
    Check,
    Presence,
    QueueLen,
}

/// Keys and queues have their upstream names.
pub(in crate::server) enum Request {
    Read(Read, Arc<[String]>),
    Wait(Vec<String>),
    Set(Vec<(String, Bytes)>),
    Append(String, Bytes),
    CompareSet(String, Bytes, Bytes),
    Add(String, i64),
    Delete(String),
    Count,
    /// Without a prefix, all keys on the wire.
    List(Option<String>),
    CountPrefix(String),
    DeletePrefix(String),
    Push(String, Bytes),
    Pop(String),
    Barrier(String, i64),
}

impl Request {
    /// Also gives about how much memory it takes.
    pub(in crate::server) fn new<'a>(
        command: Command<'a, Fields<'a>>,
    ) -> Result<(Self, usize), Refused> {
        let bytes = std::cell::Cell::new(REQUEST_OVERHEAD);
        let count = |string: &'a [u8]| {
            bytes.set(bytes.get() + string.len() + size_of::<Bytes>());
            string
        };
        let (key, value) = (
            |key| name(count(key)),
            |value| Bytes::copy_from_slice(count(value)),
        );
        let prefix = |prefix| {
            let refused = || {
                Refused::new(
                    RefusalKind::Invalid,
                    "a prefix must be a slash and then text",
                )
            };
            callers(count(prefix))
                .map(str::to_owned)
                .ok_or_else(refused)
        };
        let request = match command {
            Command::Get(keys) => Self::Read(Read::Get, keys.map(key).collect()),
            Command::Check(keys) => Self::Read(Read::Check, keys.map(key).collect()),
            Command::Presence(keys) => Self::Read(Read::Presence, keys.map(key).collect()),
            Command::Wait(keys) => Self::Wait(keys.map(key).collect()),
            Command::Set(mut list) => Self::Set(
                std::iter::from_fn(|| Some((key(list.next()?), value(list.next()?)))).collect(),
            ),
            Command::Append(name, more) => Self::Append(key(name), value(more)),
            Command::CompareSet(name, expected, desired) => {
                Self::CompareSet(key(name), value(expected), value(desired))
            }
            Command::Add(name, delta) => Self::Add(key(name), delta),
            Command::Delete(name) => Self::Delete(key(name)),
            Command::Count => Self::Count,
            Command::List(page) if page.prefix.is_empty() => Self::List(None),
            Command::List(page) => Self::List(Some(prefix(page.prefix)?)),
            Command::CountPrefix(page) => Self::CountPrefix(prefix(page.prefix)?),
            Command::DeletePrefix(start, _) => Self::DeletePrefix(prefix(start)?),
            Command::Push(queue, item) => Self::Push(key(queue), value(item)),
            Command::Pop(queue) => Self::Pop(key(queue)),
            Command::QueueLen(queue) => Self::Read(Read::QueueLen, [key(queue)].into()),
            Command::Barrier(name, world_size) => Self::Barrier(key(name), world_size),
            Command::Lease(_) => {
                return Err(Refused::new(
                    RefusalKind::Unsupported,
                    "a server with an upstream has no leases",
                ));
            }
        };
        Ok((request, bytes.get()))
    }

    /// Whether its reply may be large.
    pub(in crate::server) fn fetches(&self) -> bool {
        matches!(self, Self::Read(Read::Get, _) | Self::List(_))
    }

    /// The keys of a get.
    pub(in crate::server) fn wanted(&self) -> Option<Arc<[String]>> {
        match self {
            Self::Read(Read::Get, keys) => Some(Arc::clone(keys)),
            _ => None,
        }
    }

    pub(in crate::server) fn get(keys: &[String]) -> Self {
        Self::Read(Read::Get, keys.into())
    }

    pub(in crate::server) fn writes(&self) -> bool {
        use Request::*;
        !matches!(self, Read(..) | Wait(_) | Count | List(_) | CountPrefix(_))
    }
}

#[derive(Clone)]
pub(in crate::server) enum Outcome {
    Done,
    Ready,
    Flag(bool),
    Flags(Vec<bool>),
    Number(i64),
    Value(Option<Bytes>),
    /// For the first keys, if all would take too much memory.
    Values(Arc<[Option<Bytes>]>),
    /// With the queue's length before.
    Popped(Option<Bytes>, usize),
    Keys(Vec<Vec<u8>>),
}

impl Outcome {
    pub(in crate::server) fn as_reply(&self) -> Reply<'_, impl Iterator<Item = Option<&Bytes>>> {
        match self {
            Self::Done => Reply::Done,
            Self::Ready => Reply::Ready,
            Self::Flag(flag) => Reply::Flag(*flag),
            Self::Flags(flags) => Reply::Flags(flags.clone()),
            Self::Number(number) => Reply::Number(*number),
            Self::Value(value) => Reply::Value(value.as_ref()),
            Self::Values(values) => Reply::Values(values.iter().map(Option::as_ref)),
            Self::Popped(item, len_before) => Reply::Popped {
                item: item.clone(),
                len_before: *len_before,
            },
            Self::Keys(keys) => Reply::Keys {
                keys: keys.iter().map(Vec::as_slice).collect(),
                next: None,
            },
        }
    }

    pub(in crate::server) fn values(&self) -> &[Option<Bytes>] {
        match self {
            Self::Value(value) | Self::Popped(value, _) => std::slice::from_ref(value),
            Self::Values(values) => values,
            _ => &[],
        }
    }
}
