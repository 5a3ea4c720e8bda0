//! What the connections of one server share, whichever backend is beneath them.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;

use super::backend::{Backend, Call, Execution, Origin, Progress, Step};
use super::buffers::Buffers;
use super::dropped::Dropped;
use super::in_flight::InFlight;
use super::peers::{BufferUsage, ClientCounts, Ending, LateReply, Peer, Peers};
use super::receipts::Receipt;
use super::sendfile::{CopyToFile, SendfileCache};
use super::sessions::{Sessions, Stale};
use crate::names::JOIN_KEY;
use crate::native::{Attach, Label};
use crate::waits::{Released, ReleasedBy};
use crate::{
    Caller, Command, Fields, HELLO_KEY, Hello, LeaseCommand, Lookup, PeerId, RefusalKind, Refused,
    Reply, SessionId, SessionKey, Table, Waits, WireCommand, WireLimits,
};

/// The time that a native client has to pop the item that woke it, before another is woken too.
const TIME_TO_POP: Duration = Duration::from_millis(100);
/// How often old receipts are looked for.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// A refused write is logged if none was for this long.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// When memory is short, sessions without a connection keep one part in so many of it.
const DETACHED_SHARE: usize = 16;
/// The last part in so many of the memory takes no waits of a session that has many.
const SHARE_FOR_THE_MODEST: usize = 32;
/// Waits also count as many if they take more than one part in so many.
const MODEST_WAITS: usize = 256;
const ALL_REQUESTS: RangeInclusive<u64> = 0..=u64::MAX;

/// Hands commands to a backend, and keeps all that is not data: sessions, receipts, waits, the calls in
/// flight, and the limit on memory. Past that limit, the connection that holds the most is dropped.
#[allow(missing_debug_implementations)] // Its status says more.
pub struct Service {
    backend: Box<dyn Backend>,
    /// Why the backend is lost, while it is.
    loss: Option<String>,
    hello: Bytes,
    limits: WireLimits,
    tenant: Option<String>,
    /// What the owner has set.
    allotted_memory: usize,
    /// It is more than that while the data are, since they must not leave the clients no room to delete them.
    max_memory: usize,
    peers: Peers,
    accepted: u64,
    sessions: Sessions,
    waits: Waits,
    in_flight: InFlight,
    buffers: Buffers,
    sendfile_cache: SendfileCache,
    /// The long values that the current command has taken out of the table.
    removed: Vec<Bytes>,
    /// Queues whose item woke a native client, each with the time by which that should have popped.
    unconfirmed_wakes: VecDeque<(Duration, Arc<[u8]>)>,
    next_sweep: Duration,
    alarm: Alarm,
    requests: u64,
    refused_writes: u64,
    last_refused_write: Option<Duration>,
}

/// When the service next wants to be told the time.
#[derive(Default)]
struct Alarm {
    due: Duration,
    waker: Option<Waker>,
}

impl Alarm {
    fn no_later_than(&mut self, due: Duration) {
        if due < self.due {
            self.due = due;
            self.waker.take().into_iter().for_each(Waker::wake);
        }
    }
}

/// Counts and sizes, for the status.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)] // The status has their names.
pub struct Figures {
    pub accepted: u64,
    pub requests: u64,
    pub sessions: usize,
    pub calls_in_flight: usize,
    pub data_bytes: usize,
    pub buffer_bytes: usize,
    pub session_bytes: usize,
    pub max_memory: usize,
    pub refused_writes: u64,
    pub last_refused_write: Option<Duration>,
}

