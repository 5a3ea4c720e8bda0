//! The service: its connections and sessions, and their commands.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use slab::Slab;
use store_core::backend::not_an_integer;
use store_hash::machine::{
    Caller, Command, Event, LeaseCommand, Machine, Refusal, Reply, Rules, Values,
};
use tokio::sync::Notify;

use super::clients::ClientCounts;
use super::forwarding::Forwarding;
use super::memory::Memory;
use super::peer::{Peer, PeerId, SessionId, SessionKey};
use super::receipts::Receipt;
use super::repeated::LastRead;
use super::sessions::{Session, Sessions, Stale};
use super::summary::shown;
use super::task::Kind;
use crate::protocol::native::{Attach, RefusalKind, Refused};
use crate::protocol::{Fields, HELLO_KEY, Hello, JOIN_KEY, parse_counter};
use crate::server::drops::Dropped;
use crate::server::output::{SHARE_FROM, SendfileCache};
use crate::server::settings::Settings;

/// The time that a native client has to pop the item that woke it, before another is woken too.
const TIME_TO_POP: Duration = Duration::from_millis(100);

/// When the service next wants to be told the time.
#[derive(Default)]
pub(super) struct Alarm {
    pub(super) due: Duration,
    pub(super) on_earlier: Arc<Notify>,
}

impl Alarm {
    fn no_later_than(&mut self, due: Duration) {
        if due < self.due {
            self.due = due;
            self.on_earlier.notify_one();
        }
    }
}

pub(in crate::server) struct Service {
    pub(super) machine: Machine<SessionId>,
    pub(super) peers: Slab<Peer>,
    pub(super) sessions: Sessions,
    pub(in crate::server) clients: ClientCounts,
    pub(super) memory: Memory,
    pub(super) last_read: LastRead,
    /// Queues whose item woke a native client, each with the time by which that should have popped.
    pub(super) unconfirmed_wakes: VecDeque<(Duration, Arc<[u8]>)>,
    pub(super) next_sweep: Duration,
    pub(super) alarm: Alarm,
    pub(super) requests: u64,
    pub(super) forwarding: Option<Forwarding>,
}

/// As PyTorch's server does it, so that all clients agree.
fn add(key: &[u8], value: Option<&[u8]>, delta: i64) -> store_core::Result<i64> {
    let count = value.map_or(Some(0), parse_counter);
    (count.map(|count| count.wrapping_add(delta))).ok_or_else(|| not_an_integer(&shown(key)))
}

impl Service {
    pub(in crate::server) fn new(hello: &Hello, settings: &Settings, is_plain: bool) -> Self {
        let memory = Memory::new(settings.max_memory, is_plain);
        let rules = Rules {
            add,
            max_value_len: hello.limits.value_len,
            max_data: memory.data_share(),
            report_removals_from: SHARE_FROM,
            token_floor: settings.token_floor,
        };
        Self {
            machine: Machine::new(rules).with_constant(HELLO_KEY, hello.to_string().into()),
            peers: Slab::new(),
            sessions: Sessions::default(),
            clients: ClientCounts::default(),
            memory,
            last_read: LastRead::default(),
            unconfirmed_wakes: VecDeque::new(),
            next_sweep: Duration::ZERO,
            alarm: Alarm::default(),
            requests: 0,
            forwarding: None,
        }
    }

    pub(in crate::server) fn ranks_joined(&self) -> i64 {
        if let Some(forwarding) = &self.forwarding {
            return forwarding
                .upstream
                .ranks_joined
                .load(std::sync::atomic::Ordering::Relaxed);
        }
        let count = self.machine.get(JOIN_KEY);
        count.and_then(|count| parse_counter(count)).unwrap_or(0)
    }

    pub(in crate::server) fn has_key(&self, key: &[u8]) -> bool {
        self.machine.get(key).is_some()
    }

    #[inline]
    pub(in crate::server) fn count_request(&mut self) {
        self.requests += 1;
    }

