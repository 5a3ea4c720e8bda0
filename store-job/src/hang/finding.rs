//! Follows the waits to the ranks that are to blame. This does no I/O, and reads no clock.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::snapshot::Group;
use super::waits::{Ranks, Reason, Subject, Wait};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StallKind {
    /// Ranks that wait for nobody have not entered a call.
    Absent,
    Mismatch,
    Cycle,
    /// All have entered the same call, and it does not end.
    Unfinished,
}

#[derive(Debug)]
pub(crate) struct Finding<'a> {
    pub(crate) kind: StallKind,
    pub(crate) culprits: Vec<u32>,
    /// The waits that the culprits have caused themselves.
    pub(crate) direct: Vec<Wait<'a>>,
    pub(crate) others: Vec<Wait<'a>>,
    /// Since any of these ranks made progress.
    pub(crate) still: Duration,
}

/// For each rank, the indexes of the waits that have it among their `part`.
fn index<'a>(
    ranks: &Ranks<'_>,
    waits: &'a [Wait<'_>],
    part: impl Fn(&'a Wait<'_>) -> &'a [u32],
) -> Vec<Vec<usize>> {
    let mut index = vec![Vec::new(); ranks.len()];
    for (at, wait) in waits.iter().enumerate() {
        part(wait)
            .iter()
            .for_each(|rank| index[*rank as usize].push(at));
    }
    index
}

/// A wait is no stall while it leads to a rank that makes progress, as in a subgroup's evaluation.
fn without_excused<'a>(ranks: &Ranks<'_>, waits: Vec<Wait<'a>>) -> Vec<Wait<'a>> {
    let mut awaited_in = index(ranks, &waits, |wait| wait.absent());
    let mut excusing =
        Vec::from_iter((0..ranks.len() as u32).filter(|rank| ranks.is_moving(*rank)));
    let mut is_excused = vec![false; waits.len()];
    while let Some(rank) = excusing.pop() {
        for at in std::mem::take(&mut awaited_in[rank as usize]) {
            if !std::mem::replace(&mut is_excused[at], true) {
                excusing.extend(&waits[at].waiters);
            }
        }
    }
    let kept = waits
        .into_iter()
        .zip(is_excused)
        .filter(|(_, is_excused)| !is_excused);
    kept.map(|(wait, _)| wait).collect()
}

/// Waits that lead back to themselves, each with the rank through which it leads on.
fn cycle(waits: &[Wait<'_>], waits_of: &[Vec<usize>]) -> Option<Vec<(usize, u32)>> {
    let next = |at: usize| {
        waits[at].absent().iter().find_map(|rank| {
            let own = waits_of[*rank as usize]
                .iter()
                .find(|own| !waits[**own].absent().is_empty());
            Some((*own?, *rank))
        })
    };
    let mut is_seen = vec![false; waits.len()];
    (0..waits.len()).find_map(|mut at| {
        let mut path = Vec::new();
        while !std::mem::replace(&mut is_seen[at], true) {
            let (onwards, rank) = next(at)?;
            path.push((at, rank));
            at = onwards;
        }
        let start = path.iter().position(|(passed, _)| *passed == at)?;
        Some(path.split_off(start))
    })
}

/// Two equal parties have no minority.
fn minority(wait: &Wait<'_>) -> Vec<u32> {
    let Reason::Mismatch(parties) = &wait.reason else {
        return Vec::new();
    };
    let has_majority = parties[0].1.len() > parties[1].1.len();
    let blamed = parties.iter().skip(has_majority.into());
    blamed.flat_map(|(_, ranks)| ranks).copied().collect()
}

/// The kind, the culprits, and the indexes of the waits that they have caused.
fn blame(ranks: &Ranks<'_>, waits: &[Wait<'_>]) -> (StallKind, BTreeSet<u32>, BTreeSet<usize>) {
    let waits_of = index(ranks, waits, |wait| &wait.waiters);
    let all = || waits.iter().enumerate();
    let roots = all().flat_map(|(at, wait)| wait.absent().iter().map(move |rank| (*rank, at)));
    let roots = Vec::from_iter(roots.filter(|(rank, _)| waits_of[*rank as usize].is_empty()));
    let odd = all().flat_map(|(at, wait)| minority(wait).into_iter().map(move |rank| (rank, at)));
    let odd = Vec::from_iter(odd);
    // A rank that has got through the wrong call looks absent from the next.
    let (kind, blamed) = if !odd.is_empty() {
        (StallKind::Mismatch, odd)
    } else if !roots.is_empty() {
        (StallKind::Absent, roots)
    } else if let Some(cycle) = cycle(waits, &waits_of) {
        (
            StallKind::Cycle,
            cycle.into_iter().map(|(at, rank)| (rank, at)).collect(),
        )
    } else {
        let unfinished = all().filter(|(_, wait)| matches!(wait.reason, Reason::Unfinished));
        return (
            StallKind::Unfinished,
            BTreeSet::new(),
            unfinished.map(|(at, _)| at).collect(),
        );
    };
    let (culprits, direct) = blamed.into_iter().unzip();
    (kind, culprits, direct)
}

impl<'a> Finding<'a> {
    pub(crate) fn among(ranks: &Ranks<'a>) -> Option<Self> {
        let waits = without_excused(ranks, ranks.waits());
        let involved = waits
            .iter()
            .flat_map(|wait| wait.waiters.iter().chain(wait.absent()));
        let still = involved
            .filter_map(|rank| Some(ranks.get(*rank)?.still))
            .min()?;
        let (kind, culprits, are_direct) = blame(ranks, &waits);
        let (mut direct, mut others) = (Vec::new(), Vec::new());
        for (at, wait) in waits.into_iter().enumerate() {
            if are_direct.contains(&at) {
                &mut direct
            } else {
                &mut others
            }
            .push(wait);
        }
        Some(Self {
            kind,
            culprits: Vec::from_iter(culprits),
            direct,
            others,
            still,
        })
    }

    /// Of a mismatch that a recorder has shown: the group, and a rank of each of its two largest parties.
    pub(crate) fn parties(&self) -> Option<(&'a Group, [u32; 2])> {
        let wait = self.direct.first()?;
        match (wait.subject, &wait.reason) {
            (Subject::Collective(group, _), Reason::Mismatch(parties))
                if group.recorder.is_some() =>
            {
                Some((group, [parties[0].1[0], parties[1].1[0]]))
            }
            _ => None,
        }
    }
}
