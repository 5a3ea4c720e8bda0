//! A clock that all processes of a machine share, and that nobody can set.

use std::sync::Arc;

use rustix::time::{ClockId, clock_gettime};

#[derive(Clone)]
pub(super) struct Clock {
    /// Readings compare only within one boot.
    pub(super) boot: Arc<str>,
}

impl Clock {
    /// Only Linux has a boot id there.
    pub(super) fn of_this_machine() -> Option<Self> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let boot = boot.trim().into();
        Some(Self { boot })
    }

    /// In nanoseconds.
    pub(super) fn now(&self) -> i64 {
        let time = clock_gettime(ClockId::Monotonic);
        time.tv_sec * 1_000_000_000 + time.tv_nsec
    }
}
