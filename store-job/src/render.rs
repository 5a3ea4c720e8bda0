//! Jobs as text for a terminal. A job's status is one screen, however large the job is.

use std::fmt;

use store_core::text::{ListStyle, counted, escaped, format_ranks, runs, section, shortened};

use crate::cause::CauseKind;
use crate::diagnosis::Diagnosis;
use crate::hang::exchange::Roster;
use crate::history::{Entry, History};
use crate::jobs::{JobState, JobSummary};
use crate::report::{JobReport, NodeReport, NodeState};
use crate::time::{Time, format_span};

const NODES_SHOWN: usize = 8;
const HOSTS_NAMED: usize = 8;
const ENDINGS_SHOWN: usize = 4;
const SLOW_RANKS_SHOWN: usize = 3;
const WAITS_SHOWN: usize = 2;
const LONGEST_NAME: usize = 256;

/// A job's id or a host's name, as text that is short and can steer no terminal.
pub fn shown(name: &str) -> String {
    escaped(&shortened(name, LONGEST_NAME))
}

/// What follows a complaint that too few nodes have come.
pub(crate) fn mention_drained(hosts: &[String]) -> String {
    match some_of(hosts.iter().map(|host| shown(host)), hosts.len()) {
        _ if hosts.is_empty() => String::new(),
        hosts => format!("; the job keeps off {hosts} until `rankstore undrain`"),
    }
}

/// The rows, with their columns lined up.
fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    let lines = rows.iter().map(|row| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"));
        Vec::from_iter(cells).join("  ").trim_end().to_owned()
    });
    Vec::from_iter(lines).join("\n")
}

/// One line for each job.
pub fn jobs_table(jobs: &[JobSummary]) -> String {
    let rows = jobs.iter().map(|job| {
        let time =
            |word, time: Option<_>| time.map_or_else(String::new, |time| format!("{word} {time}"));
        [
            format!("{:9}", job.state.name()),
            shown(&job.id),
            counted(job.attempt, "attempt"),
            time("began", job.began()),
            time("ended", job.ended()),
        ]
    });
    table(&Vec::from_iter(rows))
}

impl History {
    /// How one of its attempts ended, for people to read.
    pub fn describe_end(&self, entry: &Entry) -> String {
        let end = match (&entry.cause, entry.ended) {
            (Some(cause), _) => format!("{}: {}", cause.kind.name(), escaped(&cause.to_string())),
            (None, Some(_)) => "succeeded".into(),
            (None, None) if self.is_abandoned => "unknown: no agent was left to say".into(),
            (None, None) => "no end so far".into(),
        };
        let is_told = (entry.cause.as_ref()).is_some_and(|cause| cause.kind == CauseKind::Stalled);
        match entry.stall.as_ref().filter(|_| !is_told) {
            Some(stall) => format!("{end}; {stall}"),
            None => end,
        }
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.attempts().iter().map(|entry| {
            let ended = entry.ended.map_or("-".into(), |ended| ended.to_string());
            [
                entry.attempt.to_string(),
                entry.began.to_string(),
                ended,
                entry.nodes.to_string(),
                self.describe_end(entry),
            ]
        });
        let titles = ["attempt", "began", "ended", "nodes", "cause"].map(str::to_owned);
        f.write_str(&table(&Vec::from_iter([titles].into_iter().chain(rows))))
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&job(self))
    }
}

