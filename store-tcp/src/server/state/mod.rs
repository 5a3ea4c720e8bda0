//! What each request does, without I/O.

mod memory;
mod status;
mod summary;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use hashbrown::HashMap;
use slab::Slab;
use store_core::Bytes;
use store_core::backend::compare_matches;
use store_hash::table::{ENTRY_OVERHEAD, Table, WaiterId};

use super::drops::Dropped;
use super::linger::Attendance;
use super::output::Output;
use super::pages::PAGED_FROM;
use crate::wire::{
    self, CANCELLED, Dialect, Fields, HELLO_KEY, Hello, JOIN_KEY, NOT_READY, OpcodeSet, READY,
    Request, WireLimits,
};
pub(super) use memory::Holdings;
use memory::Memory;

pub(super) type SessionId = usize;

/// What the server remembers of one connection.
struct Session {
    peer: SocketAddr,
    holdings: Holdings,
    /// The addresses of the stored values that its replies keep alive.
    pins: Box<[usize]>,
    /// About how much memory its wait takes.
    wait_bytes: usize,
    /// What it held when it was chosen to make room.
    evicted_with: Option<usize>,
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
    ForKeys(WaiterId, Instant),
    AtBarrier(Arc<[u8]>, Instant),
    /// It is over, and the client has yet to be told.
    Released,
}

impl Session {
    fn release(&mut self) {
        (self.wait, self.wait_bytes) = (Wait::Released, 0);
        self.wake();
    }

