//! The calls that a backend has started and not finished, and which clients must wait for them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::RangeInclusive;

use bytes::Bytes;

use super::backend::{Call, Origin, Progress, Step};
use crate::{Caller, Command, Fields, SessionId};

/// Roughly what a call takes while it is in flight, beside its keys and values.
const CALL_OVERHEAD: usize = 1024;
/// Once calls in flight take more than one part in so many of the memory, a client is read only as far as
/// its equal part of that.
const SHARE: usize = 4;
/// That part is never less, so that each client can shake hands and have a small call in flight.
const SMALL_CALL: usize = 4 << 10;
/// A client is not read while it has this much in flight, which all others may have to queue behind.
const CLIENT_WINDOW: usize = 4 << 20;

/// What becomes of a call whose caller no longer awaits it.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A read or a wait. It is called off, since the client would send it again.
    Read,
    /// It is carried out all the same.
    Write,
    /// An arrival at a barrier, or a native client's pop. It is called off once the client is done with it.
    RevocableWrite,
}

struct StartedCall {
    serial: u64,
    kind: Kind,
    /// Its part of its client's load. One that waits has none.
    bytes: usize,
    call_off: Box<dyn FnOnce() + Send>,
}

pub(super) struct InFlight {
    pending: BTreeMap<Caller, StartedCall>,
    /// By serial, the memory of each call that is neither done nor waiting, whether or not its caller is left.
    at_work: BTreeMap<u64, usize>,
    bytes: usize,
    /// The bytes that each client has at work.
    loads: BTreeMap<SessionId, usize>,
    congested_above: usize,
}

impl InFlight {
    pub(super) fn new(max_memory: usize) -> Self {
        Self {
            pending: BTreeMap::new(),
            at_work: BTreeMap::new(),
            bytes: 0,
            loads: BTreeMap::new(),
            congested_above: max_memory / SHARE,
        }
    }

    pub(super) fn set_max_memory(&mut self, max_memory: usize) {
        self.congested_above = max_memory / SHARE;
    }

    /// The number of calls that are at work.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.at_work.len()
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub(super) fn has(&self, caller: Caller) -> bool {
        self.pending.contains_key(&caller)
    }

    pub(super) fn is_congested(&self) -> bool {
        self.bytes > self.congested_above
    }

    /// Whether one of so many `clients` must wait with its `unanswered` bytes until the congestion is over.
    pub(super) fn is_past_its_part(
        &self,
        session: SessionId,
        unanswered: usize,
        clients: usize,
    ) -> bool {
        let part = SMALL_CALL.max(self.congested_above / clients.max(1));
        self.is_congested() && self.loads.get(&session).unwrap_or(&0) + unanswered > part
    }

    /// Whether a client must wait for its own calls. Those of a stock client are carried out in order.
    pub(super) fn is_busy_with(&self, session: SessionId) -> bool {
        let window = match session {
            SessionId::Connection(_) => 0,
            SessionId::Native(_) => CLIENT_WINDOW,
        };
        self.loads.get(&session).is_some_and(|load| *load > window)
    }

    pub(super) fn start(&mut self, call: &Call<'_>, call_off: Box<dyn FnOnce() + Send>) {
        let kind = match call.command {
            Command::Barrier(..) => Kind::RevocableWrite,
            Command::Pop(_) if call.origin != Origin::Stock => Kind::RevocableWrite,
            _ if call.command.writes() => Kind::Write,
            _ => Kind::Read,
        };
        let bytes = std::cell::Cell::new(CALL_OVERHEAD);
        let count = |string: &[u8]| bytes.set(bytes.get() + string.len() + size_of::<Bytes>());
        (call.command.clone()).map(count, |list: Fields<'_>| list.for_each(count));
        let (bytes, serial) = (bytes.get(), call.serial);
        self.bytes += bytes;
        *self.loads.entry(call.caller.session).or_default() += bytes;
        self.at_work.insert(serial, bytes);
        let pending = StartedCall {
            serial,
            kind,
            bytes,
            call_off,
        };
        self.pending.insert(call.caller, pending);
    }

    /// Nobody awaits the reads among `callers` any more, nor their writes if those are included.
    pub(super) fn forget(&mut self, callers: RangeInclusive<Caller>, includes_writes: bool) {
        let is_chosen =
            |_: &Caller, pending: &mut StartedCall| includes_writes || pending.kind == Kind::Read;
        for (caller, pending) in Vec::from_iter(self.pending.extract_if(callers, is_chosen)) {
            self.unload(caller.session, pending.bytes);
            if pending.kind != Kind::Write {
                (pending.call_off)();
                self.settle(pending.serial);
            }
        }
    }

    /// If the caller still awaits the call, this says whether it is a write.
    pub(super) fn note(&mut self, progress: &Progress) -> Option<bool> {
        let is_at_work = matches!(progress.step, Step::Part(_));
        if !is_at_work {
            self.settle(progress.serial);
        }
        let pending = (self.pending.get_mut(&progress.caller))
            .filter(|pending| pending.serial == progress.serial)?;
        let writes = pending.kind != Kind::Read;
        if !is_at_work {
            let bytes = std::mem::take(&mut pending.bytes);
            self.unload(progress.caller.session, bytes);
        }
        if matches!(progress.step, Step::Last(_)) {
            self.pending.remove(&progress.caller);
        }
        Some(writes)
    }

    fn settle(&mut self, serial: u64) {
        self.bytes -= self.at_work.remove(&serial).unwrap_or(0);
    }

    fn unload(&mut self, session: SessionId, bytes: usize) {
        if let Entry::Occupied(mut load) = self.loads.entry(session) {
            *load.get_mut() -= bytes;
            if *load.get() == 0 {
                load.remove();
            }
        }
    }
}
