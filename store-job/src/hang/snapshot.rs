//! How far one worker has come in each of its groups, and what it waits in. This does no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::members::Members;
use super::place::ProcessState;
use super::probe::{BlockingCall, Counts, Groups, Position};
use super::recorder::{Record, RecordKind, Records};

/// A rank may have got through a call that others are stuck in, and through few after it.
const LAST_CALLS: usize = 3;
const MOST_TRANSFERS: usize = 16;

/// One sequence of collectives.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Group {
    pub(crate) name: String,
    /// Each recorder numbers the calls in its own way. `None` is for the group's own count.
    pub(crate) recorder: Option<String>,
    pub(crate) members: Members,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum CallState {
    Over,
    Open,
    /// The worker is where it could be waiting for the call, and there is no recorder to say.
    Unsure,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Call {
    /// Call 0 makes the group.
    pub(crate) number: u64,
    pub(crate) name: String,
    pub(crate) shape: Option<String>,
    pub(crate) state: CallState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) group: Group,
    /// The number of the last collective that the worker has entered.
    pub(crate) entered: u64,
    /// The first that is not over, and the last few.
    pub(crate) calls: Vec<Call>,
}

impl Progress {
    pub(crate) fn open(&self) -> Option<&Call> {
        self.calls.iter().find(|call| call.state != CallState::Over)
    }
}

/// A send or a receive that the worker waits in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Transfer {
    pub(crate) group: String,
    pub(crate) is_send: bool,
    /// Those who could be its other end.
    pub(crate) peers: Members,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) rank: u32,
    /// For how long it has made no progress.
    pub(crate) still: Duration,
    pub(crate) state: ProcessState,
    /// Whether its probe has answered just now. If not, it has only the counts from before.
    pub(crate) is_read: bool,
    pub(crate) groups: Vec<Progress>,
    pub(crate) transfers: Vec<Transfer>,
}

/// What an agent has read of one worker.
#[derive(Clone, Copy)]
pub(crate) struct Reading<'a> {
    pub(crate) world_size: u32,
    pub(crate) counts: &'a Counts,
    pub(crate) groups: &'a Groups,
    pub(crate) position: Option<&'a Position>,
    pub(crate) records: &'a [Records],
}

impl Snapshot {
    pub(crate) fn is_waiting(&self) -> bool {
        !self.transfers.is_empty() || self.groups.iter().any(|group| group.open().is_some())
    }

    pub(crate) fn with(mut self, reading: Reading<'_>) -> Self {
        self.is_read = reading.position.is_some() || !reading.records.is_empty();
        for records in reading.records {
            self.groups.extend(reading.recorded(records));
            self.transfers.extend(reading.transfers(records));
        }
        let is_recorded = !self.groups.is_empty();
        let position = reading.position.filter(|_| !self.is_waiting());
        let call = position.and_then(|position| position.call.as_ref());
        let call = call.filter(|call| reading.would_show_progress(call));
        let may_wait = position.is_some_and(|position| position.may_wait) && !is_recorded;
        match call {
            Some(call) if call.is_making => self.groups.push(reading.making(call)),
            Some(call) if call.is_transfer() => self.transfers.extend(reading.transfer(call)),
            _ => {}
        }
        for (name, entered) in &reading.counts.entered {
            let (Some(ranks), entered) = (reading.groups.ranks.get(name), entered.unwrap_or(0))
            else {
                continue;
            };
            let (call_name, state) = match call {
                Some(call) if call.group == *name && call.is_making => continue,
                Some(call) if call.group == *name && !call.is_transfer() => {
                    (&*call.name, CallState::Open)
                }
                None if may_wait && entered > 0 => ("call", CallState::Unsure),
                _ => ("", CallState::Over),
            };
            let call = (state != CallState::Over).then(|| Call {
                number: entered.max(1),
                name: call_name.to_owned(),
                shape: None,
                state,
            });
            self.groups.push(Progress {
                group: counted(name, Members::of(ranks)),
                entered,
                calls: Vec::from_iter(call),
            });
        }
        self
    }
}

fn counted(name: &str, members: Members) -> Group {
    Group {
        name: name.to_owned(),
        recorder: None,
        members,
    }
}

