//! Who waits in which call for whom, by all workers' snapshots. This does no I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use super::snapshot::{Call, CallState, Group, Progress, Snapshot, Transfer};

/// A job's snapshots, by rank.
pub(crate) struct Ranks<'a> {
    snapshots: Vec<Option<&'a Snapshot>>,
    limit: Duration,
}

/// What is waited in.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Subject<'a> {
    Collective(&'a Group, &'a Call),
    Transfer(&'a Transfer),
}

/// Why a call does not end.
#[derive(Debug)]
pub(crate) enum Reason<'a> {
    /// These ranks have not entered it.
    Absent(Vec<u32>),
    /// All have entered, but with different calls. The most common one is first.
    Mismatch(Vec<(&'a Call, Vec<u32>)>),
    /// All have entered the same.
    Unfinished,
}

impl Reason<'_> {
    fn absent(&self) -> &[u32] {
        match self {
            Self::Absent(ranks) => ranks,
            _ => &[],
        }
    }
}

#[derive(Debug)]
pub(crate) struct Wait<'a> {
    pub(crate) waiters: Vec<u32>,
    pub(crate) subject: Subject<'a>,
    pub(crate) reason: Reason<'a>,
}

impl Wait<'_> {
    pub(crate) fn absent(&self) -> &[u32] {
        self.reason.absent()
    }
}

type Entries<'a> = [(u32, &'a Progress)];

fn open_calls<'a>(entries: &Entries<'a>) -> impl Iterator<Item = (u32, &'a Call)> {
    (entries.iter()).filter_map(|(rank, progress)| Some((*rank, progress.open()?)))
}

/// Each different call among these, with who made it.
fn compare<'a>(calls: impl Iterator<Item = (u32, &'a Call)>) -> Reason<'a> {
    let mut kinds = BTreeMap::new();
    for (rank, call) in calls {
        let (_, ranks) = kinds
            .entry((&call.name, &call.shape))
            .or_insert((call, Vec::new()));
        ranks.push(rank);
    }
    let mut kinds = Vec::from_iter(kinds.into_values());
    kinds.sort_by_key(|(_, ranks)| (usize::MAX - ranks.len(), ranks[0]));
    if kinds.len() > 1 {
        Reason::Mismatch(kinds)
    } else {
        Reason::Unfinished
    }
}

impl<'a> Ranks<'a> {
    /// A rank that has made progress within `limit` is moving.
    pub(crate) fn new(snapshots: &'a [Snapshot], world_size: u32, limit: Duration) -> Self {
        let mut by_rank = vec![None; world_size as usize];
        for snapshot in snapshots {
            if let Some(slot) = by_rank.get_mut(snapshot.rank as usize) {
                *slot = Some(snapshot);
            }
        }
        Self {
            snapshots: by_rank,
            limit,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.snapshots.len()
    }

    pub(crate) fn get(&self, rank: u32) -> Option<&'a Snapshot> {
        *self.snapshots.get(rank as usize)?
    }

    pub(crate) fn is_moving(&self, rank: u32) -> bool {
        self.get(rank)
            .is_some_and(|snapshot| snapshot.still < self.limit)
    }

    /// Whether what the snapshot lacks is surely not there.
    pub(crate) fn is_known(&self, rank: u32) -> bool {
        self.is_moving(rank)
            || self
                .get(rank)
                .is_some_and(|seen| seen.is_read || seen.state.is_out())
    }

