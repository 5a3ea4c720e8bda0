//! The dashboard's page. The templates escape all text for HTML.

use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use store_core::text::{ListStyle, counted, format_ranks};
use store_job::{
    CauseKind, Entry, History, JobReport, JobSummary, NodeState, Time, format_span, shown,
};

use super::overview::Overview;

const JOBS_LISTED: usize = 500;
/// So many hosts of each state are named below the grid.
const HOSTS_NAMED: usize = 24;

pub fn render(overview: &Overview, now: Time) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "rankstore" }
                style { (PreEscaped(include_str!("page.css"))) }
                script src="refresh.js" defer {}
            }
            body {
                header #head {
                    h1 { "rankstore" }
                    span.faint { (overview.store) ", as of " (overview.read_at) }
                    a href="metrics" { "metrics" }
                }
                p #trouble .trouble role="alert" {
                    @if let Some(trouble) = &overview.trouble {
                        "The store cannot be read, so this may be out of date: " (trouble)
                    }
                }
                section #jobs { (jobs(overview, now)) }
                @for (index, report) in overview.reports.iter().enumerate() {
                    section id={ "job-" (index) } { (job(report, now)) }
                }
            }
        }
    };
    page.into_string()
}

fn time(time: Option<Time>) -> String {
    time.map_or_else(String::new, |time| time.to_string())
}

fn jobs(overview: &Overview, now: Time) -> Markup {
    let report_of =
        |job: &JobSummary| (overview.reports.iter()).position(|report| report.summary.id == job.id);
    html! {
        h2 { "Jobs" }
        @if overview.jobs.is_empty() {
            p { "This store has no torchrun job." }
        } @else {
            table {
                tr { @for title in ["Job", "State", "Attempts", "Restarts used", "Time lost", "Began", "Ended"] { th { (title) } } }
                @for job in overview.jobs.iter().take(JOBS_LISTED) {
                    tr {
                        td.text { a href=[report_of(job).map(|index| format!("#job-{index}"))] { (shown(&job.id)) } }
                        @let is_stalled = report_of(job).is_some_and(|index| overview.reports[index].stall.is_some());
                        @let state = if is_stalled { "stalled".into() } else { job.state.name() };
                        td { i class=(state) {} (state) }
                        td { (job.attempt) }
                        td { (job.restarts().0) @if let Some(most) = job.restarts().1 { " of " (most) } }
                        td { (format_span(job.time_lost(now))) }
                        td { (time(job.began())) }
                        td { (time(job.ended())) }
                    }
                }
            }
        }
        @if let more @ 1.. = overview.jobs.len().saturating_sub(JOBS_LISTED) {
            p.faint { "and " (more) " more, which `rankstore jobs` lists" }
        }
    }
}

fn job(report: &JobReport, now: Time) -> Markup {
    html! {
        h2.text { (shown(&report.summary.id)) }
        p.text { (report.headline()) }
        @if let Some(stall) = &report.stall {
            pre.verdict { (stall) }
        }
        @if report.summary.state.is_alive() {
            h3 { "Nodes" }
            (nodes(report))
        }
        @if !report.history.attempts().is_empty() {
            h3 { "Attempts" }
            (timeline(report, now))
            (attempts(&report.history))
        }
    }
}

fn nodes(report: &JobReport) -> Markup {
    let mut by_state = BTreeMap::<_, Vec<_>>::new();
    for (host, state) in report.agents() {
        by_state.entry(state).or_default().push(host);
    }
    let title = |index: usize, host, state: NodeState| {
        let ranks = report.nodes.get(index).and_then(|node| node.ranks);
        let ranks = ranks
            .map(|(first, last)| format_ranks(&[first.into()..=last.into()], ListStyle::Compact));
        Vec::from_iter([shown(host)].into_iter().chain(ranks).chain([state.name()])).join(", ")
    };
    let size = match report.agents().count() {
        ..=48 => "named",
        49..=1000 => "many",
        _ => "vast",
    };
    html! {
        div class={ "grid " (size) } {
            @for (index, (host, state)) in report.agents().enumerate() {
                i class=(state.name()) title=(title(index, host, state)) { @if size == "named" { (shown(host)) } }
            }
        }
        ul.legend {
            @for (state, hosts) in &by_state {
                li.text {
                    i class=(state.name()) {} (hosts.len()) " " (state.name())
                    @if *state != NodeState::Running && size != "named" {
                        span.faint {
                            ": " (Vec::from_iter(hosts.iter().take(HOSTS_NAMED).map(|host| shown(host))).join(", "))
                            @if let more @ 1.. = hosts.len().saturating_sub(HOSTS_NAMED) { " and " (more) " more" }
                        }
                    }
                }
            }
        }
    }
}

fn class_of(entry: &Entry) -> &'static str {
    let without_cause = if entry.ended.is_some() {
        "succeeded"
    } else {
        "running"
    };
    (entry.cause.as_ref()).map_or(without_cause, |cause| CauseKind::name(cause.kind))
}

/// The attempts of the latest launch that had any, to scale.
fn timeline(report: &JobReport, now: Time) -> Markup {
    let all = report.history.attempts();
    let shown = all
        .chunk_by(|one, next| one.launched == next.launched)
        .next_back()
        .unwrap_or_default();
    let (Some(first), Some(last)) = (shown.first(), shown.last()) else {
        return html! {};
    };
    let end = if report.summary.state.is_alive() {
        now
    } else {
        last.ended.unwrap_or(last.began)
    };
    let whole = end.since(first.began).as_secs_f64().max(0.001);
    let percent = |from, to: Time| (100.0 * to.since(from).as_secs_f64() / whole).min(100.0);
    html! {
        div.timeline {
            @for entry in shown {
                @let (left, width) = (percent(first.began, entry.began), percent(entry.began, entry.ended.unwrap_or(end)));
                b class=(class_of(entry)) style=(format!("left:{left:.2}%;width:{width:.2}%"))
                    title={ "attempt " (entry.attempt) ", " (report.history.describe_end(entry)) } { (entry.attempt) }
            }
        }
        div.axis.faint { span { (first.began) } span { (end) } }
    }
}

fn attempts(history: &History) -> Markup {
    html! {
        table {
            tr { @for title in ["Attempt", "Began", "Ran for", "Size", "Cause"] { th { (title) } } }
            @for entry in history.attempts().iter().rev() {
                tr {
                    td { (entry.attempt) }
                    td { (entry.began) }
                    td { @if let Some(ended) = entry.ended { (format_span(ended.since(entry.began))) } }
                    td { (counted(entry.nodes.into(), "node")) }
                    td.text { i class=(class_of(entry)) {} (history.describe_end(entry)) }
                }
            }
        }
    }
}
