//! Finds ranks that steadily come last. This does no I/O, and reads no clock.
//!
//! Whoever comes last waits least. So each rank measures its own waiting, and no clocks need agree.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::members::Members;
use super::recorder::{Record, RecordKind};
use super::snapshot::Reading;

/// A rank's calls are cut into so many windows, and a slow rank is late in all but one.
const WINDOWS: usize = 16;
/// Beside all recorded calls, the last so many are judged alone, to find a rank that has only just slowed down.
const RECENT_CALLS: usize = 128;
/// In a shorter time, a busy machine makes one rank look steadily slow.
const SHORTEST_SPAN: Duration = Duration::from_secs(2);
const LEAST_SHARE: f32 = 0.04;
/// How many standard errors lateness must be. Among 100,000 equal ranks, chance should give none.
const LEAST_CERTAINTY: f32 = 8.0;

/// How much one rank waits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pace {
    pub(crate) rank: u32,
    /// The largest group that it works with.
    pub(crate) peers: Members,
    /// For the recent calls, and for all.
    pub(crate) spans: [Option<Span>; 2],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Span {
    /// The share of each window's time that it spent in calls.
    pub(crate) waiting: [f32; WINDOWS],
    pub(crate) seconds_per_call: f32,
}

/// A rank that steadily comes last.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SlowRank {
    /// Its rank.
    pub rank: u32,
    /// The share of the time that its peers spend waiting for it.
    pub share: f32,
    /// How much later than its peers it comes to a call, on average.
    pub seconds_per_call: f32,
}

/// When a call ended, and the time that it adds to the waiting of those before it.
type Step = (Duration, Duration);

fn span(steps: &[Step]) -> Option<Span> {
    let length = steps
        .len()
        .checked_sub(1)
        .map(|gaps| gaps / WINDOWS)
        .filter(|length| *length >= 2)?;
    let steps = &steps[steps.len() - 1 - length * WINDOWS..];
    let whole = steps.last()?.0.saturating_sub(steps[0].0);
    let waiting = std::array::from_fn(|window| {
        let (start, end) = (window * length, (window + 1) * length);
        // A window runs from one call's end to another's, so the first call's wait lies before it.
        let waited: Duration = steps[start + 1..=end].iter().map(|step| step.1).sum();
        let elapsed = steps[end].0.saturating_sub(steps[start].0);
        waited.div_duration_f32(elapsed.max(waited).max(Duration::from_nanos(1)))
    });
    let seconds_per_call = whole.as_secs_f32() / (length * WINDOWS) as f32;
    (whole >= SHORTEST_SPAN).then_some(Span {
        waiting,
        seconds_per_call,
    })
}

impl Pace {
    pub(crate) fn of(rank: u32, reading: Reading<'_>) -> Option<Self> {
        let records = reading
            .records
            .iter()
            .max_by_key(|records| records.calls.len())?;
        let (mut until, mut uses) = (Duration::ZERO, HashMap::<_, usize>::new());
        let is_collective = |call: &&Record| matches!(call.kind, RecordKind::Collective { .. });
        let steps = records
            .calls
            .iter()
            .filter(is_collective)
            .filter_map(|call| {
                // A GPU's calls return at once, so only its own timing tells.
                let waited = match records.is_on_the_cpu() {
                    true => call.ended?.saturating_sub(call.began.max(until)),
                    false => call.ran_for?,
                };
                until = until.max(call.ended?);
                *uses.entry(&call.group).or_default() += 1;
                // The wait is entered at the call's end, which is one moment for all ranks.
                Some((call.ended?, waited))
            });
        let mut steps = Vec::from_iter(steps);
        steps.sort_unstable();
        let used = uses.into_iter().filter(|(_, calls)| *calls >= WINDOWS);
        let groups = used.filter_map(|(group, _)| reading.ranks_of(records, group));
        let recent = &steps[steps.len().saturating_sub(RECENT_CALLS + 1)..];
        Some(Self {
            rank,
            peers: Members::of(groups.max_by_key(|ranks| (ranks.len(), *ranks))?),
            spans: [span(recent), span(&steps)],
        })
    }
}

/// The median of `sorted` without one value, which is `own`.
fn median_of_others(sorted: &[f32], own: f32) -> f32 {
    let (at, others) = (
        sorted.partition_point(|value| *value < own),
        sorted.len() - 1,
    );
    let other = |index: usize| sorted[index + usize::from(index >= at)];
    (other((others - 1) / 2) + other(others / 2)) / 2.0
}

/// The share, if it is steady. One window each way may hold something like a checkpoint.
fn steady(mut lateness: [f32; WINDOWS]) -> Option<f32> {
    lateness.sort_by(f32::total_cmp);
    (lateness[0], lateness[WINDOWS - 1]) = (lateness[1], lateness[WINDOWS - 2]);
    let count = WINDOWS as f32;
    let mean = lateness.iter().sum::<f32>() / count;
    let variance = lateness
        .iter()
        .map(|late| (late - mean).powi(2))
        .sum::<f32>()
        / (count - 3.0);
    (lateness[0] > 0.0 && mean >= LEAST_SHARE.max(LEAST_CERTAINTY * (variance / count).sqrt()))
        .then_some(mean)
}

/// The slowest first.
pub(crate) fn slow_ranks(paces: &[Pace]) -> Vec<SlowRank> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    for pace in paces {
        for (scale, span) in pace.spans.iter().enumerate() {
            (groups.entry((scale, &pace.peers)).or_default())
                .extend(span.iter().map(|span| (pace.rank, span)));
        }
    }
    let mut slow = BTreeMap::new();
    for ((scale, _), spans) in groups.into_iter().filter(|(_, spans)| spans.len() > 1) {
        let windows: [_; WINDOWS] = std::array::from_fn(|window| {
            let mut all = Vec::from_iter(spans.iter().map(|(_, span)| span.waiting[window]));
            all.sort_by(f32::total_cmp);
            all
        });
        for (rank, span) in spans {
            let own = span.waiting;
            if let Some(share) = steady(std::array::from_fn(|at| {
                median_of_others(&windows[at], own[at]) - own[at]
            })) {
                slow.insert(
                    (rank, scale),
                    SlowRank {
                        rank,
                        share,
                        seconds_per_call: share * span.seconds_per_call,
                    },
                );
            }
        }
    }
    let mut slow = Vec::from_iter(slow.into_values());
    slow.dedup_by_key(|slow| slow.rank);
    slow.sort_by(|one, other| other.share.total_cmp(&one.share));
    slow
}