/// For the server's owner.
impl Service {
    /// With `copy_to_file`, large values that many read are sent from files.
    pub fn new(
        backend: Box<dyn Backend>,
        hello: &Hello,
        max_memory: usize,
        copy_to_file: Option<CopyToFile>,
    ) -> Self {
        Self {
            backend,
            loss: None,
            hello: hello.to_string().into(),
            limits: hello.limits,
            tenant: None,
            allotted_memory: max_memory,
            max_memory,
            peers: Peers::default(),
            accepted: 0,
            sessions: Sessions::default(),
            waits: Waits::default(),
            in_flight: InFlight::new(max_memory),
            buffers: Buffers::default(),
            sendfile_cache: SendfileCache::new(copy_to_file, max_memory / 16),
            removed: Vec::new(),
            unconfirmed_wakes: VecDeque::new(),
            next_sweep: Duration::ZERO,
            alarm: Alarm::default(),
            requests: 0,
            refused_writes: 0,
            last_refused_write: None,
        }
    }

    /// Its log lines name the `tenant`.
    #[must_use]
    pub fn of_tenant(self, tenant: Option<String>) -> Self {
        Self { tenant, ..self }
    }

    /// What is stored stays, also if it is more.
    pub fn set_max_memory(&mut self, max_memory: usize) {
        self.allotted_memory = max_memory;
        self.max_memory = max_memory.max(self.data_bytes() + max_memory / 16);
        self.backend.set_max_memory(max_memory);
        self.in_flight.set_max_memory(max_memory);
        self.resume_held_back();
    }

    /// Drops every connection.
    pub fn revoke(&mut self) {
        self.peers.end_all(Ending::Revoked);
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.peers.len()
    }

    /// Does what is due, and gives the time at which to call again.
    pub fn tick(&mut self, now: Duration) -> Duration {
        while let Some((_, queue)) = self.unconfirmed_wakes.pop_front_if(|(due, _)| *due <= now) {
            self.pass_on(&queue, now);
        }
        while let Some((_, session)) = self.sessions.next_to_end().filter(|(end, _)| *end <= now) {
            self.end_session(session);
        }
        let backend_due = self.backend.tick(now, &mut self.waits);
        self.deliver_released(now);
        if self.next_sweep <= now {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.sessions.expire_receipts(now);
            if self.max_memory > self.allotted_memory {
                self.set_max_memory(self.allotted_memory);
            }
            self.buffers.sweep(true);
        }
        let wake_due = self.unconfirmed_wakes.front().map(|(due, _)| *due);
        let session_due = self.sessions.next_to_end().map(|(end, _)| end);
        let dues = [wake_due, session_due, backend_due].into_iter().flatten();
        self.alarm.due = dues.fold(self.next_sweep, Duration::min);
        self.alarm.due
    }

    /// Is ready once [`tick`](Self::tick) is due before `due`, which its last call gave.
    pub fn poll_due_before(&mut self, due: Duration, cx: &Context<'_>) -> Poll<()> {
        if self.alarm.due < due {
            return Poll::Ready(());
        }
        self.alarm.waker = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Takes the backend's news of a call that it started.
    pub fn complete(&mut self, progress: Progress, now: Duration) {
        let awaited = self.in_flight.note(&progress);
        self.resume_held_back();
        let Some(writes) = awaited else {
            return;
        };
        if let Some(peer) = self.peer_of(progress.caller.session) {
            self.peers[peer].permits.extend(progress.permit);
            self.peers[peer].wake();
        }
        let reply = match progress.step {
            Step::Waiting => return,
            Step::Part(reply) => Ok(reply),
            Step::Last(Err(refused)) if writes => Err(self.note_refusal(refused, now)),
            Step::Last(reply) => reply,
        };
        self.waits.cancel(progress.caller);
        self.deliver(progress.caller, reply, writes, now);
    }

    /// A `cause` drops every connection. Later ones get the status, and a refusal of all else, until this is
    /// called without one.
    pub fn set_loss(&mut self, cause: Option<String>) {
        if cause.is_some() {
            self.peers.end_all(Ending::BackendLost);
        }
        self.loss = cause;
    }

    /// Why the backend is lost, if it is.
    pub fn loss(&self) -> Option<&str> {
        self.loss.as_deref()
    }

    /// The figures that take little time to find.
    pub fn figures(&mut self) -> Figures {
        self.buffers.sweep(true);
        let data_bytes = self.data_bytes();
        Figures {
            accepted: self.accepted,
            requests: self.requests,
            sessions: self.sessions.len(),
            calls_in_flight: self.in_flight.len(),
            data_bytes,
            buffer_bytes: self.buffers.bytes() + self.backend.bytes().saturating_sub(data_bytes),
            session_bytes: self.sessions.bytes(),
            max_memory: self.allotted_memory,
            refused_writes: self.refused_writes,
            last_refused_write: self.last_refused_write,
        }
    }

    /// How many clients are there, or are expected back.
    pub fn client_counts(&self) -> ClientCounts {
        self.peers.counts()
    }

    /// The data, if they are in this process.
    pub fn table(&self) -> Option<&Table> {
        self.backend.table()
    }

    /// The commands that wait for others.
    pub fn waits(&self) -> &Waits {
        &self.waits
    }

    /// The native sessions.
    pub fn sessions(&self) -> &Sessions {
        &self.sessions
    }

    /// Where a session's client is, and what it says of itself.
    pub fn client(&self, session: SessionId) -> Option<(IpAddr, Option<&Label>)> {
        match session {
            SessionId::Connection(peer) => Some((self.peers[peer].address.ip(), None)),
            SessionId::Native(key) => {
                (self.sessions.client(key)).map(|client| (client.address, Some(&client.label)))
            }
        }
    }
}

/// Commands.
impl Service {
    pub(super) fn limits(&self) -> WireLimits {
        self.limits
    }

