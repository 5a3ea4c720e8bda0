//! Counts the memory that connections hold: their buffers, and the values that have left the table.

use bytes::Bytes;
use hashbrown::HashSet;

#[derive(Default)]
pub(super) struct Buffers {
    own_bytes: usize,
    /// Values that have left the table, but that unsent replies or receipts still refer to.
    retired: Vec<Bytes>,
    retired_bytes: usize,
    next_sweep_at: usize,
    /// What evicted connections will free as soon as their tasks run.
    being_freed: usize,
}

impl Buffers {
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.own_bytes + self.retired_bytes
    }

    #[inline]
    pub(super) fn being_freed(&self) -> usize {
        self.being_freed
    }

    /// A connection's own buffers have changed their size.
    #[inline]
    pub(super) fn resize(&mut self, before: usize, after: usize) {
        self.own_bytes = self.own_bytes - before + after;
    }

    pub(super) fn begin_freeing(&mut self, bytes: usize) {
        self.being_freed += bytes;
    }

    pub(super) fn end_freeing(&mut self, bytes: usize) {
        self.being_freed -= bytes;
    }

    pub(super) fn retire(&mut self, value: Bytes) {
        if !value.is_unique() {
            self.retired_bytes += value.len();
            self.retired.push(value);
        }
    }

    pub(super) fn retired_addresses(&self) -> HashSet<usize> {
        (self.retired.iter().map(|value| value.as_ptr().addr())).collect()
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
}
