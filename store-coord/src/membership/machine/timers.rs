//! A member's timers, and how their lengths follow from the `ttl`.

use std::time::{Duration, Instant};

use crate::parts::look_interval;

#[derive(Clone, Copy)]
pub(super) enum Timer {
    /// Nothing begins before then: after a failure, between a watcher's passes, and before a last deletion.
    Pause,
    /// From then on, a pass begins by reading the record. News sets it to now.
    ReadRecord,
    /// The next pass begins, to look at signs of life.
    Look,
    /// The next pass begins, since a generation can form then without any news.
    Form,
    /// Departing or tidying is given up.
    GiveUp,
}

#[derive(Default)]
pub(super) struct Timers([Option<Instant>; 5]);

impl Timers {
    pub(super) fn get(&self, timer: Timer) -> Option<Instant> {
        self.0[timer as usize]
    }

    pub(super) fn set(&mut self, timer: Timer, due: impl Into<Option<Instant>>) {
        self.0[timer as usize] = due.into();
    }

    pub(super) fn is_due(&self, timer: Timer, now: Instant) -> bool {
        self.get(timer).is_some_and(|due| due <= now)
    }

    /// When the next pass begins, unless news comes first.
    pub(super) fn next_pass(&self, now: Instant) -> Instant {
        let due = [Timer::Look, Timer::Form]
            .into_iter()
            .filter_map(|timer| self.get(timer));
        let due = due.min().unwrap_or(now);
        self.get(Timer::Pause).map_or(due, |pause| pause.max(due))
    }
}

/// The time for deleting keys, after a member has gone.
pub(super) const TIDYING: Duration = Duration::from_millis(800);

/// A watcher lets this much time pass between its passes, so that many answers are read together. Each pass goes over
/// all `members`, so a fixed pause would make forming cost their square.
pub(super) fn watchers_pause(ttl: Duration, members: u32) -> Duration {
    let pause = (Duration::from_micros(16) * members).min(watchers_look_interval(ttl));
    pause.max(Duration::from_millis(10))
}

/// After a failure that may pass.
pub(super) fn retry_pause(ttl: Duration) -> Duration {
    look_interval(ttl) / 4
}

/// Most changes of the record wake its readers. For the others, such as a new spare, they read it this often.
pub(in crate::membership) fn record_interval(ttl: Duration) -> Duration {
    (ttl / 4).min(Duration::from_millis(2500))
}

/// The watcher looks twice as often as those who watch it.
pub(super) fn watchers_look_interval(ttl: Duration) -> Duration {
    look_interval(ttl) / 2
}

/// After the store has lost writes, living members have written their part again within this time.
pub(super) fn restoration_time(ttl: Duration) -> Duration {
    2 * ttl
}

/// After a `ttl`, the others have found out by themselves that a member has gone.
pub(super) fn departure_time(ttl: Duration, store_timeout: Duration) -> Duration {
    ttl.min(store_timeout).max(TIDYING)
}