    #[inline]
    pub(super) fn count_request(&mut self) {
        self.requests += 1;
    }

    /// Carries out a command. If its reply is there at once, `write` takes what it needs from that, which
    /// borrows from the store. Otherwise this gives `None`, and the reply comes to the connection's inbox.
    #[inline]
    pub(super) fn execute<T>(
        &mut self,
        command: WireCommand<'_>,
        caller: Caller,
        origin: Origin,
        now: Duration,
        write: impl for<'t> FnOnce(Reply<Lookup<'t, Fields<'t>>>, &mut SendfileCache) -> T,
    ) -> Result<Option<T>, Refused> {
        if let Some(reply) = self.answer_for_hello(&command)? {
            return Ok(Some(write(reply, &mut self.sendfile_cache)));
        }
        if let Some(cause) = &self.loss {
            let cause = format!("the server has lost its upstream: {cause}");
            return Err(Refused::new(RefusalKind::Other, cause));
        }
        match (&command, caller.session) {
            (Command::Lease(LeaseCommand::Acquire(.., ttl)), _) => {
                self.alarm.no_later_than(now.saturating_add(*ttl));
            }
            (Command::Add(JOIN_KEY, ranks), SessionId::Native(key)) => {
                self.sessions.note_joined(key, *ranks);
            }
            _ => {}
        }
        let call = Call {
            command,
            caller,
            origin,
            serial: self.requests,
            now,
        };
        let outcome = match (self.backend).execute(&call, &mut self.waits, &mut self.removed) {
            Ok(Execution::Answered(reply)) => Ok(Some(write(reply, &mut self.sendfile_cache))),
            // An arrival at a barrier has been counted, and cannot be refused any more.
            Ok(Execution::Parked) if call.command.writes() => Ok(None),
            Ok(Execution::Parked) => self.admit_wait(&call).map(|()| None),
            Ok(Execution::Started(call_off)) => self.started(&call, call_off).map(|()| None),
            Err(refused) => Err(self.note_refusal(refused, now)),
        };
        while let Some(value) = self.removed.pop() {
            self.sendfile_cache.forget(&value);
            self.buffers.retire(value);
        }
        if self.waits.has_released() {
            self.deliver_released(now);
        }
        outcome
    }

