//! Tells living processes from dead ones, by the observer's own clock. It does no I/O, and reads no clock.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use store_core::Bytes;

/// The longest time between two looks of an [`Observer`].
pub(crate) fn look_interval(ttl: Duration) -> Duration {
    (ttl / 4).min(Duration::from_secs(1))
}

/// One reading of some processes' signs of life.
#[derive(Clone, Debug)]
pub(crate) struct Look {
    pub(crate) began: Instant,
    pub(crate) ended: Instant,
    /// The last moment at which the observer's own sign of life was late.
    pub(crate) own_lapse: Option<Instant>,
    /// Whether the signs are leases, and not keys that keep changing.
    pub(crate) are_leases: bool,
    /// Each id, with the value of its lease or of its key.
    pub(crate) signs: Vec<(String, Option<Bytes>)>,
}

/// What was last read of one process.
struct Sign {
    value: Option<Bytes>,
    /// It is silent if a look that begins then, or later, finds the same.
    due: Option<Instant>,
}

/// Finds who has been silent for a whole `ttl`, during which the observer itself was in touch with the store:
/// its reads were answered, and its own signs of life got through.
#[derive(Default)]
pub(crate) struct Observer {
    signs: HashMap<String, Sign>,
    last_look: Option<LastLook>,
}

#[derive(Clone, Copy)]
struct LastLook {
    began: Instant,
    ended: Instant,
    /// From then on, the observer has been in touch for long enough to judge.
    may_judge: Instant,
}

impl Observer {
    /// Call it at least every [`look_interval`]. It forgets the processes that are not in `look`.
    pub(crate) fn observe(&mut self, look: Look, ttl: Duration) {
        let Look { began, ended, .. } = look;
        // Whatever kept the observer away for longer may have kept the others away too.
        let unbroken =
            (self.last_look).filter(|last| ended - last.ended <= look_interval(ttl) + ttl / 4);
        let may_judge = unbroken.map_or(ended + ttl, |last| last.may_judge);
        // So may whatever held up its own signs of life, such as a store that reads and does not write.
        let may_judge = (look.own_lapse).map_or(may_judge, |lapse| may_judge.max(lapse + ttl));
        self.last_look = Some(LastLook {
            began,
            ended,
            may_judge,
        });
        let mut before = std::mem::take(&mut self.signs);
        for (id, value) in look.signs {
            let sign = match before.remove(&id) {
                Some(sign) if sign.value == value => sign,
                // A key that is deleted is no sign of life.
                Some(sign) if value.is_none() && !look.are_leases => Sign { value, ..sign },
                _ if look.are_leases => Sign {
                    due: value.is_none().then(|| ended + ttl / 3),
                    value,
                },
                _ => Sign {
                    due: Some(ended + ttl),
                    value,
                },
            };
            self.signs.insert(id, sign);
        }
    }

    pub(crate) fn is_silent(&self, id: &str) -> bool {
        let due = self.signs.get(id).and_then(|sign| sign.due);
        due.zip(self.last_look)
            .is_some_and(|(due, look)| look.began >= due.max(look.may_judge))
    }

    /// Whether a process has lost its lease, or has left its key unchanged for half a `ttl`.
    pub(crate) fn is_fading(&self, id: &str, ttl: Duration) -> bool {
        let due = self.signs.get(id).and_then(|sign| sign.due);
        due.zip(self.last_look)
            .is_some_and(|(due, look)| due <= look.ended + ttl / 2)
    }

    pub(crate) fn has_looked_since(&self, moment: Instant) -> bool {
        self.last_look.is_some_and(|look| look.began >= moment)
    }

    /// Whether it has been in touch for a whole `ttl`, and then `longer`.
    pub(crate) fn was_in_touch(&self, longer: Duration) -> bool {
        self.last_look
            .is_some_and(|look| look.began >= look.may_judge + longer)
    }

    pub(crate) fn is_look_due(&self, interval: Duration, now: Instant) -> bool {
        self.next_look(interval, now) <= now
    }

    /// When to look again: after `interval`, or when somebody's time runs out.
    pub(crate) fn next_look(&self, interval: Duration, now: Instant) -> Instant {
        let Some(look) = self.last_look else {
            return now;
        };
        let dues = self
            .signs
            .values()
            .filter_map(|sign| Some(sign.due?.max(look.may_judge)));
        // The look is not at once, or many that run out one after another would cost a look each.
        let soonest = dues
            .filter(|due| *due > look.began)
            .fold(look.ended + interval, Instant::min);
        soonest.max(look.ended + interval / 8)
    }
}
