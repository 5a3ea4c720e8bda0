//! What follows from each look at a job's workers, and when the next is due. This does no I/O, and reads no clock.

use std::time::Duration;

use super::limits::StallLimits;
use crate::time::Time;

/// A first verdict does not wait long for a frozen agent. If one has not answered, the next look is patient.
const PATIENCE: Duration = Duration::from_millis(2500);
pub(crate) const LONG_PATIENCE: Duration = Duration::from_secs(15);
/// A standing verdict is renewed no more often than this.
pub(crate) const LEAST_RENEWAL: Duration = Duration::from_secs(10);
/// Two looks may differ by so much about when the same stall began.
const SLACK: Duration = Duration::from_secs(5);

/// What one look has shown.
pub(crate) struct Look {
    pub(crate) at: Time,
    /// For how long those who wait for each other have been still, if any do.
    pub(crate) stalled_for: Option<Duration>,
    /// For how long each rank has been.
    pub(crate) stills: Vec<Duration>,
    pub(crate) is_any_waiting: bool,
    pub(crate) have_all_answered: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Decision {
    /// What has been told stays until the next look.
    Defer,
    /// Nothing is stalled. If no rank has gone on, those who waited have given up.
    Dismiss {
        has_gone_on: bool,
    },
    Report {
        began: Time,
        ends_attempt: bool,
    },
}

#[derive(Debug)]
pub(crate) struct Case {
    limits: StallLimits,
    pub(crate) limit: Duration,
    began: Option<Time>,
    is_patient: bool,
    was_deferred: bool,
}

impl Case {
    /// `None` if nothing is ever a stall.
    pub(crate) fn new(limits: StallLimits) -> Option<Self> {
        let limit = limits.first()?;
        Some(Self {
            limits,
            limit,
            began: None,
            is_patient: false,
            was_deferred: false,
        })
    }

    /// How long the next look waits for the agents.
    pub(crate) fn patience(&self) -> Duration {
        if self.is_patient {
            LONG_PATIENCE
        } else {
            PATIENCE
        }
    }

    /// When the next ranks that are still moving reach the limit, if they do not move again. Agents count at
    /// different moments, so those within a few ticks of each other are taken together.
    fn next_to_reach(&self, stills: &[Duration]) -> Duration {
        let left = || {
            stills
                .iter()
                .filter(|still| **still < self.limit)
                .map(|still| self.limit - *still)
        };
        let last = left()
            .min()
            .unwrap_or(self.limit)
            .saturating_add(2 * self.limits.tick());
        left()
            .filter(|left| *left <= last)
            .max()
            .unwrap_or(self.limit)
    }

    /// With the time from this look to the next, unless that needs an alarm.
    pub(crate) fn decide(&mut self, look: &Look) -> (Decision, Option<Duration>) {
        let is_final = std::mem::replace(&mut self.is_patient, !look.have_all_answered)
            || look.have_all_answered;
        let (was_deferred, next) = (
            std::mem::take(&mut self.was_deferred),
            self.next_to_reach(&look.stills),
        );
        let Some(still) = look.stalled_for else {
            if !is_final {
                return (Decision::Defer, Some(Duration::ZERO));
            }
            (self.began, self.is_patient) = (None, false);
            let has_gone_on = look.stills.iter().any(|still| *still < self.limit);
            return (
                Decision::Dismiss { has_gone_on },
                look.is_any_waiting.then_some(next),
            );
        };
        // A rank that stopped a moment after the others belongs in the first verdict.
        if self.began.is_none()
            && !was_deferred
            && look.have_all_answered
            && next <= 2 * self.limits.tick()
            && next < self.limit
        {
            self.was_deferred = true;
            return (Decision::Defer, Some(next));
        }
        let found = look.at.before(still);
        let began = *self.began.insert(
            self.began
                .filter(|began| found.since(*began) < SLACK)
                .unwrap_or(found),
        );
        let left = self
            .limits
            .restart
            .map(|restart| restart.saturating_sub(still));
        let renewal = self.limit.max(LEAST_RENEWAL);
        let next = match left.filter(|left| !left.is_zero()) {
            _ if !is_final => Duration::ZERO,
            left => left.map_or(renewal, |left| left.min(renewal)),
        };
        (
            Decision::Report {
                began,
                ends_attempt: is_final && left == Some(Duration::ZERO),
            },
            Some(next),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limits are 60 s and 100 s. A look is its second, then `stalled=SECONDS`, `moving=SECONDS` for a rank's
    /// stillness, `waiting`, and `silent` for an agent that does not answer.
    fn decided(looks: &str) -> String {
        let [warning, restart] = [60, 100].map(|seconds| Some(Duration::from_secs(seconds)));
        let mut case = Case::new(StallLimits { warning, restart }).unwrap();
        let decisions = looks.split("; ").map(|look| {
            let number = |name| {
                look.split(' ')
                    .find_map(|word| word.strip_prefix(name)?.parse().ok())
            };
            let (decision, next) = case.decide(&Look {
                at: Time(1000 * number("").unwrap()),
                stalled_for: number("stalled=").map(Duration::from_secs),
                stills: Vec::from_iter(number("moving=").map(Duration::from_secs)),
                is_any_waiting: look.contains("waiting"),
                have_all_answered: !look.contains("silent"),
            });
            let decision = match decision {
                Decision::Defer => "defer".into(),
                Decision::Dismiss { has_gone_on } => {
                    if has_gone_on { "cleared" } else { "over" }.into()
                }
                Decision::Report {
                    ends_attempt: true, ..
                } => "end".into(),
                Decision::Report { began, .. } => format!("since {}", began.0 / 1000),
            };
            decision + &next.map_or(String::new(), |next| format!(" +{}", next.as_secs()))
        });
        Vec::from_iter(decisions).join("; ")
    }

    #[test]
    #[rustfmt::skip]
    fn an_attempt_ends_only_on_a_fresh_look_that_has_waited_for_all() {
        for (looks, decisions) in [
            ("70 stalled=60; 110 stalled=100",                        "since 10 +40; end +60"),
            ("70 stalled=60; 90 moving=0",                            "since 10 +40; cleared"),
            ("70 stalled=60; 110",                                    "since 10 +40; over"),
            ("70 stalled=60; 110 stalled=99; 190 stalled=70",         "since 10 +40; since 10 +1; since 120 +30"),
            ("70 stalled=60 moving=59; 71 stalled=61 moving=59",      "defer +1; since 10 +39"),
            ("70 stalled=60 moving=0",                                "since 10 +40"),
            ("70 waiting moving=45",                                  "cleared +15"),
            ("200 stalled=100 silent; 215 stalled=115 silent",        "since 100 +0; end +60"),
            ("70 stalled=60; 80 silent; 95 stalled=85",               "since 10 +40; defer +0; since 10 +15"),
        ] {
            assert_eq!(decided(looks), decisions, "{looks}");
        }
    }
}
