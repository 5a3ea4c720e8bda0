//! Keeps the server within its memory.
//!
//! A write that would take the data past its share is refused. The rest is headroom for waits and
//! buffers, so reads go on in a full store. Past the whole limit, whoever holds the most is dropped.

use hashbrown::HashMap;
use store_core::Bytes;
use store_hash::table::ENTRY_OVERHEAD;

use super::{Session, SessionId, State};
use crate::server::drops::Dropped;
use crate::server::output::SHARE_FROM;
use crate::server::pages::Pages;

/// A connection's half-received requests and unsent replies.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::server) struct Holdings {
    pub(in crate::server) own: usize,
    pub(in crate::server) pins_made: usize,
}

pub(super) struct Memory {
    pub(super) limit: usize,
    buffered: usize,
    /// Values that have left the table, but that unsent replies still refer to.
    retired: Vec<Bytes>,
    retired_bytes: usize,
    next_sweep_at: usize,
    /// What the evicted will free as soon as their tasks run.
    doomed: usize,
    pub(super) pages: Pages,
}

impl Memory {
    pub(super) fn new(limit: usize, is_plain: bool) -> Self {
        Self {
            limit,
            buffered: 0,
            retired: Vec::new(),
            retired_bytes: 0,
            next_sweep_at: 0,
            doomed: 0,
            // TLS must copy anyway.
            pages: Pages::within(if is_plain { limit / 16 } else { 0 }),
        }
    }

    fn data_share(&self) -> usize {
        self.limit - self.limit / 8
    }

    pub(super) fn buffer_bytes(&self) -> usize {
        self.buffered + self.retired_bytes
    }

    pub(super) fn retire(&mut self, value: Option<Bytes>) {
        let Some(value) = value.filter(|value| value.len() >= SHARE_FROM) else {
            return;
        };
        self.pages.forget(&value);
        if !value.is_unique() {
            self.retired_bytes += value.len();
            self.retired.push(value);
        }
    }

    /// Frees the retired values that are no longer in use. Unless forced, it costs one look for each
    /// call on average.
    pub(super) fn sweep(&mut self, is_forced: bool) {
        self.next_sweep_at = self.next_sweep_at.saturating_sub(1);
        if !self.retired.is_empty() && (is_forced || self.next_sweep_at == 0) {
            self.retired.retain(|value| !value.is_unique());
            self.retired_bytes = self.retired.iter().map(Bytes::len).sum();
            self.next_sweep_at = self.retired.len();
        }
    }

    pub(super) fn forget(&mut self, session: &Session) {
        self.buffered -= session.holdings.own;
        self.doomed -= session.evicted_with.unwrap_or(0);
    }
}

impl State {
    pub(super) fn admit(&self, growth: usize) -> Result<(), Dropped> {
        match self.memory.data_share() {
            share if growth > 0 && self.table.stored_bytes() + growth > share => {
                Err(Dropped::Full(share))
            }
            _ => Ok(()),
        }
    }

    /// For keys, each with the length of its new value.
    pub(super) fn admit_entries<'a>(
        &self,
        entries: impl Iterator<Item = (&'a [u8], usize)> + Clone,
    ) -> Result<(), Dropped> {
        let if_new = |(key, len): (&[u8], usize)| key.len() + len + ENTRY_OVERHEAD;
        // Only near the limit is it worth looking up what they replace.
        self.admit(entries.clone().map(if_new).sum()).or_else(|_| {
            let growth = |(key, len): (&[u8], usize)| match self.table.get(key) {
                Some(stored) => len.saturating_sub(stored.len()),
                None => if_new((key, len)),
            };
            self.admit(entries.map(growth).sum())
        })
    }

    pub(in crate::server) fn hold(
        &mut self,
        id: SessionId,
        holdings: Holdings,
        pins: impl Iterator<Item = usize>,
    ) -> Result<(), Dropped> {
        let before = std::mem::replace(&mut self.sessions[id].holdings, holdings);
        if before.pins_made != holdings.pins_made {
            self.sessions[id].pins = pins.collect();
        }
        self.memory.buffered = self.memory.buffered - before.own + holdings.own;
        self.make_room(id)
    }

    /// For a reply that is still being built.
    pub(super) fn check_reply(&self, held: usize) -> Result<(), Dropped> {
        match self.memory.limit {
            limit if self.table.stored_bytes() + held > limit => {
                Err(Dropped::Evicted { held, limit })
            }
            _ => Ok(()),
        }
    }

    fn is_past_limit(&self) -> bool {
        let used =
            self.table.stored_bytes() + self.table.waiting_bytes() + self.memory.buffer_bytes();
        used.saturating_sub(self.memory.doomed) > self.memory.limit
    }

    /// It fails if `id` is among those who must go.
    pub(super) fn make_room(&mut self, id: SessionId) -> Result<(), Dropped> {
        self.memory.sweep(false);
        if !self.is_past_limit() {
            return Ok(());
        }
        self.memory.sweep(true);
        while self.is_past_limit() {
            // Replies that refer to stored values cost nothing, until those are replaced.
            let retired = self.memory.retired.iter();
            let retired: HashMap<_, _> = retired
                .map(|value| (value.as_ptr().addr(), value.len()))
                .collect();
            let weight = |session: &Session| {
                let pinned: usize = session.pins.iter().filter_map(|pin| retired.get(pin)).sum();
                session.holdings.own + session.wait_bytes + pinned
            };
            let sessions = self.sessions.iter_mut().map(|(_, session)| session);
            let candidates =
                sessions.filter(|session| session.evicted_with.is_none() && weight(session) > 0);
            let Some(heaviest) = candidates.max_by_key(|session| weight(session)) else {
                break;
            };
            heaviest.evicted_with = Some(weight(heaviest));
            heaviest.wake();
            self.memory.doomed += weight(heaviest);
        }
        self.check_evicted(id)
    }

    pub(super) fn check_evicted(&self, id: SessionId) -> Result<(), Dropped> {
        let limit = self.memory.limit;
        (self.sessions[id].evicted_with)
            .map_or(Ok(()), |held| Err(Dropped::Evicted { held, limit }))
    }
}
