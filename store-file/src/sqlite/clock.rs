//! A clock that all processes of a machine share, in whatever container, and that nobody can set.

use std::sync::Arc;

use rustix::time::{ClockId, clock_gettime};

const SECOND: i64 = 1_000_000_000;

#[derive(Clone)]
pub(super) struct Clock {
    /// Readings compare only within one boot. A container may have an id of its own for that boot.
    pub(super) boot: Arc<str>,
    /// How far this process's time namespace is ahead of the machine.
    offset: i64,
}

impl Clock {
    /// Only Linux has a boot id there.
    pub(super) fn of_this_machine() -> Option<Self> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(Self {
            boot: boot.trim().into(),
            offset: namespace_offset().unwrap_or(0),
        })
    }

    /// In nanoseconds.
    pub(super) fn now(&self) -> i64 {
        let time = clock_gettime(ClockId::Monotonic);
        time.tv_sec * SECOND + time.tv_nsec - self.offset
    }
}

/// A kernel without time namespaces has no such file.
fn namespace_offset() -> Option<i64> {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").ok()?;
    let line = offsets
        .lines()
        .find_map(|line| line.strip_prefix("monotonic"))?;
    let mut numbers = line.split_whitespace().map(str::parse::<i64>);
    Some(numbers.next()?.ok()? * SECOND + numbers.next()?.ok()?)
}