impl<'a> Reading<'a> {
    /// A worker that has held the GIL since it made a group has not told of it.
    pub(crate) fn ranks_of(&self, records: &'a Records, group: &str) -> Option<&'a [u32]> {
        let untold = records.ranks.get(group).filter(|_| self.position.is_none());
        self.groups.ranks.get(group).or(untold).map(Vec::as_slice)
    }

    /// One look at a stack says nothing, unless a series of such calls would have shown as progress.
    fn would_show_progress(&self, call: &BlockingCall) -> bool {
        let is_counted = self
            .counts
            .entered
            .get(&call.group)
            .is_some_and(Option::is_some);
        let is_gpu_recorded = (self.records.iter())
            .any(|records| !records.is_on_the_cpu() && !records.calls.is_empty());
        call.is_making
            || (is_counted && (is_gpu_recorded || !(call.has_nccl && call.is_transfer())))
    }

    fn everyone(&self) -> Members {
        Members::strided(0, 1, self.world_size)
    }

    fn making(&self, call: &BlockingCall) -> Progress {
        let members = call
            .ranks
            .as_deref()
            .map_or_else(|| self.everyone(), Members::of);
        Progress {
            group: counted(&call.group, members),
            entered: 0,
            calls: vec![Call {
                number: 0,
                name: call.name.clone(),
                shape: None,
                state: CallState::Open,
            }],
        }
    }

    fn transfer(&self, call: &BlockingCall) -> Option<Transfer> {
        let ranks = self.groups.ranks.get(&call.group)?;
        Some(Transfer {
            group: call.group.clone(),
            is_send: call.name.ends_with("send"),
            peers: call
                .peer
                .map_or_else(|| Members::of(ranks), |peer| Members::of(&[peer])),
        })
    }

    fn recorded(&self, records: &'a Records) -> impl Iterator<Item = Progress> {
        let mut by_group = BTreeMap::<_, Vec<_>>::new();
        for record in &records.calls {
            if let RecordKind::Collective { number, shape } = &record.kind {
                by_group
                    .entry(&record.group)
                    .or_default()
                    .push((record, *number, shape));
            }
        }
        by_group.into_iter().filter_map(move |(name, all)| {
            let open = all.iter().position(|(record, ..)| !record.is_over);
            // These are of a destroyed group, if the one that has its name now has made no call.
            let is_unused =
                self.position.is_some() && self.counts.entered.get(name) == Some(&Some(0));
            if is_unused && open.is_none() {
                return None;
            }
            let members = match self.ranks_of(records, name) {
                Some(ranks) => Members::of(ranks),
                None if name == "0" && self.position.is_none() => self.everyone(),
                None => return None,
            };
            let kept = (all.iter().enumerate())
                .filter(|(index, _)| Some(*index) == open || index + LAST_CALLS >= all.len());
            let calls = kept.map(|(_, (record, number, shape))| Call {
                number: *number,
                name: record.name.clone(),
                shape: (*shape).clone(),
                state: if record.is_over {
                    CallState::Over
                } else {
                    CallState::Open
                },
            });
            Some(Progress {
                group: Group {
                    recorder: Some(records.recorder.clone()),
                    ..counted(name, members)
                },
                entered: all.iter().map(|(_, number, _)| *number).max()?,
                calls: calls.collect(),
            })
        })
    }

    fn transfers(&self, records: &'a Records) -> Vec<Transfer> {
        let open = |calls: &'a [Record]| {
            let transfers = calls
                .iter()
                .filter(|call| !call.is_over)
                .filter_map(|call| {
                    let RecordKind::Transfer { peer } = call.kind else {
                        return None;
                    };
                    let ranks = self.ranks_of(records, &call.group)?;
                    Some(Transfer {
                        group: call.group.clone(),
                        is_send: call.name == "send",
                        peers: Members::of(
                            peer.map_or(Some(ranks), |peer| ranks.get(peer..=peer))?,
                        ),
                    })
                });
            Vec::from_iter(transfers.rev().take(MOST_TRANSFERS))
        };
        if !records.is_on_the_cpu() {
            return open(&records.calls);
        }
        // On gloo, one may be open just because nobody has waited for it. So only the stack can say.
        let is_in_collective = (records.calls.iter())
            .any(|call| !call.is_over && matches!(call.kind, RecordKind::Collective { .. }));
        if is_in_collective
            || !self
                .position
                .is_some_and(|position| position.calls_wait && position.call.is_none())
        {
            return Vec::new();
        }
        let since_progress = records.calls.rsplit(|call| call.is_over).next();
        let (latest, mut all) = (
            open(since_progress.unwrap_or_default()),
            open(&records.calls),
        );
        if all.iter().any(|transfer| !transfer.is_send) {
            all.retain(|transfer| !transfer.is_send);
        }
        if latest.is_empty() { all } else { latest }
    }
}
