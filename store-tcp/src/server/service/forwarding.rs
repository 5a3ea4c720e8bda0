//! The commands that are on their way to an upstream, each in a task of its own.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use store_hash::machine::Caller;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::AbortHandle;

use super::peer::{PeerId, SessionId};
use super::task::{Kind, Progress, Task};
use crate::server::upstream::{Asker, Request, Upstream};

/// Once requests on their way take more than one part in so many of the memory, a client is read only as far as
/// its equal part of that.
const REQUEST_SHARE: usize = 4;
/// That part is never less, so that each client can shake hands and have a small request on its way.
const SMALL_REQUEST: usize = 4 << 10;
/// A client is not read while it has this much on its way, which all others may have to queue behind.
const CLIENT_WINDOW: usize = 4 << 20;

pub(super) struct Pending {
    /// It tells this request from an earlier one of the same caller.
    serial: u64,
    pub(super) kind: Kind,
    is_parked: bool,
    /// Its part of its client's load. A parked one has none.
    bytes: usize,
    task: AbortHandle,
}

/// What one client has on its way.
struct Load {
    bytes: usize,
    /// Each request whose reply may be large takes one.
    turns: Arc<Semaphore>,
}

pub(super) struct Forwarding {
    pub(super) upstream: Arc<Upstream>,
    pending: BTreeMap<Caller<SessionId>, Pending>,
    /// The memory of each request that is neither done nor parked, whether or not its caller is left.
    unsettled: BTreeMap<u64, usize>,
    pub(super) bytes: usize,
    loads: BTreeMap<SessionId, Load>,
    last_serial: u64,
    report: mpsc::UnboundedSender<Progress>,
    /// The connections that wait for there to be less on its way.
    pub(super) held_back: Vec<PeerId>,
    pub(super) loss: Option<String>,
}

impl Forwarding {
    pub(super) fn new(upstream: Arc<Upstream>, report: mpsc::UnboundedSender<Progress>) -> Self {
        Self {
            upstream,
            pending: BTreeMap::new(),
            unsettled: BTreeMap::new(),
            bytes: 0,
            loads: BTreeMap::new(),
            last_serial: 0,
            report,
            held_back: Vec::new(),
            loss: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.unsettled.len()
    }

    pub(super) fn has(&self, caller: Caller<SessionId>) -> bool {
        self.pending.contains_key(&caller)
    }

    pub(super) fn ids_before(&self, session: SessionId, id: u64) -> Vec<u64> {
        let caller = |request| Caller { session, request };
        let before = self.pending.range(caller(0)..caller(id));
        before.map(|(caller, _)| caller.request).collect()
    }

    /// A stock client's requests are carried out in order.
    pub(super) fn is_busy_with(&self, peer: PeerId) -> bool {
        let caller = |request| Caller {
            session: SessionId::Connection(peer),
            request,
        };
        self.pending
            .range(caller(0)..=caller(u64::MAX))
            .any(|(_, pending)| !pending.is_parked)
    }

    pub(super) fn is_congested(&self, memory_limit: usize) -> bool {
        self.bytes > memory_limit / REQUEST_SHARE
    }

    fn load_of(&self, session: SessionId) -> usize {
        self.loads.get(&session).map_or(0, |load| load.bytes)
    }

    pub(super) fn fills_its_window(&self, session: SessionId) -> bool {
        self.load_of(session) > CLIENT_WINDOW
    }

    /// Whether one of so many `clients` must wait with its `unanswered` bytes until the congestion is over.
    pub(super) fn is_past_its_part(
        &self,
        session: SessionId,
        unanswered: usize,
        clients: usize,
        memory_limit: usize,
    ) -> bool {
        let part = SMALL_REQUEST.max(memory_limit / REQUEST_SHARE / clients.max(1));
        self.is_congested(memory_limit) && self.load_of(session) + unanswered > part
    }

    pub(super) fn start(
        &mut self,
        caller: Caller<SessionId>,
        (request, bytes): (Request, usize),
        asker: Asker,
    ) {
        let kind = match request {
            Request::Wait(_) => Kind::Wait,
            Request::Barrier(..) => Kind::Barrier,
            Request::Pop(_) if asker != Asker::Stock => Kind::Pop,
            _ if request.writes() => Kind::Write,
            _ => Kind::Read,
        };
        self.last_serial += 1;
        let serial = self.last_serial;
        let load = self.loads.entry(caller.session).or_insert_with(|| Load {
            bytes: 0,
            turns: Arc::new(Semaphore::new(self.upstream.fetches.turns_of_a_client)),
        });
        load.bytes += bytes;
        let task = Task {
            upstream: Arc::clone(&self.upstream),
            caller,
            serial,
            turns: Arc::clone(&load.turns),
            report: self.report.clone(),
        };
        let task = tokio::spawn(task.run(request, asker, kind));
        self.bytes += bytes;
        self.unsettled.insert(serial, bytes);
        self.pending.insert(
            caller,
            Pending {
                serial,
                kind,
                is_parked: false,
                bytes,
                task: task.abort_handle(),
            },
        );
    }

    fn settle(&mut self, serial: u64) {
        self.bytes -= self.unsettled.remove(&serial).unwrap_or(0);
    }

    fn unload(&mut self, session: SessionId, bytes: usize) {
        if let Entry::Occupied(mut load) = self.loads.entry(session) {
            load.get_mut().bytes -= bytes;
            if load.get().bytes == 0 {
                load.remove();
            }
        }
    }

    /// Nobody awaits these any more. A write is still carried out.
    pub(super) fn forget(
        &mut self,
        callers: std::ops::RangeInclusive<Caller<SessionId>>,
        is_chosen: impl Fn(Kind) -> bool,
    ) {
        for (caller, pending) in Vec::from_iter(
            self.pending
                .extract_if(callers, |_, pending| is_chosen(pending.kind)),
        ) {
            self.unload(caller.session, pending.bytes);
            if pending.kind != Kind::Write {
                pending.task.abort();
                self.settle(pending.serial);
            }
        }
    }

    /// Gives the request's kind, if its caller is left for the news.
    pub(super) fn note(&mut self, progress: &Progress) -> Option<Kind> {
        if !progress.has_more {
            self.settle(progress.serial);
        }
        let pending = (self.pending.get_mut(&progress.caller))
            .filter(|pending| pending.serial == progress.serial)?;
        let kind = pending.kind;
        if progress.has_more {
            return Some(kind);
        }
        let bytes = std::mem::take(&mut pending.bytes);
        match progress.outcome {
            None => pending.is_parked = true,
            Some(_) => drop(self.pending.remove(&progress.caller)),
        }
        self.unload(progress.caller.session, bytes);
        Some(kind)
    }
}
