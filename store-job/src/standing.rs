//! What an agent does with its running workers. This does no I/O, and reads no clock.
//!
//! Two workers must never have one rank. So workers run only while no later attempt can have begun, which an agent
//! knows in one of these ways:
//!
//! - **From the store.** It has found its attempt running, and has missed no sign of life since.
//! - **From the [line](crate::line).** All nodes of its attempt have promised to begin no other for a while, and
//!   the agents outside it that have not are too few for one.
//! - **From the host's machine.** That refuses connections to the store, and no attempt can form without this node.
//!
//! None covers an agent that the holder has never heard of.

use std::fmt;
use std::time::{Duration, Instant};

use store_coord::supervised::MemberStatus;

/// Why workers must not run now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hold {
    /// A later attempt has formed.
    Replaced,
    /// The attempt has ended, and the next may no longer be waiting for this node.
    Overdue,
    /// The agent hears neither the store nor all nodes of its attempt.
    CutOff,
    /// It does not hear the store, nor so many spares, which are enough for an attempt.
    Spares(u32),
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Replaced => write!(f, "a later attempt has formed without this node"),
            Self::Overdue => write!(
                f,
                "the attempt has ended, and the next may not wait for this node"
            ),
            Self::CutOff => write!(
                f,
                "this node hears neither the job's store nor all other nodes, and may have been replaced"
            ),
            Self::Spares(spares) => write!(
                f,
                "this node hears neither the job's store nor {spares} of its spares, and may have been replaced"
            ),
        }
    }
}

/// Who has made a promise in one round on the line.
#[derive(Debug)]
pub(crate) struct Promises {
    /// All last at least until then.
    pub(crate) until: Instant,
    /// The nodes of the attempt that have promised, or will never join another.
    pub(crate) nodes: u32,
    pub(crate) outsiders: Vec<String>,
}

/// One agent's standing in one attempt.
#[derive(Debug)]
pub(crate) struct Standing {
    attempt: u64,
    size: u32,
    /// The time that workers get to end by themselves, once a node that gave notice has gone.
    grace: Duration,
    safe_until: Option<Instant>,
    /// What the last round on the line lacked.
    lack: Hold,
    /// As of the last time that the attempt ran. The record counts anew when it ends.
    spares: u32,
    grace_began: Option<Instant>,
}

impl Standing {
    pub(crate) fn new(attempt: u64, size: u32, grace: Duration) -> Self {
        Self {
            attempt,
            size,
            grace,
            safe_until: None,
            lack: Hold::CutOff,
            spares: 0,
            grace_began: None,
        }
    }

    /// Why these promises are not enough, if they are not.
    fn lack_of(&self, status: &MemberStatus, nodes: u32, outsiders: &[String]) -> Option<Hold> {
        let unheard = status.outsiders.iter().filter(|id| !outsiders.contains(id));
        let unheard = unheard.count() as u32 + status.unlisted;
        if nodes.max(status.finished + 1) < self.size {
            return Some(Hold::CutOff);
        }
        (unheard >= status.sizes.0).then_some(Hold::Spares(unheard))
    }

    /// Whether only promises can let the workers run on.
    pub(crate) fn needs_promises(&self, status: &MemberStatus) -> bool {
        status.generation == self.attempt
            && status.outcome.is_none()
            && status.safe_until.is_none()
            && self.lack_of(status, 1, &[]).is_some()
    }

    pub(crate) fn take_promises(&mut self, status: &MemberStatus, promises: &Promises) {
        match self.lack_of(status, promises.nodes, &promises.outsiders) {
            Some(lack) => self.lack = lack,
            None if status.generation != self.attempt => {}
            None => self.safe_until = self.safe_until.max(Some(promises.until)),
        }
    }

    /// The agent that hosted the store has ended, so this node is not merely cut off. That lets its workers run
    /// `until` then, provided that all agents that it knows of are too few for an attempt without it.
    pub(crate) fn note_store_has_gone(&mut self, status: &MemberStatus, until: Instant) {
        let others = self.size - 1 + status.outsiders.len() as u32 + status.unlisted;
        if status.generation == self.attempt && others < status.sizes.0 {
            self.safe_until = self.safe_until.max(Some(until));
        }
    }

    /// Call it often, since it also notes for how long the store vouches for the workers.
    pub(crate) fn hold(&mut self, now: Instant, status: &MemberStatus) -> Option<Hold> {
        if status.generation > self.attempt {
            return Some(Hold::Replaced);
        }
        self.safe_until = self.safe_until.max(status.safe_until);
        if status.outcome.is_some() || self.safe_until.is_some_and(|until| now < until) {
            return None;
        }
        match self.lack_of(status, 1, &[])? {
            _ if status.safe_until.is_some() => Some(Hold::Overdue),
            Hold::CutOff => Some(self.lack),
            Hold::Spares(_) if matches!(self.lack, Hold::Spares(_)) => Some(self.lack),
            lack => Some(lack),
        }
    }

    /// Whether the workers should be stopped for another attempt, since theirs is over.
    pub(crate) fn should_restart(&mut self, now: Instant, status: &MemberStatus) -> bool {
        if status.is_seated {
            self.spares = status.waiting;
            return false;
        }
        if status.generation != self.attempt || !status.is_orderly {
            return true;
        }
        // A rank may be saving for all, and the leaving node's workers may be helping it.
        let began = self
            .grace_began
            .filter(|_| status.stopping == 0)
            .unwrap_or(now);
        self.grace_began = Some(began);
        now - began >= self.grace
    }

