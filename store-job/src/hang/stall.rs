//! A stall as it is told: a verdict of one screen, however large the job is. This does no I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use store_core::text::{ListStyle, counted, escaped, format_runs, runs, section, shortened};

use super::exchange::Roster;
use super::finding::{Finding, StallKind};
use super::place::Place;
use super::snapshot::{Call, Group};
use super::split::Split;
use super::waits::{Reason, Subject, Wait};
use crate::render::shown;
use crate::time::{Time, format_span};

const CULPRITS_INSPECTED: usize = 8;
const DIRECT_WAITS_SHOWN: usize = 4;
const OTHER_WAITS_SHOWN: usize = 2;
const PLACES_SHOWN: usize = 3;
const PARTIES_SHOWN: usize = 3;
const RUNS_SHOWN: usize = 4;
const FRAMES_SHOWN: usize = 6;
const LONGEST_SUMMARY: usize = 1000;

/// A time without progress in which ranks wait for each other. It displays as a verdict, which can steer no terminal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// By node 0's clock.
    pub(crate) began: Time,
    /// When it was last seen.
    pub(crate) seen: Time,
    pub(crate) kind: StallKind,
    /// A sentence may go on in an indented line.
    sentences: Vec<String>,
    /// A few of them.
    pub(crate) culprits: Vec<Culprit>,
    culprit_count: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Culprit {
    pub(crate) rank: u32,
    pub(crate) host: String,
    #[serde(flatten)]
    place: Place,
}

/// An attempt's latest stall, as its history keeps it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LastStall {
    /// When the last progress before it was made.
    pub began: Time,
    /// When it was last seen, or seen to have cleared.
    pub seen: Time,
    /// Whether the workers went on.
    pub has_cleared: bool,
    /// In one line.
    pub verdict: String,
}

/// What is known beside a finding.
pub(crate) struct Details<'a> {
    pub(crate) roster: &'a Roster,
    pub(crate) places: &'a BTreeMap<u32, Place>,
    pub(crate) split: Option<&'a Split>,
}

/// As in "rank 5", "ranks 1, 2" or "ranks 0, 2, 4, 6 and 90 more".
pub(crate) fn named(ranks: &[u32]) -> String {
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    let runs = runs(ranks.iter().map(|rank| u64::from(*rank)));
    format!(
        "{noun} {}",
        format_runs(&runs, ListStyle::Prose, RUNS_SHOWN)
    )
}

/// Many are only counted.
fn subject(ranks: &[u32], verb: &str) -> String {
    match ranks.len() {
        1 => format!("{} {verb}s", named(ranks)),
        2..=RUNS_SHOWN => format!("{} {verb}", named(ranks)),
        many => format!("{} {verb}", counted(many as u64, "rank")),
    }
}

fn group_of(group: &Group) -> String {
    match &*group.name {
        "0" => String::new(),
        _ => format!(" of {}", named(&Vec::from_iter(group.members.iter()))),
    }
}

fn call_of(wait: &Wait<'_>) -> String {
    match wait.subject {
        Subject::Transfer(transfer) if transfer.is_send => "send".into(),
        Subject::Transfer(_) => "recv".into(),
        Subject::Collective(group, call) if call.number == 0 => {
            shown(&call.name) + &group_of(group)
        }
        Subject::Collective(group, call) => {
            format!("{} {}{}", shown(&call.name), call.number, group_of(group))
        }
    }
}

impl Finding<'_> {
    /// The culprits whose places are told. They are spread over all, which may be stuck in several ways.
    fn samples(&self) -> impl Iterator<Item = u32> {
        let step = self.culprits.len().div_ceil(CULPRITS_INSPECTED).max(1);
        self.culprits.iter().copied().step_by(step)
    }

    /// The ranks whose places the verdict needs.
    pub(crate) fn ranks_to_inspect(&self) -> Vec<u32> {
        let speakers = self
            .direct
            .first()
            .into_iter()
            .flat_map(|wait| match &wait.reason {
                Reason::Mismatch(parties) => parties
                    .iter()
                    .take(PARTIES_SHOWN)
                    .map(|(_, ranks)| ranks[0])
                    .collect(),
                Reason::Unfinished => vec![wait.waiters[0]],
                Reason::Absent(_) => Vec::new(),
            });
        self.samples().chain(speakers).collect()
    }
}