    /// The hello reads like a key, but is the server's own, and in no backend.
    #[inline]
    fn answer_for_hello<V>(&self, command: &WireCommand<'_>) -> Result<Option<Reply<V>>, Refused> {
        let is_hello = |keys: &Fields<'_>| keys.clone().eq([HELLO_KEY]);
        let unwritable = || {
            let cause = "the server's own key, rankstore/hello, cannot be written";
            Err(Refused::new(RefusalKind::Invalid, cause))
        };
        Ok(Some(match command {
            Command::Get(keys) if is_hello(keys) => {
                let len = (self.hello.len() as u64).to_le_bytes();
                Reply::Encoded([&len[..], &self.hello].concat().into())
            }
            Command::Check(keys) if is_hello(keys) => Reply::Flag(true),
            Command::Wait(keys) if is_hello(keys) => Reply::Ready,
            Command::CompareSet(HELLO_KEY, ..) => Reply::Value(Some(self.hello.clone())),
            Command::Set(pairs) if pairs.clone().next() == Some(HELLO_KEY) => return unwritable(),
            Command::Append(HELLO_KEY, _)
            | Command::Add(HELLO_KEY, _)
            | Command::Delete(HELLO_KEY) => {
                return unwritable();
            }
            _ => return Ok(None),
        }))
    }

    /// A wait that the backend is at work on is in the table of waits like any other, until it is answered.
    fn started(
        &mut self,
        call: &Call<'_>,
        call_off: Box<dyn FnOnce() + Send>,
    ) -> Result<(), Refused> {
        self.in_flight.start(call, call_off);
        let (names, key) = match &call.command {
            Command::Wait(names) => (names.clone(), None),
            Command::Barrier(key, _) => (Fields::default(), Some(*key)),
            _ => return Ok(()),
        };
        (self.waits).await_names(
            call.caller,
            names.chain(key),
            |_| false,
            |_| false,
            call.now,
        );
        self.admit_wait(call)
    }

    #[cold]
    fn note_refusal(&mut self, refused: Refused, now: Duration) -> Refused {
        if refused.kind() == RefusalKind::Full {
            self.refused_writes += 1;
            let last = self.last_refused_write.replace(now);
            if last.is_none_or(|last| last + WARNING_INTERVAL <= now) {
                let whose =
                    (self.tenant.as_ref()).map_or(String::new(), |name| format!(" of {name}"));
                tracing::warn!("refusing writes{whose}: {}", refused.cause);
            }
        }
        refused
    }

    fn deliver_released(&mut self, now: Duration) {
        for Released { caller, by } in self.waits.take_released() {
            let writes = matches!(by, ReleasedBy::Barrier);
            match (by, caller.session) {
                (ReleasedBy::Item(queue), SessionId::Connection(peer)) => {
                    self.peers[peer].woken_for = Some(queue);
                }
                (ReleasedBy::Item(queue), SessionId::Native(_)) => {
                    self.unconfirmed_wakes.push_back((now + TIME_TO_POP, queue));
                    self.alarm.no_later_than(now + TIME_TO_POP);
                }
                _ => {}
            }
            self.deliver(caller, Ok(Reply::Ready), writes, now);
        }
    }

    /// The reply to a native write is kept as a receipt too, since its session may have no connection now.
    fn deliver(
        &mut self,
        caller: Caller,
        reply: Result<Reply, Refused>,
        writes: bool,
        now: Duration,
    ) {
        if let (SessionId::Native(key), true) = (caller.session, writes) {
            let receipt = match reply.clone() {
                Ok(reply) => Receipt::of(caller.request, reply).ok(),
                Err(refused) => Some(Receipt::refusal(caller.request, refused)),
            };
            (receipt.into_iter()).for_each(|receipt| self.keep_receipt(key, receipt, now));
        }
        if let Some(peer) = self.peer_of(caller.session) {
            self.peers[peer].deliver((caller.request, reply));
        }
    }

    fn peer_of(&self, session: SessionId) -> Option<PeerId> {
        match session {
            SessionId::Connection(peer) => Some(peer),
            SessionId::Native(key) => self.sessions.peer_of(key),
        }
    }

    fn pass_on(&mut self, queue: &[u8], now: Duration) {
        if let Some(table) = self.backend.table() {
            table.pass_on(queue, &mut self.waits);
            self.deliver_released(now);
        }
    }