    /// Whether the attempt is over and the job goes on, so that these workers' success does not count.
    pub(crate) fn is_superseded(&self, status: &MemberStatus) -> bool {
        let left = self.size.saturating_sub(status.lost + status.finished);
        let can_form = status.generation > self.attempt || left + self.spares >= status.sizes.0;
        !status.is_seated && status.outcome.is_none() && can_form
    }
}

#[cfg(test)]
mod tests {
    use store_coord::supervised::Outcome;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Attempt 1 runs on `size` nodes, of at least `min`, as the store last said before it fell silent.
    fn status(size: u32, min: u32, outsiders: &[&str]) -> MemberStatus {
        MemberStatus {
            generation: 1,
            size,
            is_running: true,
            is_seated: true,
            sizes: (min, size),
            outsiders: outsiders.iter().map(|id| (*id).into()).collect(),
            ..MemberStatus::default()
        }
    }

    #[test]
    #[rustfmt::skip]
    fn without_the_store_workers_run_only_while_no_other_attempt_can_begin() {
        let (all_but_one_done, closed) = (
            MemberStatus { finished: 2, ..status(3, 1, &[]) },
            MemberStatus { outcome: Some(Outcome::Failed("a test".into())), ..status(2, 1, &[]) },
        );
        for (status, nodes, heard, hold) in [
            (status(1, 1, &[]),              0, "",  None),
            (status(1, 1, &["s"]),           1, "",  Some(Hold::Spares(1))),
            (status(1, 1, &["s"]),           1, "s", None),
            (status(1, 1, &["s"]),           1, "t", Some(Hold::Spares(1))),
            (status(2, 2, &[]),              1, "",  Some(Hold::CutOff)),
            (status(2, 2, &["s"]),           2, "",  None),
            (status(2, 2, &["s", "t"]),      2, "",  Some(Hold::Spares(2))),
            (status(2, 2, &["s", "t"]),      2, "t", None),
            (MemberStatus { unlisted: 2, ..status(2, 2, &[]) },   2, "", Some(Hold::Spares(2))),
            (MemberStatus { generation: 2, ..status(2, 2, &[]) }, 2, "", Some(Hold::Replaced)),
            (all_but_one_done,               1, "",  None),
            (closed,                         1, "",  None),
        ] {
            let (mut standing, now) = (Standing::new(1, status.size, SECOND), Instant::now());
            let promises = Promises { until: now + SECOND, nodes, outsiders: vec![heard.into()] };
            standing.take_promises(&status, &promises);
            assert_eq!(standing.hold(now, &status), hold, "{status:?}, {promises:?}");
        }
    }

    #[test]
    fn what_the_store_or_the_line_has_vouched_for_runs_out() {
        let (mut standing, now) = (Standing::new(1, 2, SECOND), Instant::now());
        let (silent, safe_until) = (status(2, 2, &[]), Some(now + SECOND));
        assert_eq!(
            standing.hold(
                now,
                &MemberStatus {
                    safe_until,
                    ..silent.clone()
                }
            ),
            None
        );
        assert_eq!(standing.hold(now + SECOND / 2, &silent), None);
        assert_eq!(standing.hold(now + SECOND, &silent), Some(Hold::CutOff));
        let promises = Promises {
            until: now + 2 * SECOND,
            nodes: 2,
            outsiders: Vec::new(),
        };
        standing.take_promises(&silent, &promises);
        assert_eq!(standing.hold(now + SECOND, &silent), None);
        assert_eq!(standing.hold(now + 2 * SECOND, &silent), Some(Hold::CutOff));
    }

    #[test]
    fn a_store_that_has_gone_excuses_only_a_node_that_every_attempt_needs() {
        for (status, hold) in [
            (status(3, 3, &[]), None),
            (status(3, 3, &["s"]), Some(Hold::CutOff)),
            (status(3, 2, &[]), Some(Hold::CutOff)),
        ] {
            let (mut standing, now) = (Standing::new(1, 3, SECOND), Instant::now());
            standing.note_store_has_gone(&status, now + SECOND);
            assert_eq!(standing.hold(now, &status), hold);
            assert_eq!(standing.hold(now + SECOND, &status), Some(Hold::CutOff));
        }
    }

    #[test]
    fn after_a_notice_the_grace_begins_when_that_node_has_gone() {
        let (mut standing, now) = (Standing::new(1, 2, 30 * SECOND), Instant::now());
        let ended = MemberStatus {
            is_running: false,
            is_seated: false,
            lost: 1,
            ..status(2, 2, &[])
        };
        let gone = MemberStatus {
            is_orderly: true,
            ..ended.clone()
        };
        let stopping = MemberStatus {
            stopping: 1,
            ..gone.clone()
        };
        assert!(standing.should_restart(now, &ended));
        assert!(!standing.should_restart(now, &stopping));
        assert!(!standing.should_restart(now + 40 * SECOND, &stopping));
        assert!(!standing.should_restart(now + 69 * SECOND, &gone));
        assert!(standing.should_restart(now + 70 * SECOND, &gone));
    }

    #[test]
    fn workers_that_end_after_their_attempt_count_only_if_no_other_can_form() {
        for (waiting, is_superseded) in [(0, false), (1, true)] {
            let (mut standing, running) = (
                Standing::new(1, 2, SECOND),
                MemberStatus {
                    waiting,
                    ..status(2, 2, &[])
                },
            );
            assert!(
                !standing.should_restart(Instant::now(), &running)
                    && !standing.is_superseded(&running)
            );
            let ended = MemberStatus {
                is_running: false,
                is_seated: false,
                lost: 1,
                waiting: 0,
                ..running
            };
            assert_eq!(standing.is_superseded(&ended), is_superseded);
            let crashed = MemberStatus { lost: 0, ..ended };
            assert!(standing.is_superseded(&crashed));
        }
    }
}