    /// Carries out a command. `write` takes what it needs from the reply, which borrows from the store.
    #[inline]
    pub(in crate::server) fn execute<'a, T>(
        &mut self,
        caller: Caller<SessionId>,
        mut command: Command<'a, Fields<'a>>,
        now: Duration,
        write: impl for<'m> FnOnce(
            Reply<'m, Values<'m, SessionId, Fields<'a>>>,
            &mut SendfileCache,
        ) -> T,
    ) -> Result<T, Refused> {
        match &mut command {
            Command::Lease(LeaseCommand::Acquire(.., ttl)) => {
                self.alarm.no_later_than(now.saturating_add(*ttl))
            }
            Command::Wait(keys) | Command::Check(keys) if self.has_reply_for(keys) => {
                *keys = Fields::default()
            }
            _ => {}
        }
        let reply = self.machine.apply(caller, command, now);
        let written = reply.map(|reply| write(reply, &mut self.memory.sendfile_cache));
        self.deliver_events(now);
        written.map_err(|refusal| self.explain(refusal, now))
    }

    #[cold]
    fn explain(&mut self, refusal: Refusal, now: Duration) -> Refused {
        match refusal {
            Refusal::NotAnInteger(error) => Refused::new(RefusalKind::NotAnInteger, error.to_string()),
            Refusal::TooLong { len, limit } => Refused::new(
                RefusalKind::TooLarge,
                format!("the append would make a value of {len} bytes, past the limit of {limit} bytes"),
            ),
            Refusal::Full(share) => self.memory.refuse_write(
                format!("the server is full: the write would take its data past {share} bytes, their share of --max-memory"),
                now,
            ),
            Refusal::Constant => Refused::new(
                RefusalKind::Invalid,
                "the server's own key, rankstore/hello, cannot be written",
            ),
        }
    }

    #[inline]
    pub(super) fn deliver_events(&mut self, now: Duration) {
        for event in self.machine.events() {
            let (caller, queue) = match event {
                Event::Released { caller, queue } => (caller, queue),
                Event::Removed(value) => {
                    self.memory.retire(value);
                    continue;
                }
            };
            let peer = match caller.session {
                SessionId::Connection(peer) => {
                    self.peers[peer].woken_for = queue;
                    Some(peer)
                }
                SessionId::Native(key) => {
                    if let Some(queue) = queue {
                        self.unconfirmed_wakes.push_back((now + TIME_TO_POP, queue));
                        self.alarm.no_later_than(now + TIME_TO_POP);
                    }
                    self.sessions.get(key).and_then(Session::peer)
                }
            };
            if let Some(peer) = peer {
                self.peers[peer].release(caller.request);
            }
        }
    }
}

/// A connection's life.
impl Service {
    pub(in crate::server) fn connect(&mut self, address: SocketAddr) -> PeerId {
        self.peers.insert(Peer::new(address))
    }

    pub(in crate::server) fn handshake_done(&mut self, id: PeerId) {
        self.peers[id].is_handshake_done = true;
        self.clients.arrived();
    }

    /// Notes whom to wake when there is news for the connection. It fails if that must end.
    pub(in crate::server) fn set_waker(
        &mut self,
        id: PeerId,
        waker: &Waker,
    ) -> Result<(), Dropped> {
        match &mut self.peers[id].waker {
            Some(known) => known.clone_from(waker),
            unknown => *unknown = Some(waker.clone()),
        }
        self.check_peer(id)
    }

    #[inline]
    pub(super) fn check_peer(&self, id: PeerId) -> Result<(), Dropped> {
        let (peer, limit) = (&self.peers[id], self.memory.limit);
        match peer.evicted_with {
            Some(held) => Err(Dropped::Evicted { held, limit }),
            None if peer.is_replaced => Err(Dropped::Unneeded),
            None => self
                .upstream_loss()
                .filter(|_| peer.has_lost_upstream)
                .map_or(Ok(()), |cause| Err(Dropped::Upstream(cause.into()))),
        }
    }

    /// The parked requests that have ended since the last call.
    #[inline]
    pub(in crate::server) fn take_released(&mut self, id: PeerId) -> Vec<u64> {
        std::mem::take(&mut self.peers[id].released)
    }

    /// The same for a stock client.
    #[inline]
    pub(in crate::server) fn take_is_released(&mut self, id: PeerId) -> bool {
        std::mem::take(&mut self.peers[id].is_released)
    }

    /// A stock client has spoken, and so has used any wake-up from a queue.
    #[inline]
    pub(in crate::server) fn keep_wake(&mut self, id: PeerId) {
        self.peers[id].woken_for = None;
    }

    /// Ends a stock client's wait.
    pub(in crate::server) fn stop_waiting(&mut self, id: PeerId, now: Duration) {
        let session = SessionId::Connection(id);
        self.machine.cancel(Caller {
            session,
            request: 0,
        });
        self.forget_forwarded(session, 0..=u64::MAX, |_| true);
        if let Some(queue) = self.peers[id].woken_for.take() {
            self.machine.pass_on(&queue);
            self.deliver_events(now);
        }
    }

