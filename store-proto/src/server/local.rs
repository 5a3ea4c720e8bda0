//! The backend that keeps the data in this process.

use std::time::Duration;

use bytes::Bytes;

use super::backend::{Backend, Call, Execution, Origin};
use super::output::SHARE_FROM;
use crate::names::{JOIN_KEY, shown};
use crate::{
    Caller, Command, Fields, Refused, Reply, Rules, SessionId, Table, Waits, parse_counter,
};

/// A shorter list of keys is as quick to look up as to compare with the last.
const SHORTEST_REPEATED_LIST: usize = 2 << 10;
/// A repeated list and its reply may each take one part in so many of the memory, up to `LARGEST_REPEATED`.
const REPEATED_SHARE: usize = 64;
const LARGEST_REPEATED: usize = 16 << 20;

/// A [`Table`], which also keeps the reply to a long read that is repeated, as when all ranks ask for the
/// same keys.
#[derive(Debug)]
pub struct Local {
    table: Table,
    last_keys: Vec<u8>,
    /// It holds while the table has not seen one of those keys change.
    last_values: Option<Bytes>,
    longest_repeated: usize,
}

/// As PyTorch's server does it, so that all clients agree.
fn add(key: &[u8], value: Option<&[u8]>, delta: i64) -> Result<i64, String> {
    let count = value.map_or(Some(0), parse_counter);
    count.map(|count| count.wrapping_add(delta)).ok_or_else(|| {
        let key = shown(key);
        format!("cannot add to {key:?}: its value is not a 64-bit decimal integer")
    })
}

impl Local {
    /// The rest is for the reserves, and is headroom for waits, buffers and sessions, so that reads go on in a
    /// full store.
    pub fn share_of_data(max_memory: usize) -> usize {
        max_memory - max_memory / 8
    }

    /// An empty store.
    pub fn new(max_memory: usize, max_value_len: usize, token_floor: u64) -> Self {
        Self {
            table: Table::new(Rules {
                add,
                max_value_len,
                max_data: Self::share_of_data(max_memory),
                report_removals_from: SHARE_FROM,
                token_floor,
            }),
            last_keys: Vec::new(),
            last_values: None,
            longest_repeated: LARGEST_REPEATED.min(max_memory / REPEATED_SHARE),
        }
    }

    /// Stores an empty value under `key`, before there is any client. It does nothing if there is no room.
    pub fn mark(&mut self, key: &[u8]) {
        let set = Command::Set([key, b""].into_iter());
        let (waits, removed) = (&mut Waits::default(), &mut Vec::new());
        let _ = (self.table).apply(
            Caller {
                session: SessionId::Connection(0),
                request: 0,
            },
            set,
            Duration::ZERO,
            waits,
            removed,
        );
    }

    /// Whether these are the keys of the reply that is kept, which are so all present.
    #[inline]
    fn has_reply_for(&self, keys: &Fields<'_>) -> bool {
        self.last_values.is_some() && self.last_keys == keys.0 && self.table.is_unchanged()
    }

    /// The values of `keys`, each behind its length, if the last long read was of the same keys.
    fn repeated_read(&mut self, keys: &Fields<'_>, removed: &mut Vec<Bytes>) -> Option<Bytes> {
        if !self.has_reply_for(keys) {
            if let Some(outdated) = self.last_values.take() {
                removed.push(outdated);
                self.last_keys.clear();
            }
            if self.last_keys == keys.0 {
                self.last_values = self.encode(keys);
            } else if keys.0.len() <= self.longest_repeated {
                keys.0.clone_into(&mut self.last_keys);
            }
        }
        self.last_values.clone()
    }

    /// The protocols differ on a missing value, and a large one is sent by reference anyway.
    fn encode(&mut self, keys: &Fields<'_>) -> Option<Bytes> {
        let mut values = Vec::new();
        for key in keys.clone() {
            let fits =
                |value: &&Bytes| value.len() < SHARE_FROM && values.len() < self.longest_repeated;
            let value = self.table.get(key).filter(fits)?;
            values.extend((value.len() as u64).to_le_bytes());
            values.extend_from_slice(value);
        }
        (self.table).watch_for_changes(keys.clone().min()?, keys.clone().max()?);
        Some(values.into())
    }
}

impl Backend for Local {
    fn execute<'a>(
        &'a mut self,
        call: &Call<'a>,
        waits: &mut Waits,
        removed: &mut Vec<Bytes>,
    ) -> Result<Execution<'a>, Refused> {
        let answered = |reply| Ok(Execution::Answered(reply));
        match &call.command {
            Command::Get(keys) if keys.0.len() >= SHORTEST_REPEATED_LIST => {
                if let Some(values) = self.repeated_read(keys, removed) {
                    return answered(Reply::Encoded(values));
                }
            }
            Command::Wait(keys) if self.has_reply_for(keys) => return answered(Reply::Ready),
            Command::Check(keys) if self.has_reply_for(keys) => return answered(Reply::Flag(true)),
            // Only a stock client counts the join counter among the keys.
            Command::Count if call.origin != Origin::Stock => {
                let join_keys = usize::from(self.table.get(JOIN_KEY).is_some());
                return answered(Reply::Number((self.table.key_count() - join_keys) as i64));
            }
            // For a missing key, PyTorch's server echoes the expected value.
            Command::CompareSet(key, expected, _)
                if call.origin == Origin::Stock
                    && !expected.is_empty()
                    && self.table.get(key).is_none() =>
            {
                return answered(Reply::Value(Some(Bytes::copy_from_slice(expected))));
            }
            _ => {}
        }
        let reply = (self.table).apply(call.caller, call.command.clone(), call.now, waits, removed);
        reply.map(|reply| reply.map_or(Execution::Parked, Execution::Answered))
    }

    fn tick(&mut self, now: Duration, waits: &mut Waits) -> Option<Duration> {
        self.table.expire_leases(now, waits);
        self.table.next_lease_end()
    }

    fn set_max_memory(&mut self, max_memory: usize) {
        self.table.set_max_data(Self::share_of_data(max_memory));
    }

    fn bytes(&self) -> usize {
        self.table.stored_bytes()
    }

    fn table(&self) -> Option<&Table> {
        Some(&self.table)
    }
}