    /// Ends a session's unanswered reads and waits among `requests`, and its writes if those are included.
    fn cancel(&mut self, session: SessionId, requests: RangeInclusive<u64>, includes_writes: bool) {
        let callers = session.caller(*requests.start())..=session.caller(*requests.end());
        self.waits.cancel_all(callers.clone(), includes_writes);
        self.in_flight.forget(callers, includes_writes);
        self.resume_held_back();
    }

    /// Whether a request is still being answered.
    #[inline]
    pub(super) fn is_pending(&self, caller: Caller, may_park: bool) -> bool {
        (may_park && self.waits.is_parked(caller)) || self.in_flight.has(caller)
    }
}

/// A connection's life.
impl Service {
    pub(super) fn connect(&mut self, address: SocketAddr) -> PeerId {
        self.accepted += 1;
        self.peers.insert(address)
    }

    pub(super) fn handshake_done(&mut self, id: PeerId) {
        self.peers.handshake_done(id);
    }

    /// Notes whom to wake when there is news for the connection. It fails if the connection must end.
    pub(super) fn set_waker(&mut self, id: PeerId, waker: &Waker) -> Result<(), Dropped> {
        self.peers[id].set_waker(waker);
        self.check_peer(id)
    }

    #[inline]
    fn check_peer(&self, id: PeerId) -> Result<(), Dropped> {
        Err(match self.peers[id].ending {
            None => return Ok(()),
            Some(Ending::Evicted(held)) => self.eviction(held),
            Some(Ending::Replaced) => Dropped::Unneeded,
            Some(Ending::Revoked) => Dropped::Revoked,
            Some(Ending::BackendLost) => Dropped::Upstream(self.loss.clone().unwrap_or_default()),
        })
    }

    #[inline]
    pub(super) fn has_late_replies(&self, id: PeerId) -> bool {
        !self.peers[id].inbox.is_empty()
    }

    pub(super) fn take_inbox(&mut self, id: PeerId) -> Vec<LateReply> {
        std::mem::take(&mut self.peers[id].inbox)
    }

    /// Whether a connection that has `unanswered` bytes must wait. It is woken when that may have changed.
    #[inline]
    pub(super) fn holds_back(&mut self, id: PeerId, unanswered: usize) -> bool {
        if self.in_flight.len() == 0 {
            return false;
        }
        let session = self.peers.session_of(id);
        let is_past_its_part =
            (self.in_flight).is_past_its_part(session, unanswered, self.peers.len());
        if is_past_its_part {
            self.peers.hold_back(id);
        }
        is_past_its_part || self.in_flight.is_busy_with(session)
    }

    fn resume_held_back(&mut self) {
        if !self.in_flight.is_congested() {
            self.peers.resume_held_back();
        }
    }

    /// A stock client has spoken, and so has used any wake-up from a queue.
    #[inline]
    pub(super) fn keep_wake(&mut self, id: PeerId) {
        self.peers[id].woken_for = None;
    }

    /// Ends a stock client's wait.
    pub(super) fn stop_waiting(&mut self, id: PeerId, now: Duration) {
        self.cancel(SessionId::Connection(id), ALL_REQUESTS, true);
        if let Some(queue) = self.peers[id].woken_for.take() {
            self.pass_on(&queue, now);
        }
    }

    /// The connection makes no more requests. Gives its address.
    pub(super) fn stop_serving(&mut self, id: PeerId, now: Duration) -> SocketAddr {
        self.stop_waiting(id, now);
        match self.peers[id].session.take() {
            Some(key) if self.peers[id].evicted_with().is_some() => self.end_session(key),
            Some(key) => {
                // The client sends its waits again. Meanwhile they would only swallow wake-ups. Its arrivals
                // at barriers stay, since giving those again would count them twice.
                self.cancel(SessionId::Native(key), ALL_REQUESTS, false);
                let parked_bytes = self.waits.bytes_of(SessionId::Native(key));
                self.sessions.detach(key, parked_bytes, now);
                if let Some((end, _)) = self.sessions.next_to_end() {
                    self.alarm.no_later_than(end);
                }
            }
            None => {}
        }
        self.peers[id].address
    }

