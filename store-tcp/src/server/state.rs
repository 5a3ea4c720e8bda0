//! What each request does, without I/O.

use std::collections::BTreeSet;
use std::task::Waker;

use hashbrown::HashMap;
use slab::Slab;
use store_core::Bytes;
use store_hash::table::{Table, WaiterId};

use super::linger::Attendance;
use super::output::Output;
use crate::wire::{
    self, CANCELLED, Dialect, HELLO_KEY, Hello, JOIN_KEY, NOT_READY, OpcodeSet, READY, Request,
    WireLimits,
};

pub(super) type SessionId = usize;

/// Why a well-formed request ends its connection. The protocol has no gentler way to say no.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("it added to the key {0:?}, whose value is not an integer")]
    NotAnInteger(String),
    #[error("it wrote to the server's own key, rankstore/hello")]
    ReservedKey,
}

/// What the server remembers of one connection.
#[derive(Default)]
struct Session {
    has_shaken_hands: bool,
    wait: Wait,
    /// The queue whose push woke it, until it next speaks. If it cancels or leaves instead, the
    /// item would lie there unannounced, so the wake-up goes to another.
    woken_for: Option<Box<[u8]>>,
    waker: Option<Waker>,
}

#[derive(Default)]
enum Wait {
    #[default]
    None,
    ForKeys(WaiterId),
    AtBarrier(Box<[u8]>),
    /// It is over, and the client has yet to be told.
    Released,
}

impl Session {
    fn release(&mut self) {
        self.wait = Wait::Released;
        if let Some(waker) = &self.waker {
            waker.wake_by_ref();
        }
    }

    fn report_release(&mut self, output: &mut Output) {
        if matches!(self.wait, Wait::Released) {
            self.wait = Wait::None;
            output.put(&[READY]);
        }
    }
}

pub(super) struct State {
    /// It holds the hello as an ordinary key, so reads need no special case.
    table: Table<SessionId>,
    sessions: Slab<Session>,
    pub(super) attendance: Attendance,
    /// Apart from the table's waiters, because only a barrier that completes releases them.
    barriers: HashMap<Vec<u8>, BTreeSet<SessionId>>,
}

impl State {
    pub(super) fn new(limits: WireLimits) -> Self {
        let hello = Hello::with_new_epoch(Dialect::Rankstore, OpcodeSet::ALL, limits);
        let mut table = Table::default();
        table.set(HELLO_KEY, hello.to_string().into());
        Self {
            table,
            sessions: Slab::new(),
            attendance: Attendance::default(),
            barriers: HashMap::new(),
        }
    }

    pub(super) fn session_count(&self) -> usize {
        self.sessions.len()
    }

    pub(super) fn ranks_joined(&self) -> i64 {
        let count = self.table.get(JOIN_KEY);
        count.and_then(|n| wire::parse_counter(n)).unwrap_or(0)
    }

    pub(super) fn open_session(&mut self) -> SessionId {
        self.sessions.insert(Session::default())
    }

    pub(super) fn close_session(&mut self, id: SessionId, was_cut_off: bool) {
        self.stop_waiting(id);
        if self.sessions.remove(id).has_shaken_hands {
            self.attendance.left(was_cut_off);
        }
    }

    /// Reports a wait that has ended, and notes whom to wake when the next one does.
    pub(super) fn collect_wake(&mut self, id: SessionId, waker: &Waker, output: &mut Output) {
        let session = &mut self.sessions[id];
        session.report_release(output);
        match &mut session.waker {
            Some(known) => known.clone_from(waker),
            unknown => *unknown = Some(waker.clone()),
        }
    }

    pub(super) fn stop_waiting(&mut self, id: SessionId) {
        match std::mem::take(&mut self.sessions[id].wait) {
            Wait::None | Wait::Released => {}
            Wait::ForKeys(waiter) => drop(self.table.cancel(waiter)),
            Wait::AtBarrier(key) => {
                if let Some(waiting) = self.barriers.get_mut(&*key)
                    && waiting.remove(&id)
                    && waiting.is_empty()
                {
                    self.barriers.remove(&*key);
                }
            }
        }
        if let Some(queue) = self.sessions[id].woken_for.take() {
            self.table.pass_on_wake(&queue);
            self.release_woken(Some(&queue));
        }
    }

    pub(super) fn answer(
        &mut self,
        id: SessionId,
        request: Request<'_>,
        output: &mut Output,
    ) -> Result<(), Refusal> {
        let session = &mut self.sessions[id];
        session.report_release(output);
        if !matches!(request, Request::CancelWait) {
            session.woken_for = None;
        }
        let outcome = self.apply(id, request, output);
        self.release_woken(None);
        outcome
    }

