//! Keeps the server within its memory.
//!
//! A write that would take the data past its share is refused. The rest is headroom for waits, buffers
//! and sessions, so reads go on in a full store. Past the whole limit, whoever holds the most is dropped.

use std::time::Duration;

use hashbrown::HashMap;
use store_core::Bytes;
use store_hash::machine::Caller;

use super::local::Service;
use super::peer::SessionId;
use super::peer::{BufferUsage, Peer, PeerId};
use crate::protocol::native::{RefusalKind, Refused};
use crate::server::drops::Dropped;
use crate::server::output::SendfileCache;
use crate::server::upstream::Outcome;

/// When memory is short, sessions without a connection keep one part in so many of it.
const DETACHED_SHARE: usize = 16;

impl Service {
    #[inline]
    pub(in crate::server) fn memory_limit(&self) -> usize {
        self.memory.limit
    }

    #[inline]
    fn used(&self) -> usize {
        let in_machine = self.machine.stored_bytes()
            + self.machine.waiting_bytes()
            + self
                .forwarding
                .as_ref()
                .map_or(0, |forwarding| forwarding.bytes);
        (in_machine + self.memory.buffer_bytes() + self.fetched_bytes() + self.sessions.bytes())
            .saturating_sub(self.memory.being_freed)
    }

    pub(in crate::server) fn sendfile_cache(&mut self) -> &mut SendfileCache {
        &mut self.memory.sendfile_cache
    }

    /// The memory that nobody holds.
    pub(in crate::server) fn room(&self) -> usize {
        self.memory.limit.saturating_sub(self.used())
    }

    /// The most that one connection could hold, if all others were dropped.
    #[inline]
    pub(in crate::server) fn room_beside_data(&self) -> usize {
        self.memory
            .limit
            .saturating_sub(self.machine.stored_bytes())
    }

    /// Tries to make room for `len` bytes without dropping a client.
    #[inline]
    pub(in crate::server) fn free_up(&mut self, len: usize) {
        while len > self.room() {
            self.memory.sweep(true);
            if len <= self.room() || !self.end_a_detached_session() {
                return;
            }
        }
    }

    fn end_a_detached_session(&mut self) -> bool {
        let has_too_many = self.sessions.detached_bytes > self.memory.limit / DETACHED_SHARE;
        let oldest = self.sessions.next_to_end().filter(|_| has_too_many);
        oldest
            .map(|(_, session)| self.end_session(session))
            .is_some()
    }

    /// For a native request that has begun to arrive.
    pub(in crate::server) fn admit_request(
        &mut self,
        len: usize,
        now: Duration,
    ) -> Result<(), Refused> {
        self.free_up(len);
        match len > self.room() {
            true => Err((self.memory).refuse_write(
                format!(
                    "the server is full: its --max-memory has no room for a request of {len} bytes"
                ),
                now,
            )),
            false => Ok(()),
        }
    }

    /// For a native wait that was parked just now. It is taken back if it does not fit.
    pub(in crate::server) fn admit_wait(
        &mut self,
        caller: Caller<SessionId>,
    ) -> Result<(), Refused> {
        self.free_up(1);
        if self.room() > 0 {
            return Ok(());
        }
        self.machine.cancel(caller);
        let cause = "the server is full: its --max-memory has no room for another wait";
        Err(Refused::new(RefusalKind::Full, cause))
    }

    pub(in crate::server) fn set_usage(
        &mut self,
        id: PeerId,
        usage: BufferUsage,
        pins: impl Iterator<Item = usize>,
    ) -> Result<(), Dropped> {
        let before = std::mem::replace(&mut self.peers[id].usage, usage);
        if before.pins_made != usage.pins_made {
            self.peers[id].pins = pins.collect();
        }
        if !usage.is_full {
            self.peers[id].turns.clear();
        }
        self.memory.buffered = self.memory.buffered - before.own + usage.own;
        self.make_room(id)
    }

    /// It fails if `id` is among those who must go.
    #[inline]
    pub(in crate::server) fn make_room(&mut self, id: PeerId) -> Result<(), Dropped> {
        self.memory.sweep(false);
        if self.used() <= self.memory.limit {
            return Ok(());
        }
        self.evict();
        self.check_peer(id)
    }

    #[cold]
    fn evict(&mut self) {
        loop {
            self.memory.sweep(true);
            if self.used() <= self.memory.limit {
                return;
            }
            if self.end_a_detached_session() {
                continue;
            }
            let Some((held, heaviest)) = self.heaviest() else {
                return;
            };
            self.peers[heaviest].evicted_with = Some(held);
            self.peers[heaviest].wake();
            self.memory.being_freed += held;
        }
    }

    /// The connection that holds the most, and how much.
    fn heaviest(&self) -> Option<(usize, PeerId)> {
        // Replies that refer to stored values cost nothing, until those are replaced.
        let retired =
            (self.memory.retired.iter()).map(|value| (value.as_ptr().addr(), value.len()));
        let retired: HashMap<_, _> = retired.collect();
        let weight = |id: PeerId, peer: &Peer| {
            let session = peer
                .session
                .map_or(SessionId::Connection(id), SessionId::Native);
            let receipts = peer
                .session
                .and_then(|key| Some(&self.sessions.get(key)?.receipts));
            let in_receipts = receipts.iter().flat_map(|receipts| receipts.values());
            let pinned: usize = match self.forwarding {
                // No value from an upstream is stored.
                Some(_) => {
                    let outcomes = peer.forwarded.iter().flat_map(|outcomes| outcomes.iter());
                    let unreported = outcomes
                        .flat_map(|(_, outcome)| outcome)
                        .flat_map(Outcome::values);
                    let values = unreported.flatten().chain(in_receipts);
                    peer.usage.shared + values.map(Bytes::len).sum::<usize>()
                }
                None => {
                    let pins = (peer.pins.iter().copied())
                        .chain(in_receipts.map(|value| value.as_ptr().addr()));
                    pins.filter_map(|pin| retired.get(&pin)).sum()
                }
            };
            let receipts = receipts.map_or(0, |receipts| receipts.own_bytes);
            peer.usage.own + self.machine.waiting_bytes_of(session) + receipts + pinned
        };
        let candidates = self
            .peers
            .iter()
            .filter(|(_, peer)| peer.evicted_with.is_none());
        (candidates.map(|(id, peer)| (weight(id, peer), id)).max()).filter(|(held, _)| *held > 0)
    }
}