fn job(job: &Diagnosis) -> String {
    let report = &job.report;
    let mut text = format!("job {}: {}", shown(&report.summary.id), report.headline());
    if let Some(stall) = &report.stall {
        text += &format!("\n\n{stall}");
    } else if !job.awaited.is_empty() {
        text += &format!("\n\nwaiting for {}", awaited_ranks(job));
    }
    let roster = Roster::of(report);
    let slow = job.slow.iter().take(SLOW_RANKS_SHOWN).map(|slow| {
        format!(
            "rank {} ({}): {:.1} ms after its peers in each collective, which is {:.0}% of the time",
            slow.rank,
            shown(roster.host_of(slow.rank)),
            1e3 * slow.seconds_per_call,
            1e2 * slow.share
        )
    });
    text += &section(
        "Slow ranks, which steadily come last",
        slow,
        job.slow.len() as u64,
    );
    // The nodes that need a look come first.
    let mut nodes = Vec::from_iter(&report.nodes);
    nodes.sort_by_key(|node| (node.state, !is_awaited(job, node)));
    nodes.truncate(NODES_SHOWN);
    nodes.sort_by_key(|node| node.node);
    let title = format!("Nodes of attempt {}", report.summary.attempt);
    text += &section(
        &title,
        nodes.into_iter().map(|one| node(report, one)),
        report.nodes.len() as u64,
    );
    let unseated = Vec::from_iter(report.agents().skip(report.nodes.len()));
    let in_state = |wanted| {
        Vec::from_iter(
            unseated
                .iter()
                .filter(|(_, state)| *state == wanted)
                .map(|(host, _)| *host),
        )
    };
    for (title, hosts) in [
        ("Nodes that have come", in_state(NodeState::Ready)),
        ("Spares", in_state(NodeState::Spare)),
        (
            "Bad hosts, which are a last resort",
            store_core::backend::borrowed(&report.bad_hosts),
        ),
        (
            "Drained hosts",
            store_core::backend::borrowed(&report.drained),
        ),
    ] {
        if !hosts.is_empty() {
            text += &format!(
                "\n\n{title}\n  {}",
                some_of(hosts.iter().map(|host| shown(host)), hosts.len())
            );
        }
    }
    let mut endings = report.endings();
    let likely = report
        .summary
        .run
        .likely_entry()
        .filter(|_| report.summary.state.is_alive());
    endings.extend(likely.and_then(|entry| {
        Some((
            entry.attempt,
            format!("as far as is known, {}", entry.cause?),
        ))
    }));
    let endings = endings.iter().rev().take(ENDINGS_SHOWN).rev();
    let endings = endings.map(|(attempt, cause)| format!("{attempt}: {}", escaped(cause)));
    text += &section("Attempts that have ended", endings, 0);
    let server = escaped(report.server.as_deref().unwrap_or_default());
    match &job.workers {
        Some(Ok(status)) => {
            let (joined, size) = (status.ranks_joined, report.world_size());
            text += &format!(
                "\n\nWorkers meet at {server}, where {joined} of {size} have connected and {} wait.",
                status.waiting_clients
            );
            text += &status.describe_waits(WAITS_SHOWN);
        }
        Some(Err(error)) => {
            text += &format!("\n\nWorkers meet at {server}, which gives no status: {error}")
        }
        None => {}
    }
    text
}

impl JobReport {
    /// The job's state in one line, which can steer no terminal.
    pub fn headline(&self) -> String {
        let JobSummary { state, attempt, .. } = self.summary;
        let name = match &self.stall {
            Some(stall) => format!("stalled for {}", format_span(stall.length(Time::now()))),
            None => state.name(),
        };
        let restarts = match self.summary.restarts() {
            (used @ 1.., Some(most)) => {
                format!(", with {used} of {} used", counted(most.into(), "restart"))
            }
            _ => String::new(),
        };
        match (state, &self.summary.failure, self.waiting_for()) {
            (JobState::Running, ..) => format!(
                "{name}, attempt {attempt}, on {}{restarts}",
                counted(self.nodes.len() as u64, "node")
            ),
            (JobState::Abandoned, ..) => format!("{name}; no agent is left"),
            (_, Some(failure), _) => format!("{name}: {}", escaped(failure)),
            (_, _, Some(awaited)) => format!("{name}; waiting for {awaited}"),
            (_, None, None) => name,
        }
    }

    /// What the attempt that is forming waits for, and why.
    pub(crate) fn waiting_for(&self) -> Option<String> {
        if self.summary.state != JobState::Forming {
            return None;
        }
        let mut awaited = Vec::new();
        for (state, one, several) in [
            (
                NodeState::Stopping,
                "to stop its workers",
                "to stop their workers",
            ),
            (
                NodeState::Silent,
                "to give a sign of life or be written off",
                "to give signs of life or be written off",
            ),
        ] {
            let nodes = Vec::from_iter(self.nodes.iter().filter(|node| node.state == state));
            if !nodes.is_empty() {
                let names = nodes
                    .iter()
                    .map(|node| format!("node {} ({})", node.node, shown(&node.host)));
                let what = if nodes.len() == 1 { one } else { several };
                awaited.push(format!("{} {what}", some_of(names, nodes.len())));
            }
        }
        let come = self
            .waiting
            .iter()
            .filter(|host| !self.drained.contains(host))
            .count() as u64;
        let (min, max) = (u64::from(self.min_nodes), u64::from(self.max_nodes));
        Some(match awaited.is_empty() {
            false => awaited.join(", and for "),
            true if come < min => format!(
                "{}: {come} of at least {min} nodes have come{}",
                counted(min - come, "more node"),
                mention_drained(&self.drained)
            ),
            true if come < max && self.nodes.iter().all(|node| node.state != NodeState::Ready) => {
                format!(
                    "more nodes, until none has come for last_call_timeout: {come} of at most {max} have come"
                )
            }
            true => "the agents to agree on the ranks, since enough have come".into(),
        })
    }
}

fn is_awaited(job: &Diagnosis, node: &NodeReport) -> bool {
    let mut culprits = job.report.stall.iter().flat_map(|stall| &stall.culprits);
    node.ranks.is_some_and(|(first, last)| {
        culprits.any(|culprit| (first..=last).contains(&culprit.rank))
            || (first <= last && job.awaited.range(first..=last).next().is_some())
    })
}