    fn apply(
        &mut self,
        id: SessionId,
        request: Request<'_>,
        output: &mut Output,
    ) -> Result<(), Refusal> {
        let table = &mut self.table;
        match request {
            Request::Validate => {
                self.sessions[id].has_shaken_hands = true;
                self.attendance.arrived();
            }
            Request::Ping(nonce) => output.put(&nonce),
            Request::Set(key, value) => table.set(writable(key)?, Bytes::copy_from_slice(value)),
            Request::Append(key, bytes) => table.append(writable(key)?, bytes),
            Request::MultiSet(mut fields) => {
                while let (Some(key), Some(value)) = (fields.next(), fields.next()) {
                    table.set(writable(key)?, Bytes::copy_from_slice(value));
                }
            }
            Request::CompareSet { key: HELLO_KEY, .. } => self.put_stored(HELLO_KEY, output),
            Request::CompareSet {
                key,
                expected,
                desired,
            } => match table.compare_set(key, expected, desired) {
                Some(value) => output.put_value(value),
                None => output.put_field(expected),
            },
            Request::Add(key, delta) => output.put(&self.add(key, delta)?.to_le_bytes()),
            Request::DeleteKey(key) => output.put_size(table.delete(writable(key)?).into()),
            Request::Get(key) => self.put_stored(key, output),
            Request::MultiGet(keys) => keys.for_each(|key| self.put_stored(key, output)),
            Request::Check(mut keys) => {
                let all_present = keys.all(|key| table.is_present(key));
                output.put(&[if all_present { READY } else { NOT_READY }]);
            }
            Request::GetNumKeys => output.put_size(self.key_count()),
            Request::ListKeys => {
                output.put_size(self.key_count());
                let keys = self.table.keys().filter(|key| *key != HELLO_KEY);
                keys.for_each(|key| output.put_field(key));
            }
            Request::Wait(keys) => {
                self.stop_waiting(id);
                match self.table.wait(keys, id) {
                    Some(waiter) => self.sessions[id].wait = Wait::ForKeys(waiter),
                    None => output.put(&[READY]),
                }
            }
            Request::Barrier { key, world_size } => self.arrive(id, key, world_size, output)?,
            Request::CancelWait => {
                self.stop_waiting(id);
                output.put(&[CANCELLED]);
            }
            Request::QueuePush(queue, item) => {
                table.push(queue, Bytes::copy_from_slice(item));
                self.release_woken(Some(queue));
            }
            Request::QueuePop(queue) => {
                output.put_size(table.queue_len(queue));
                if let Some(item) = table.pop(queue) {
                    output.put_value(&item);
                }
            }
            Request::QueueLen(queue) => output.put_size(table.queue_len(queue)),
        }
        Ok(())
    }

    fn key_count(&self) -> usize {
        self.table.keys().len() - 1 // Less the hello.
    }

    fn put_stored(&self, key: &[u8], output: &mut Output) {
        match self.table.get(key) {
            Some(value) => output.put_value(value),
            None => output.put_field(&[]),
        }
    }

    fn add(&mut self, key: &[u8], delta: i64) -> Result<i64, Refusal> {
        let count = match self.table.get(key) {
            Some(value) => wire::parse_counter(value)
                .ok_or_else(|| Refusal::NotAnInteger(String::from_utf8_lossy(key).into_owned()))?,
            None => 0,
        };
        let sum = count.wrapping_add(delta);
        let text = Bytes::copy_from_slice(itoa::Buffer::new().format(sum).as_bytes());
        self.table.set(key, text);
        Ok(sum)
    }

    fn arrive(
        &mut self,
        id: SessionId,
        key: &[u8],
        world_size: i64,
        output: &mut Output,
    ) -> Result<(), Refusal> {
        self.stop_waiting(id);
        if self.add(key, 1)? < world_size {
            self.barriers.entry_ref(key).or_default().insert(id);
            self.sessions[id].wait = Wait::AtBarrier(key.into());
        } else {
            for waiting in self.barriers.remove(key).unwrap_or_default() {
                self.sessions[waiting].release();
            }
            output.put(&[READY]);
        }
        Ok(())
    }

    fn release_woken(&mut self, queue: Option<&[u8]>) {
        for id in self.table.take_woken() {
            self.sessions[id].woken_for = queue.map(Box::from);
            self.sessions[id].release();
        }
    }
}

fn writable(key: &[u8]) -> Result<&[u8], Refusal> {
    match key {
        HELLO_KEY => Err(Refusal::ReservedKey),
        key => Ok(key),
    }
}
