//! Reads the JSON of PyTorch's flight recorder. This does no I/O.
//!
//! | Backend | Differs in that |
//! |---|---|
//! | gloo, 2.8 to 2.13 | It has no sends, no times of completion and no ranks, and only `retired` says that a call is over. |
//! | gloo, 2.16 | A send or a receive ends only when it is waited for, and stays open for ever if it never is. |
//! | NCCL before 2.16, and `nccl-legacy` | A batch's calls never end. The `coalesced` entry after them does. |
//! | `nccl2` and `nccl-lazy`, 2.16 | Like gloo's of 2.16, but sends end by themselves, and calls return before they run. |

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use serde::Deserialize;

use super::probe::Position;

/// gloo's threads may finish a group's calls out of order, but one that so many have passed has failed.
const MOST_OVERTAKERS: u64 = 16;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Dump {
    entries: Vec<Entry>,
    pg_config: HashMap<String, GroupConfig>,
}

#[derive(Deserialize)]
struct GroupConfig {
    /// A JSON list, as text.
    ranks: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    pg_id: u64,
    /// A name and a description.
    process_group: (String, String),
    collective_seq_id: u64,
    p2p_seq_id: u64,
    profiling_name: String,
    input_sizes: Vec<Vec<i64>>,
    input_dtypes: Vec<String>,
    is_p2p: bool,
    retired: bool,
    time_created_ns: u64,
    time_discovered_completed_ns: Option<u64>,
    duration_ms: Option<f64>,
    timeout_ms: Option<u64>,
}

/// One call that a worker has made.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub(crate) group: String,
    pub(crate) name: String,
    pub(crate) kind: RecordKind,
    pub(crate) is_over: bool,
    /// Since 1970, by the worker's clock.
    pub(crate) began: Duration,
    pub(crate) ended: Option<Duration>,
    pub(crate) timeout: Duration,
    /// How long it ran on the GPU, if that was timed.
    pub(crate) ran_for: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RecordKind {
    /// With its number in its group, and the tensors where all ranks must give the same.
    Collective { number: u64, shape: Option<String> },
    /// With the other end's rank in the group, unless any will do.
    Transfer { peer: Option<usize> },
}

/// What one of a worker's recorders holds, the oldest first.
#[derive(Debug, Default)]
pub(crate) struct Records {
    pub(crate) recorder: String,
    pub(crate) calls: Vec<Record>,
    /// The ranks of those groups whose ranks it knows.
    pub(crate) ranks: BTreeMap<String, Vec<u32>>,
}

impl Entry {
    fn call(&self) -> &str {
        let (_, call) = self
            .profiling_name
            .split_once(':')
            .unwrap_or(("", &self.profiling_name));
        call
    }

    fn is_over(&self) -> bool {
        // A GPU's call is complete before the watchdog retires it, and the watchdog may be stuck.
        self.retired
            || self
                .time_discovered_completed_ns
                .is_some_and(|time| time > 0)
    }

    fn shape(&self) -> Option<String> {
        let tensors = self.input_dtypes.iter().zip(&self.input_sizes);
        let tensors = tensors
            .take(4)
            .map(|(dtype, sizes)| format!("{dtype} {sizes:?}"));
        matches!(self.call(), "all_reduce" | "broadcast" | "reduce")
            .then(|| Vec::from_iter(tensors).join(", "))
    }

    fn record(&self, is_over: bool) -> Record {
        let (name, ends) = self.call().split_once(' ').unwrap_or((self.call(), ""));
        let ended = self
            .time_discovered_completed_ns
            .filter(|time| self.retired && *time > 0);
        let kind = match self.is_p2p {
            true => RecordKind::Transfer {
                peer: ends
                    .rsplit(['>', '-'])
                    .next()
                    .and_then(|peer| peer.parse().ok()),
            },
            false => RecordKind::Collective {
                number: self.collective_seq_id,
                shape: self.shape(),
            },
        };
        Record {
            group: self.process_group.0.clone(),
            name: name.to_owned(),
            kind,
            is_over,
            began: Duration::from_nanos(self.time_created_ns),
            ended: ended.map(Duration::from_nanos),
            timeout: self.timeout_ms.map_or(Duration::MAX, Duration::from_millis),
            ran_for: (self.duration_ms).and_then(|ms| Duration::try_from_secs_f64(ms / 1e3).ok()),
        }
    }
}

