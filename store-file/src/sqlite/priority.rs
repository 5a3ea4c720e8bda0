//! SQLite's lock has no queue, so a handle that writes without a pause would keep its own renewals out.

use std::sync::atomic::{AtomicUsize, Ordering};

/// Counts the writes that others give way to.
#[derive(Default)]
pub(super) struct PendingWrites(AtomicUsize);

pub(super) struct PendingWrite<'a>(&'a PendingWrites);

impl PendingWrites {
    pub(super) fn exist(&self) -> bool {
        self.0.load(Ordering::Relaxed) > 0
    }

    pub(super) fn begin(&self) -> PendingWrite<'_> {
        self.0.fetch_add(1, Ordering::Relaxed);
        PendingWrite(self)
    }
}

impl Drop for PendingWrite<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::Relaxed);
    }
}