    fn wake(&self) {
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

#[derive(Default)]
struct Barrier {
    /// As the latest arrival said.
    expected: i64,
    waiting: BTreeSet<SessionId>,
}

pub(super) struct State {
    /// It holds the hello as an ordinary key, so reads need no special case.
    table: Table<SessionId>,
    sessions: Slab<Session>,
    pub(super) attendance: Attendance,
    /// Apart from the table's waiters, because only a barrier that completes releases them.
    barriers: HashMap<Arc<[u8]>, Barrier>,
    memory: Memory,
    max_value_len: usize,
    requests: u64,
}

impl State {
    pub(super) fn new(limits: WireLimits, max_memory: usize, is_plain: bool) -> Self {
        let hello = Hello::with_new_epoch(Dialect::Rankstore, OpcodeSet::ALL, limits);
        let mut table = Table::default();
        table.set(HELLO_KEY, hello.to_string().into());
        Self {
            table,
            sessions: Slab::new(),
            attendance: Attendance::default(),
            barriers: HashMap::new(),
            memory: Memory::new(max_memory, is_plain),
            max_value_len: limits.value_len,
            requests: 0,
        }
    }

    pub(super) fn ranks_joined(&self) -> i64 {
        let count = self.table.get(JOIN_KEY);
        count.and_then(|n| wire::parse_counter(n)).unwrap_or(0)
    }

    pub(super) fn open_session(&mut self, peer: SocketAddr) -> SessionId {
        self.sessions.insert(Session {
            peer,
            holdings: Holdings::default(),
            pins: Box::default(),
            wait_bytes: 0,
            evicted_with: None,
            has_shaken_hands: false,
            wait: Wait::None,
            woken_for: None,
            waker: None,
        })
    }

    /// It makes no more requests. Gives its peer.
    pub(super) fn end_session(&mut self, id: SessionId) -> SocketAddr {
        self.stop_waiting(id);
        self.sessions[id].peer
    }

    pub(super) fn close_session(&mut self, id: SessionId, was_cut_off: bool) {
        self.stop_waiting(id);
        let session = self.sessions.remove(id);
        self.memory.forget(&session);
        if session.has_shaken_hands {
            self.attendance.left(was_cut_off);
        }
    }

    /// Reports a wait that has ended, and notes whom to wake when the next one does.
    pub(super) fn collect_wake(
        &mut self,
        id: SessionId,
        waker: &Waker,
        output: &mut Output,
    ) -> Result<(), Dropped> {
        let session = &mut self.sessions[id];
        session.report_release(output);
        match &mut session.waker {
            Some(known) => known.clone_from(waker),
            unknown => *unknown = Some(waker.clone()),
        }
        self.check_evicted(id)
    }

    fn stop_waiting(&mut self, id: SessionId) {
        self.sessions[id].wait_bytes = 0;
        match std::mem::take(&mut self.sessions[id].wait) {
            Wait::None | Wait::Released => {}
            Wait::ForKeys(waiter, _) => drop(self.table.cancel(waiter)),
            Wait::AtBarrier(key, _) => {
                if let Some(barrier) = self.barriers.get_mut(&*key)
                    && barrier.waiting.remove(&id)
                    && barrier.waiting.is_empty()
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
    ) -> Result<(), Dropped> {
        let session = &mut self.sessions[id];
        session.report_release(output);
        if !matches!(request, Request::CancelWait) {
            session.woken_for = None;
        }
        self.requests += 1;
        let outcome = self.apply(id, request, output);
        self.release_woken(None);
        outcome.and_then(|()| self.make_room(id))
    }

    fn apply(
        &mut self,
        id: SessionId,
        request: Request<'_>,
        output: &mut Output,
    ) -> Result<(), Dropped> {
        let table = &mut self.table;
        match request {
            Request::Validate => {
                self.sessions[id].has_shaken_hands = true;
                self.attendance.arrived();
            }
            Request::Ping(nonce) => output.put(&nonce),
            Request::Set(key, value) => self.set(key, value)?,
            Request::Append(key, bytes) => self.append(key, bytes)?,
            Request::MultiSet(fields) => self.multi_set(fields)?,
            Request::CompareSet { key: HELLO_KEY, .. } => self.put_stored(HELLO_KEY, output),
            Request::CompareSet {
                key,
                expected,
                desired,
            } => {
                if compare_matches(table.get(key).map(|value| &value[..]), expected) {
                    self.set(key, desired)?;
                }
                match self.table.get(key) {
                    Some(value) => output.put_value(value),
                    None => output.put_field(expected),
                }
            }
            Request::Add(key, delta) => output.put(&self.add(key, delta)?.to_le_bytes()),
            Request::DeleteKey(key) => {
                let deleted = table.delete(writable(key)?);
                output.put_size(deleted.is_some().into());
                self.memory.retire(deleted);
            }
            Request::Get(key) => self.put_stored(key, output),
            Request::MultiGet(keys) => {
                for key in keys {
                    self.put_stored(key, output);
                    self.check_reply(output.own_bytes())?;
                }
            }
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
                let before = self.table.waiting_bytes();
                let Some(waiter) = self.table.wait(keys, id) else {
                    output.put(&[READY]);
                    return Ok(());
                };
                let session = &mut self.sessions[id];
                session.wait = Wait::ForKeys(waiter, Instant::now());
                session.wait_bytes = self.table.waiting_bytes() - before;
            }
            Request::Barrier { key, world_size } => self.arrive(id, key, world_size, output)?,
            Request::CancelWait => {
                self.stop_waiting(id);
                output.put(&[CANCELLED]);
            }
            Request::QueuePush(queue, item) => {
                self.admit(queue.len() + item.len() + 2 * ENTRY_OVERHEAD)?;
                self.table.push(queue, Bytes::copy_from_slice(item));
                self.release_woken(Some(queue));
            }
            Request::QueuePop(queue) => {
                output.put_size(table.queue_len(queue));
                if let Some(item) = table.pop(queue) {
                    output.put_value(&item);
                    self.memory.retire(Some(item));
                }
            }
            Request::QueueLen(queue) => output.put_size(table.queue_len(queue)),
        }
        Ok(())
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> Result<(), Dropped> {
        self.admit_entries([(writable(key)?, value.len())].into_iter())?;
        let replaced = self.table.set(key, Bytes::copy_from_slice(value));
        self.memory.retire(replaced);
        Ok(())
    }

    fn multi_set(&mut self, mut fields: Fields<'_>) -> Result<(), Dropped> {
        let mut pairs = std::iter::from_fn(move || fields.next().zip(fields.next()));
        pairs
            .clone()
            .try_for_each(|(key, _)| writable(key).map(drop))?;
        self.admit_entries(pairs.clone().map(|(key, value)| (key, value.len())))?;
        for (key, value) in &mut pairs {
            let replaced = self.table.set(key, Bytes::copy_from_slice(value));
            self.memory.retire(replaced);
        }
        Ok(())
    }

    fn append(&mut self, key: &[u8], bytes: &[u8]) -> Result<(), Dropped> {
        let stored = self.table.get(writable(key)?);
        let (len, limit) = (
            stored.map_or(0, Bytes::len) + bytes.len(),
            self.max_value_len,
        );
        if len > limit {
            return Err(Dropped::LongAppend { len, limit });
        }
        // Such a value is copied, and its readers keep the old one.
        let in_use = stored.filter(|value| !value.is_unique()).cloned();
        self.admit_entries([(key, len)].into_iter())?;
        self.table.append(key, bytes);
        self.memory.retire(in_use);
        Ok(())
    }

    fn key_count(&self) -> usize {
        self.table.keys().len() - 1 // Less the hello.
    }

    #[inline(always)] // An all-gather calls it for every pair of ranks.
    fn put_stored(&mut self, key: &[u8], output: &mut Output) {
        match self.table.get(key) {
            Some(value) if value.len() >= PAGED_FROM => {
                output.put_shared(value, self.memory.pages.read(value))
            }
            Some(value) => output.put_value(value),
            None => output.put_field(&[]),
        }
    }

    fn add(&mut self, key: &[u8], delta: i64) -> Result<i64, Dropped> {
        let count = match self.table.get(key) {
            Some(value) => wire::parse_counter(value)
                .ok_or_else(|| Dropped::NotAnInteger(summary::shown(key)))?,
            None => self.admit(key.len() + ENTRY_OVERHEAD).map(|()| 0)?,
        };
        let sum = count.wrapping_add(delta);
        let text = Bytes::copy_from_slice(itoa::Buffer::new().format(sum).as_bytes());
        let replaced = self.table.set(key, text);
        self.memory.retire(replaced);
        Ok(sum)
    }

    fn arrive(
        &mut self,
        id: SessionId,
        key: &[u8],
        world_size: i64,
        output: &mut Output,
    ) -> Result<(), Dropped> {
        self.stop_waiting(id);
        if self.add(key, 1)? < world_size {
            // One copy of the key, however many wait.
            let key = (self.barriers.get_key_value(key))
                .map_or_else(|| key.into(), |(key, _)| Arc::clone(key));
            let barrier = self.barriers.entry(Arc::clone(&key)).or_default();
            barrier.expected = world_size;
            barrier.waiting.insert(id);
            self.sessions[id].wait = Wait::AtBarrier(key, Instant::now());
        } else {
            for waiting in self.barriers.remove(key).unwrap_or_default().waiting {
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

fn writable(key: &[u8]) -> Result<&[u8], Dropped> {
    match key {
        HELLO_KEY => Err(Dropped::ReservedKey),
        key => Ok(key),
    }
}