    /// A rank of which little is known is named only if no other explains the wait.
    fn absent(&self, ranks: impl Iterator<Item = u32>) -> Option<Reason<'a>> {
        let mut absent = Vec::from_iter(ranks.take_while(|rank| (*rank as usize) < self.len()));
        if absent.iter().any(|rank| self.is_known(*rank)) {
            absent.retain(|rank| self.is_known(*rank));
        }
        (!absent.is_empty()).then_some(Reason::Absent(absent))
    }

    pub(crate) fn waits(&self) -> Vec<Wait<'a>> {
        let still = || (self.snapshots.iter().flatten()).filter(|seen| seen.still >= self.limit);
        let mut groups = HashMap::<_, Vec<_>>::new();
        for snapshot in still() {
            for progress in &snapshot.groups {
                groups
                    .entry(&progress.group)
                    .or_default()
                    .push((snapshot.rank, progress));
            }
        }
        let mut waits =
            Vec::from_iter(
                groups
                    .iter()
                    .filter_map(|(group, entries)| match group.recorder {
                        Some(_) => self.recorded_wait(group, entries),
                        None => self.counted_wait(group, entries),
                    }),
            );
        let transfers = still().flat_map(|seen| seen.transfers.iter().map(|one| (seen.rank, one)));
        waits.extend(transfers.map(|(rank, transfer)| self.transfer_wait(rank, transfer)));
        waits.sort_by_key(|wait| {
            let group = match wait.subject {
                Subject::Collective(group, _) => Some(group),
                Subject::Transfer(_) => None,
            };
            (usize::MAX - wait.waiters.len(), wait.waiters[0], group)
        });
        waits
    }

    /// Those in later calls of the group wait for the first that is open.
    fn recorded_wait(&self, group: &'a Group, entries: &Entries<'a>) -> Option<Wait<'a>> {
        let open = || open_calls(entries);
        let (_, first) = open().min_by_key(|(_, call)| call.number)?;
        let entered = entries
            .iter()
            .filter(|(_, progress)| progress.entered >= first.number);
        let entered = HashSet::<u32>::from_iter(entered.map(|(rank, _)| *rank));
        let reason = self.absent(group.members.iter().filter(|rank| !entered.contains(rank)));
        let calls = entries.iter().filter_map(|(rank, progress)| {
            // The last entry of a batch stands for it.
            Some((
                *rank,
                progress
                    .calls
                    .iter()
                    .rfind(|call| call.number == first.number)?,
            ))
        });
        Some(Wait {
            waiters: open().map(|(rank, _)| rank).collect(),
            subject: Subject::Collective(group, first),
            reason: reason.unwrap_or_else(|| compare(calls)),
        })
    }

    /// Without a recorder, the stacks say who is in a call. The counts may differ by sends and receives.
    fn counted_wait(&self, group: &'a Group, entries: &Entries<'a>) -> Option<Wait<'a>> {
        let open = || open_calls(entries);
        let sure = || open().filter(|(_, call)| call.state == CallState::Open);
        let making = sure().find(|(_, call)| call.number == 0);
        let furthest =
            || open().max_by_key(|(_, call)| (call.state == CallState::Open, call.number));
        let (_, call) = making.or_else(furthest)?;
        let has_reached = |(rank, progress): &&(u32, &Progress)| {
            self.get(*rank).is_some_and(|seen| match making {
                _ if seen.state.is_out() => false,
                // A group in which it has worked on its own is an earlier one of that name.
                Some(_) => progress.entered == 0 || seen.is_waiting(),
                None => progress.entered >= call.number,
            })
        };
        let reached =
            HashSet::<u32>::from_iter(entries.iter().filter(has_reached).map(|(rank, _)| *rank));
        let waiting = HashSet::<u32>::from_iter(open().map(|(rank, _)| rank));
        let elsewhere = || group.members.iter().filter(|rank| !waiting.contains(rank));
        let unsure =
            open().filter(|(rank, own)| own.state == CallState::Unsure && !reached.contains(rank));
        let reason = match self.absent(elsewhere().filter(|rank| !reached.contains(rank))) {
            Some(behind) => behind,
            None if call.state == CallState::Unsure => return None,
            None if making.is_some() => Reason::Unfinished,
            None => (self.absent(elsewhere()))
                .or_else(|| self.absent(unsure.map(|(rank, _)| rank)))
                .unwrap_or_else(|| compare(sure())),
        };
        let waiters = open()
            .map(|(rank, _)| rank)
            .filter(|rank| reason.absent().binary_search(rank).is_err())
            .collect();
        Some(Wait {
            waiters,
            subject: Subject::Collective(group, call),
            reason,
        })
    }

    fn transfer_wait(&self, rank: u32, transfer: &'a Transfer) -> Wait<'a> {
        let is_its_other_end = |other: &Transfer| {
            other.group == transfer.group
                && other.is_send != transfer.is_send
                && other.peers.iter().any(|peer| peer == rank)
        };
        let peers = || transfer.peers.iter().filter(|peer| *peer != rank);
        let is_met = peers()
            .filter_map(|peer| self.get(peer))
            .any(|peer| peer.transfers.iter().any(is_its_other_end));
        let absent = if is_met { None } else { self.absent(peers()) };
        Wait {
            waiters: vec![rank],
            subject: Subject::Transfer(transfer),
            reason: absent.unwrap_or(Reason::Unfinished),
        }
    }

    /// Those that have not come to a group that others are making, or are in the first call of.
    pub(crate) fn late_for_a_group(&self) -> BTreeSet<u32> {
        let waits = self.waits();
        let first = waits.iter().filter(|wait| {
            matches!(wait.subject, Subject::Collective(_, call) if call.number <= 1 && call.state == CallState::Open)
        });
        let late = first.flat_map(Wait::absent).copied();
        late.filter(|rank| self.is_known(*rank)).collect()
    }
}
