//! A torchrun job, as one screen of text however large it is.

use std::fmt;

use store_core::text::{ListStyle, counted, escaped, format_ranks, runs, section};

use crate::diagnosis::Diagnosis;
use crate::report::{JobReport, JobState, NodeReport};

const NODES_SHOWN: usize = 8;
const HOSTS_NAMED: usize = 8;
const ENDINGS_SHOWN: usize = 4;
const WAITS_SHOWN: usize = 2;

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&job(self))
    }
}

fn job(job: &Diagnosis) -> String {
    let report = &job.report;
    let mut text = format!("job {}: {}", escaped(&report.id), headline(report));
    if !job.awaited.is_empty() {
        text += &format!("\n\nwaiting for {}", awaited_ranks(job));
    }
    // The nodes that need a look come first.
    let mut nodes = Vec::from_iter(&report.nodes);
    nodes.sort_by_key(|node| (node.is_alive || node.has_finished, !is_awaited(job, node)));
    nodes.truncate(NODES_SHOWN);
    nodes.sort_by_key(|node| node.node);
    let title = format!("Nodes of attempt {}", report.attempt);
    text += &section(
        &title,
        nodes.into_iter().map(|shown| node(report, shown)),
        report.nodes.len() as u64,
    );
    if !report.waiting.is_empty() {
        let title = if report.state == JobState::Running {
            "Spares"
        } else {
            "Nodes that have come"
        };
        let hosts = report.waiting.iter().map(|host| escaped(host));
        text += &format!("\n\n{title}\n  {}", some_of(hosts, report.waiting.len()));
    }
    let endings = report.endings.iter().rev().take(ENDINGS_SHOWN).rev();
    let endings = endings.map(|ending| format!("{}: {}", ending.attempt, escaped(&ending.cause)));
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

fn headline(report: &JobReport) -> String {
    let (state, nodes) = (report.state.name(), report.nodes.len() as u64);
    match (report.state, &report.failure) {
        (JobState::Running, _) => format!(
            "{state}, attempt {}, on {}",
            report.attempt,
            counted(nodes, "node")
        ),
        (JobState::Forming, _) => format!(
            "{state}; {} of at least {} nodes have come",
            report.waiting.len(),
            report.min_nodes
        ),
        (JobState::Abandoned, _) => format!("{state}; no agent is left"),
        (_, Some(failure)) => format!("{state}: {}", escaped(failure)),
        (_, None) => state,
    }
}

fn is_awaited(job: &Diagnosis, node: &NodeReport) -> bool {
    node.ranks.is_some_and(|(first, last)| {
        first <= last && job.awaited.range(first..=last).next().is_some()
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
                escaped(&node.host)
            )
        })
    }));
    let count = named.len();
    some_of(named.into_iter(), count)
}

fn some_of(items: impl Iterator<Item = String>, count: usize) -> String {
    let text = Vec::from_iter(items.take(HOSTS_NAMED)).join(", ");
    match count.saturating_sub(HOSTS_NAMED) {
        0 => text,
        more => format!("{text} and {more} more"),
    }
}

fn node(report: &JobReport, node: &NodeReport) -> String {
    let seconds = report.sign_of_life_seconds.ceil();
    let life = match (node.has_finished, node.is_alive) {
        (true, _) => "has finished".into(),
        (false, true) => format!("a sign of life within {seconds}s"),
        (false, false) => format!("NO sign of life for {seconds}s or more"),
    };
    let ranks = node.ranks.map_or("no ranks yet".into(), |(first, last)| {
        format_ranks(&[first.into()..=last.into()], ListStyle::Compact)
    });
    format!("{}  {}: {ranks}, {life}", node.node, escaped(&node.host))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twelve_thousand_nodes_fit_a_screen_and_the_odd_ones_are_on_it() {
        let nodes = (0..12_500).map(|node| NodeReport {
            node,
            host: format!("host-{node}"),
            ranks: Some((8 * node, 8 * node + 7)),
            is_alive: node != 9000,
            has_finished: false,
        });
        let report = JobReport {
            id: "large".into(),
            state: JobState::Running,
            failure: None,
            attempt: 1,
            min_nodes: 1,
            max_nodes: 12_500,
            server: None,
            nodes: nodes.collect(),
            waiting: vec!["spare".into(); 500],
            endings: Vec::new(),
            sign_of_life_seconds: 7.0,
        };
        let text = job(&Diagnosis {
            report,
            awaited: (801..50_000).step_by(2).collect(),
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