/// As in `rank 1 (node-a), ranks 8-15 (node-b)`.
fn awaited_ranks(job: &Diagnosis) -> String {
    let of_nodes = job.report.nodes.iter().filter(|node| is_awaited(job, node));
    let named = Vec::from_iter(of_nodes.flat_map(|node| {
        let own = (node.ranks.iter()).flat_map(|(first, last)| job.awaited.range(first..=last));
        let own = runs(own.map(|rank| u64::from(*rank))).into_iter();
        own.map(|run| {
            format!(
                "{} ({})",
                format_ranks(&[run], ListStyle::Compact),
                shown(&node.host)
            )
        })
    }));
    let count = named.len();
    some_of(named.into_iter(), count)
}

pub(crate) fn some_of(items: impl Iterator<Item = String>, count: usize) -> String {
    let text = Vec::from_iter(items.take(HOSTS_NAMED)).join(", ");
    match count.saturating_sub(HOSTS_NAMED) {
        0 => text,
        more => format!("{text} and {more} more"),
    }
}

fn node(report: &JobReport, node: &NodeReport) -> String {
    let seconds = report.sign_of_life_seconds.ceil();
    let life = match node.state {
        NodeState::Finished => "has finished".into(),
        NodeState::Stopping => "is stopping its workers".into(),
        NodeState::Ready => "is ready for the next attempt".into(),
        NodeState::Gone => "has gone".into(),
        NodeState::Silent => format!("NO sign of life for {seconds}s or more"),
        _ => format!("a sign of life within {seconds}s"),
    };
    let ranks = node.ranks.map_or("no ranks yet".into(), |(first, last)| {
        format_ranks(&[first.into()..=last.into()], ListStyle::Compact)
    });
    format!("{}  {}: {ranks}, {life}", node.node, shown(&node.host))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its sizes are 2 to 12,500, and its nodes are in these `states`.
    fn report(
        state: JobState,
        states: impl IntoIterator<Item = NodeState>,
        spares: usize,
    ) -> JobReport {
        let nodes = (0..).zip(states).map(|(node, state)| NodeReport {
            node,
            host: format!("host-{node}"),
            ranks: Some((8 * node, 8 * node + 7)),
            state,
            is_alive: state != NodeState::Silent,
            has_finished: false,
        });
        let (nodes, newcomers) = (Vec::from_iter(nodes), vec!["spare".to_owned(); spares]);
        let ready = nodes.iter().filter(|node| node.state == NodeState::Ready);
        JobReport {
            summary: JobSummary {
                id: "large".into(),
                state,
                failure: None,
                attempt: 1,
                run: Default::default(),
            },
            min_nodes: 2,
            max_nodes: 12_500,
            server: None,
            offer: None,
            stall: None,
            waiting: ready
                .map(|node| node.host.clone())
                .chain(newcomers.clone())
                .collect(),
            nodes,
            newcomers,
            drained: Vec::new(),
            bad_hosts: Vec::new(),
            history: History::default(),
            sign_of_life_seconds: 7.0,
        }
    }

    #[test]
    #[rustfmt::skip]
    fn an_attempt_that_forms_says_whom_it_waits_for() {
        use NodeState::*;
        for (states, spares, expected) in [
            (&[Ready, Stopping][..], 2, "node 1 (host-1) to stop its workers"),
            (&[Silent, Stopping, Stopping], 0, "node 1 (host-1), node 2 (host-2) to stop their workers, and for node 0 (host-0) to give"),
            (&[Ready, Gone], 0, "1 more node: 1 of at least 2 nodes have come"),
            (&[], 3, "more nodes, until none has come for last_call_timeout"),
            (&[Ready, Gone], 1, "the agents to agree"),
        ] {
            let awaited = report(JobState::Forming, states.to_vec(), spares).waiting_for().unwrap();
            assert!(awaited.starts_with(expected), "{awaited}");
        }
    }

    #[test]
    fn twelve_thousand_nodes_fit_a_screen_and_the_odd_ones_are_on_it() {
        let states = (0..12_500).map(|node| {
            if node == 9000 {
                NodeState::Silent
            } else {
                NodeState::Running
            }
        });
        let report = report(JobState::Running, states, 500);
        let text = job(&Diagnosis {
            report,
            awaited: (801..50_000).step_by(2).collect(),
            slow: Vec::new(),
            workers: None,
        });
        assert!(text.lines().count() < 25 && text.len() < 1500, "{text}");
        assert!(
            text.contains("waiting for rank 801 (host-100), rank 803"),
            "{text}"
        );
        assert!(
            text.contains("9000  host-9000: ranks 72000-72007, NO sign of life"),
            "{text}"
        );
    }
}