    pub(super) fn disconnect(&mut self, id: PeerId, was_cut_off: bool, now: Duration) {
        self.stop_serving(id, now);
        let peer = self.peers.remove(id, was_cut_off);
        self.buffers.resize(peer.usage.bytes, 0);
        self.buffers.end_freeing(peer.evicted_with().unwrap_or(0));
    }
}

/// A native session's life.
impl Service {
    pub(super) fn session_of(&self, id: PeerId) -> Option<SessionKey> {
        self.peers[id].session
    }

    pub(super) fn attach(&mut self, id: PeerId, attach: Attach) -> Result<SessionKey, Dropped> {
        let (key, first_unanswered) = (attach.session, attach.first_unanswered);
        let attached = (self.sessions).attach(id, self.peers[id].address.ip(), attach);
        if let Some(replaced) = attached.map_err(|Stale| Dropped::Unneeded)? {
            self.peers[replaced].session = None;
            self.peers[replaced].end(Ending::Replaced);
            self.cancel(SessionId::Native(key), ALL_REQUESTS, false);
        }
        self.peers[id].session = Some(key);
        // The acknowledgements of those writes may have been lost with the last connection, or gone to a replica.
        if let Some(last_answered) = first_unanswered.checked_sub(1) {
            self.finish(key, 0..=last_answered);
        }
        Ok(key)
    }

    /// What a write was answered before. `None` means that it is new.
    #[inline]
    pub(super) fn receipt(
        &self,
        key: SessionKey,
        request: u64,
    ) -> Result<Option<&Receipt>, Refused> {
        (self.sessions.receipts(key)).map_or(Ok(None), |receipts| receipts.get(request))
    }

    pub(super) fn keep_receipt(&mut self, key: SessionKey, receipt: Receipt, now: Duration) {
        (self.sessions).change_receipts(key, |receipts| receipts.insert(receipt, now));
    }

    /// The client is done with these requests.
    pub(super) fn finish(&mut self, key: SessionKey, requests: RangeInclusive<u64>) {
        (self.sessions).change_receipts(key, |receipts| receipts.remove(requests.clone()));
        self.cancel(SessionId::Native(key), requests, true);
    }

    pub(super) fn end_session(&mut self, key: SessionKey) {
        self.cancel(SessionId::Native(key), ALL_REQUESTS, true);
        if let Some(peer) = self.sessions.remove(key) {
            self.peers[peer].session = None;
        }
    }
}

/// The limit on memory.
impl Service {
    #[inline]
    fn used(&self) -> usize {
        let for_commands = self.backend.bytes() + self.waits.bytes() + self.in_flight.bytes();
        (for_commands + self.buffers.bytes() + self.sessions.bytes())
            .saturating_sub(self.buffers.being_freed())
    }

    #[inline]
    fn data_bytes(&self) -> usize {
        self.backend.table().map_or(0, Table::stored_bytes)
    }

    /// The memory that nobody holds.
    #[inline]
    pub(super) fn room(&self) -> usize {
        self.max_memory.saturating_sub(self.used())
    }

    /// The most that one connection could hold, if all others were dropped.
    #[inline]
    pub(super) fn room_beside_data(&self) -> usize {
        self.max_memory.saturating_sub(self.data_bytes())
    }

    pub(super) fn eviction(&self, held: usize) -> Dropped {
        let limit = self.max_memory;
        Dropped::Evicted { held, limit }
    }

    /// Tries to make room for the reply to a read, without dropping a client.
    pub(super) fn free_up_for_a_read(&mut self) {
        self.free_up(self.max_memory / 16);
    }

    #[inline]
    fn free_up(&mut self, len: usize) {
        while len > self.room() {
            self.buffers.sweep(true);
            if len <= self.room() || !self.end_a_detached_session() {
                return;
            }
        }
    }