impl Details<'_> {
    fn place(&self, rank: u32) -> Place {
        self.places
            .get(&rank)
            .cloned()
            .unwrap_or_else(Place::unanswered)
    }

    fn with_hosts(&self, ranks: &[u32]) -> String {
        format!("{} ({})", named(ranks), self.roster.hosts_of(ranks))
    }

    fn at(&self, rank: u32) -> String {
        let line = self.places.get(&rank).and_then(Place::line);
        line.map_or_else(String::new, |line| format!(" at {}", line.brief()))
    }

    fn party(&self, call: &Call, ranks: &[u32]) -> String {
        let shape = (call.shape.as_deref())
            .map_or_else(String::new, |shape| format!(" of {}", shown(shape)));
        let now = match self.at(ranks[0]) {
            at if at.is_empty() => at,
            at => format!(
                ", and {}{at}",
                if ranks.len() == 1 {
                    "is".into()
                } else {
                    format!("rank {} is", ranks[0])
                }
            ),
        };
        format!(
            "\n  {} {}{shape}{now}",
            subject(ranks, "call"),
            shown(&call.name)
        )
    }

    fn wait(&self, wait: &Wait<'_>) -> String {
        let start = format!("{} in {}", subject(&wait.waiters, "wait"), call_of(wait));
        match (&wait.reason, wait.subject) {
            (Reason::Absent(ranks), Subject::Transfer(_)) if ranks.len() > 1 => {
                format!("{start} for any of {}", self.with_hosts(ranks))
            }
            (Reason::Absent(ranks), _) => format!("{start} for {}", self.with_hosts(ranks)),
            (Reason::Mismatch(parties), Subject::Collective(group, call)) => {
                let parties = parties
                    .iter()
                    .take(PARTIES_SHOWN)
                    .map(|(call, ranks)| self.party(call, ranks));
                let parties = Vec::from_iter(parties).join(";");
                format!(
                    "the ranks differ in collective {}{}:{parties}",
                    call.number,
                    group_of(group)
                )
            }
            _ => format!(
                "{start}{}, which nobody is missing from",
                self.at(wait.waiters[0])
            ),
        }
    }

    fn split(&self) -> Option<String> {
        let Split {
            number,
            may_be_earlier,
            lines: [(one, there), (other, here)],
        } = self.split?;
        let when = if *may_be_earlier {
            "at or before"
        } else {
            "at"
        };
        Some(format!(
            "their paths split {when} collective {number}:\n  rank {other} made it at {}, and rank {one} at {}",
            here.brief(),
            there.brief()
        ))
    }
}

/// As in "is sleeping at", with the line below.
fn doing(place: &Place) -> String {
    let line = place
        .line()
        .map_or_else(String::new, |line| format!(" at\n  {}", line.brief()));
    format!("{}{line}{}", place.state.phrase(), place.remarks())
}