/// What the later entries of one group have shown.
struct Later<'a> {
    pg_id: u64,
    last_over: Option<u64>,
    /// The entry that ends a batch, and whether the batch has had sends or receives.
    batch: Option<(&'a Entry, Option<usize>)>,
}

impl Records {
    pub(crate) fn parse(recorder: &str, json: &[u8]) -> serde_json::Result<Self> {
        let dump: Dump = serde_json::from_slice(json)?;
        let overtakers = if recorder == "gloo" {
            MOST_OVERTAKERS
        } else {
            0
        };
        let (mut groups, mut calls) = (HashMap::new(), Vec::new());
        for entry in dump.entries.iter().rev() {
            let later = groups.entry(&entry.process_group.0).or_insert(Later {
                pg_id: entry.pg_id,
                last_over: None,
                batch: None,
            });
            // A group that was destroyed leaves its name to a later one.
            if entry.pg_id != later.pg_id {
                continue;
            }
            let numbers = |entry: &Entry| (entry.collective_seq_id, entry.p2p_seq_id);
            let mut is_over = entry.is_over();
            match &mut later.batch {
                _ if entry.call() == "coalesced" => later.batch = Some((entry, Some(calls.len()))),
                Some((end, stands_at)) if entry.is_p2p && numbers(end) == numbers(entry) => {
                    is_over |= end.is_over();
                    // The end of a batch of sends passes for a collective, with the last one's number.
                    if let Some(index) = stands_at.take().filter(|index| *index < calls.len()) {
                        calls.remove(index);
                    }
                }
                _ => {}
            }
            if !entry.is_p2p {
                let number = entry.collective_seq_id;
                is_over |=
                    (later.last_over).is_some_and(|last| last >= number.saturating_add(overtakers));
                later.last_over = later.last_over.max(is_over.then_some(number));
            }
            calls.push(entry.record(is_over));
        }
        calls.reverse();
        let ranks = dump.pg_config.into_iter().filter_map(|(name, config)| {
            let ranks: Vec<u32> = serde_json::from_str(&config.ranks).ok()?;
            (!ranks.is_empty()).then_some((name, ranks))
        });
        Ok(Self {
            recorder: recorder.to_owned(),
            calls,
            ranks: ranks.collect(),
        })
    }

    /// Whether a call keeps its caller until it is over, or has been waited for.
    pub(crate) fn is_on_the_cpu(&self) -> bool {
        self.recorder == "gloo"
    }

    /// A gloo collective that has failed stays open. So those are closed that the worker has left behind: it has
    /// finished another group's call since, or their timeout has passed by `now`, and it is not waiting for them.
    pub(crate) fn close_abandoned(&mut self, position: Option<&Position>, now: Duration) {
        let Some(position) = position.filter(|_| self.is_on_the_cpu()) else {
            return;
        };
        let is_in_the_latest = self.calls.last().is_some_and(|call| !call.is_over);
        let is_in_another =
            (position.call.as_ref()).is_some_and(|call| call.is_making || call.is_transfer());
        let mut overtakers = BTreeSet::new();
        for call in self.calls.iter_mut().rev() {
            if call.is_over {
                overtakers.insert(&call.group);
            } else if matches!(call.kind, RecordKind::Collective { .. }) {
                let is_overtaken = overtakers.iter().any(|group| **group != call.group);
                let is_elsewhere = !position.may_wait || is_in_another;
                let has_timed_out = now.saturating_sub(call.began) > call.timeout;
                call.is_over = (is_overtaken && is_in_the_latest)
                    || (is_elsewhere && (is_overtaken || has_timed_out));
            }
        }
    }

    /// When a call last began or ended.
    pub(crate) fn latest(&self) -> Option<Duration> {
        (self.calls.iter())
            .map(|call| call.ended.unwrap_or(call.began))
            .max()
    }
}