    fn end_a_detached_session(&mut self) -> bool {
        let has_too_many = self.sessions.detached_bytes() > self.max_memory / DETACHED_SHARE;
        let oldest = self.sessions.next_to_end().filter(|_| has_too_many);
        oldest.map(|(_, key)| self.end_session(key)).is_some()
    }

    /// For a native request that has begun to arrive.
    pub(super) fn admit_request(&mut self, len: usize, now: Duration) -> Result<(), Refused> {
        self.free_up(len);
        if len <= self.room() {
            return Ok(());
        }
        let refused = Refused::full(format_args!("a request of {len} bytes"));
        Err(self.note_refusal(refused, now))
    }

    /// Takes back a native wait that was parked just now, if it does not fit. A stock client cannot be refused.
    fn admit_wait(&mut self, call: &Call<'_>) -> Result<(), Refused> {
        if call.origin == Origin::Stock {
            return Ok(());
        }
        self.free_up(1);
        let (Caller { session, request }, room) = (call.caller, self.room());
        let is_modest = || self.waits.are_few(session, self.max_memory / MODEST_WAITS);
        if room > self.max_memory / SHARE_FOR_THE_MODEST || (room > 0 && is_modest()) {
            return Ok(());
        }
        self.cancel(session, request..=request, true);
        Err(Refused::full("another wait"))
    }

    pub(super) fn set_usage(
        &mut self,
        id: PeerId,
        usage: BufferUsage,
        pins: impl Iterator<Item = (usize, usize)>,
    ) -> Result<(), Dropped> {
        let peer = &mut self.peers[id];
        let before = std::mem::replace(&mut peer.usage, usage);
        if before.pins_made != usage.pins_made {
            peer.pins = pins.collect();
        }
        if !usage.is_full {
            peer.permits.clear();
        }
        self.buffers.resize(before.bytes, usage.bytes);
        self.make_room(id)
    }

    /// It fails if `id` is among those who must go.
    #[inline]
    pub(super) fn make_room(&mut self, id: PeerId) -> Result<(), Dropped> {
        self.buffers.sweep(false);
        if self.used() <= self.max_memory {
            return Ok(());
        }
        self.evict();
        self.check_peer(id)
    }

    #[cold]
    fn evict(&mut self) {
        loop {
            self.buffers.sweep(true);
            if self.used() <= self.max_memory {
                return;
            }
            if self.end_a_detached_session() {
                continue;
            }
            let Some((held, heaviest)) = self.heaviest() else {
                return;
            };
            self.peers[heaviest].end(Ending::Evicted(held));
            self.buffers.begin_freeing(held);
        }
    }

    /// The connection that holds the most, and how much.
    fn heaviest(&self) -> Option<(usize, PeerId)> {
        // A reference to a value costs nothing while the table has that value.
        let (retired, has_table) = (self.buffers.retired_addresses(), self.table().is_some());
        let is_stored = |address: &usize| has_table && !retired.contains(address);
        let weight = |id: PeerId, peer: &Peer| {
            let receipts = peer.session.and_then(|key| self.sessions.receipts(key));
            let in_inbox = (peer.inbox.iter().flat_map(|(_, reply)| reply)).flat_map(Reply::values);
            let in_receipts = receipts.iter().flat_map(|receipts| receipts.values());
            let values = in_inbox.flatten().chain(in_receipts);
            let pins = values.map(|value| (value.as_ptr().addr(), value.len()));
            let pins = pins.chain(peer.pins.iter().copied());
            let pinned: usize = (pins.filter(|(at, _)| !is_stored(at)).map(|(_, len)| len)).sum();
            let waits = self.waits.bytes_of(self.peers.session_of(id));
            peer.usage.bytes + waits + receipts.map_or(0, |receipts| receipts.own_bytes()) + pinned
        };
        let candidates = (self.peers.iter()).filter(|(_, peer)| peer.evicted_with().is_none());
        (candidates.map(|(id, peer)| (weight(id, peer), id)).max()).filter(|(held, _)| *held > 0)
    }
}
