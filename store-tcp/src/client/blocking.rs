//! Lets a thread that has nothing else to do wait for a reply in one plain read, which costs less than a runtime's turn.

use std::cell::Cell;
use std::time::Duration;

/// The read holds up the handle's other calls, and no deadline can end it. The kernel rounds this up to its tick.
pub(super) const LONGEST_READ: Duration = Duration::from_millis(2);

thread_local! {
    static MAY_BLOCK: Cell<bool> = const { Cell::new(false) };
}

/// Within `poll`, one request on an idle connection may block this thread for a few milliseconds, until its reply.
pub fn with_one_blocking_read<T>(poll: impl FnOnce() -> T) -> T {
    MAY_BLOCK.set(true);
    let polled = poll();
    MAY_BLOCK.set(false);
    polled
}

/// It is true once at most, so that a call of many requests still looks at its deadline.
pub(super) fn take_leave_to_block() -> bool {
    MAY_BLOCK.take()
}