    /// The connection makes no more requests. Gives its address.
    pub(in crate::server) fn stop_serving(&mut self, id: PeerId, now: Duration) -> SocketAddr {
        self.stop_waiting(id, now);
        match self.peers[id].session.take() {
            Some(key) if self.peers[id].evicted_with.is_some() => self.end_session(key),
            Some(key) => {
                // The client sends its waits again. Meanwhile they would only swallow wake-ups.
                self.cancel_waits(key);
                let parked_bytes = self.machine.waiting_bytes_of(SessionId::Native(key));
                self.sessions.detach(key, parked_bytes, now);
                if let Some((end, _)) = self.sessions.next_to_end() {
                    self.alarm.no_later_than(end);
                }
            }
            None => {}
        }
        self.peers[id].address
    }

    pub(in crate::server) fn disconnect(&mut self, id: PeerId, was_cut_off: bool, now: Duration) {
        self.stop_serving(id, now);
        let peer = self.peers.remove(id);
        self.memory.forget(&peer);
        if peer.is_handshake_done {
            self.clients.left(was_cut_off);
        }
    }
}

/// A native session's life.
impl Service {
    pub(in crate::server) fn session_of(&self, id: PeerId) -> Option<SessionKey> {
        self.peers[id].session
    }

    pub(in crate::server) fn attach(
        &mut self,
        id: PeerId,
        attach: Attach,
    ) -> Result<SessionKey, Dropped> {
        let (key, first_unanswered) = (attach.session, attach.first_unanswered);
        let attached = self
            .sessions
            .attach(id, self.peers[id].address.ip(), attach);
        if let Some(replaced) = attached.map_err(|Stale| Dropped::Unneeded)? {
            let replaced = &mut self.peers[replaced];
            (replaced.session, replaced.is_replaced) = (None, true);
            replaced.wake();
            self.cancel_waits(key);
        }
        self.peers[id].session = Some(key);
        // Their acknowledgements may have been lost with the last connection, or gone to a replica.
        let answered =
            (self.sessions.get(key)).map(|session| session.receipts.ids_before(first_unanswered));
        let on_their_way = (self.forwarding.as_ref())
            .map(|forwarding| forwarding.ids_before(SessionId::Native(key), first_unanswered));
        for request in answered.into_iter().chain(on_their_way).flatten() {
            self.finish(key, request);
        }
        Ok(key)
    }

    fn cancel_waits(&mut self, key: SessionKey) {
        self.machine.cancel_waits(SessionId::Native(key));
        self.forget_forwarded(SessionId::Native(key), 0..=u64::MAX, |kind| {
            matches!(kind, Kind::Wait | Kind::Read)
        });
    }

    /// Whether it is still being answered.
    #[inline]
    pub(in crate::server) fn is_pending(&self, caller: Caller<SessionId>, may_park: bool) -> bool {
        (may_park && self.machine.is_parked(caller))
            || self
                .forwarding
                .as_ref()
                .is_some_and(|forwarding| forwarding.has(caller))
    }

    /// A session has added to the join counter, as a relay does for each rank behind it.
    pub(in crate::server) fn note_joined(&mut self, key: SessionKey, ranks: i64) {
        self.sessions.note_joined(key, ranks);
    }

    /// What a write was answered before. `None` means that it is new.
    pub(in crate::server) fn receipt(
        &self,
        key: SessionKey,
        request: u64,
    ) -> Result<Option<&Receipt>, Refused> {
        (self.sessions.get(key)).map_or(Ok(None), |session| session.receipts.get(request))
    }

    pub(in crate::server) fn keep_receipt(
        &mut self,
        key: SessionKey,
        receipt: Receipt,
        now: Duration,
    ) {
        (self.sessions).change_receipts(key, |receipts| receipts.insert(receipt, now));
    }

    /// The client is done with a request.
    pub(in crate::server) fn finish(&mut self, key: SessionKey, request: u64) {
        (self.sessions).change_receipts(key, |receipts| receipts.remove(request));
        let session = SessionId::Native(key);
        self.machine.cancel(Caller { session, request });
        self.forget_forwarded(session, request..=request, |_| true);
    }

    pub(in crate::server) fn end_session(&mut self, key: SessionKey) {
        self.machine.end_session(SessionId::Native(key));
        self.forget_forwarded(SessionId::Native(key), 0..=u64::MAX, |_| true);
        if let Some(peer) = self.sessions.remove(key).and_then(|session| session.peer()) {
            self.peers[peer].session = None;
        }
    }
}
