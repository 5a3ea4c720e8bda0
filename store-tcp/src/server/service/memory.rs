//! Counts the memory that the server holds outside its table.

use std::time::Duration;

use store_core::Bytes;

use super::peer::Peer;
use crate::protocol::native::{RefusalKind, Refused};
use crate::server::output::SendfileCache;

/// A refused write is logged if none was for this long.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Memory {
    pub(super) limit: usize,
    pub(super) buffered: usize,
    /// Values that have left the table, but that unsent replies or receipts still refer to.
    pub(super) retired: Vec<Bytes>,
    retired_bytes: usize,
    next_sweep_at: usize,
    /// What the evicted will free as soon as their tasks run.
    pub(super) being_freed: usize,
    pub(super) sendfile_cache: SendfileCache,
    pub(super) refused_writes: u64,
    pub(super) last_refusal: Option<Duration>,
}

impl Memory {
    pub(super) fn new(limit: usize, is_plain: bool) -> Self {
        Self {
            limit,
            buffered: 0,
            retired: Vec::new(),
            retired_bytes: 0,
            next_sweep_at: 0,
            being_freed: 0,
            refused_writes: 0,
            last_refusal: None,
            // TLS must copy anyway.
            sendfile_cache: SendfileCache::within(if is_plain { limit / 16 } else { 0 }),
        }
    }

    pub(super) fn data_share(&self) -> usize {
        self.limit - self.limit / 8
    }

    pub(super) fn buffer_bytes(&self) -> usize {
        self.buffered + self.retired_bytes
    }

    pub(super) fn refuse_write(&mut self, cause: String, now: Duration) -> Refused {
        self.refused_writes += 1;
        if (self.last_refusal.replace(now)).is_none_or(|last| last + WARNING_INTERVAL <= now) {
            tracing::warn!("refusing writes: {cause}");
        }
        Refused::new(RefusalKind::Full, cause)
    }

    pub(super) fn retire(&mut self, value: Bytes) {
        self.sendfile_cache.forget(&value);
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

    pub(super) fn forget(&mut self, peer: &Peer) {
        self.buffered -= peer.usage.own;
        self.being_freed -= peer.evicted_with.unwrap_or(0);
    }
}