fn sentences(finding: &Finding<'_>, culprits: &[Culprit], details: &Details<'_>) -> Vec<String> {
    let waits = |waits: &[Wait<'_>], most| {
        Vec::from_iter(waits.iter().take(most).map(|wait| details.wait(wait)))
    };
    let mut places = Vec::<(String, Vec<u32>)>::new();
    for culprit in culprits {
        let doing = doing(&culprit.place);
        match places.iter_mut().find(|(known, _)| *known == doing) {
            Some((_, ranks)) => ranks.push(culprit.rank),
            None => places.push((doing, vec![culprit.rank])),
        }
    }
    let mut sentences = waits(&finding.direct, DIRECT_WAITS_SHOWN);
    match (finding.kind, &finding.direct[..], &places[..]) {
        (StallKind::Absent, [only], [(doing, _)]) if only.absent().len() == 1 => {
            sentences[0] += &format!(", which {doing}")
        }
        (StallKind::Mismatch, ..) => {
            sentences.extend(details.split());
            let blamed = details.with_hosts(&finding.culprits);
            let verb = if finding.culprits.len() == 1 {
                "is"
            } else {
                "are"
            };
            sentences.insert(0, format!("{blamed} {verb} out of step"));
        }
        (kind, ..) => {
            if kind == StallKind::Cycle {
                sentences.insert(
                    0,
                    format!(
                        "{} wait for each other in a cycle",
                        named(&finding.culprits)
                    ),
                );
            }
            sentences.extend(places.iter().take(PLACES_SHOWN).map(
                |(doing, ranks)| match ranks.len() {
                    1 => format!("{} {doing}", details.with_hosts(ranks)),
                    _ => format!("each of {} {doing}", details.with_hosts(ranks)),
                },
            ));
        }
    }
    sentences.extend(waits(&finding.others, OTHER_WAITS_SHOWN));
    let rest = (finding.direct.iter().skip(DIRECT_WAITS_SHOWN))
        .chain(finding.others.iter().skip(OTHER_WAITS_SHOWN));
    let mut waiters = Vec::from_iter(rest.flat_map(|wait| &wait.waiters).copied());
    waiters.sort_unstable();
    waiters.dedup();
    sentences.extend(
        (!waiters.is_empty()).then(|| format!("{} in other calls", subject(&waiters, "wait"))),
    );
    sentences
}

impl Stall {
    pub(crate) fn new(
        finding: &Finding<'_>,
        details: &Details<'_>,
        began: Time,
        now: Time,
    ) -> Self {
        let culprits = Vec::from_iter(finding.samples().map(|rank| Culprit {
            rank,
            host: details.roster.host_of(rank).to_owned(),
            place: details.place(rank),
        }));
        Self {
            began,
            seen: now,
            kind: finding.kind,
            sentences: sentences(finding, &culprits, details),
            culprits,
            culprit_count: finding.culprits.len(),
        }
    }

    /// How long it has lasted. A clock that is behind node 0's cannot shorten that.
    pub fn length(&self, now: Time) -> Duration {
        now.max(self.seen).since(self.began)
    }

    /// The verdict in one line.
    pub(crate) fn summary(&self) -> String {
        shortened(
            &self.sentences.join("; ").replace("\n  ", " "),
            LONGEST_SUMMARY,
        )
    }

    /// For an agent's log.
    pub(crate) fn announcement(&self) -> String {
        format!(
            "the job has made no progress for {}:\n{self}",
            format_span(self.length(self.seen))
        )
    }

    pub(crate) fn for_the_history(&self) -> LastStall {
        LastStall {
            began: self.began,
            seen: self.seen,
            has_cleared: false,
            verdict: self.summary(),
        }
    }

    pub(crate) fn to_json(&self, now: Time) -> Value {
        json!({
            "seconds": self.length(now).as_secs_f64(),
            "kind": self.kind,
            "verdict": self.summary(),
            "culprits": self.culprits,
            "culprit_count": self.culprit_count,
        })
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.sentences.join("\n"))?;
        let Some(Culprit { rank, place, .. }) = self
            .culprits
            .first()
            .filter(|_| self.kind == StallKind::Absent)
        else {
            return Ok(());
        };
        let frames = place
            .stack
            .iter()
            .take(FRAMES_SHOWN)
            .map(ToString::to_string);
        let title = format!("The stack of rank {rank}, the innermost call first");
        f.write_str(&section(&title, frames, place.stack.len() as u64))
    }
}

impl fmt::Display for LastStall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (began, length) = (self.began, format_span(self.seen.since(self.began)));
        match self.has_cleared {
            true => write!(f, "it stalled at {began} for {length}, and went on"),
            false => write!(f, "it stalled at {began} for {length} or more"),
        }?;
        write!(f, ": {}", escaped(&self.verdict))
    }
}
