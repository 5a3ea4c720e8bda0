//! The jobs' figures, for Prometheus.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use store_job::{CauseKind, JobReport, JobState, JobSummary, NodeState, Time, shown};
use store_tcp::http::Metrics;

use super::overview::Overview;

/// Two ids that are shown alike must still be two series. The label is not `job`, which is Prometheus's own.
fn label(job: &JobSummary) -> String {
    match shown(&job.id) {
        id if id == job.id => id,
        id => format!(
            "{id}#{:08x}",
            BuildHasherDefault::<DefaultHasher>::new().hash_one(&job.id) as u32
        ),
    }
}

fn count(report: &JobReport, wanted: NodeState) -> usize {
    report
        .agents()
        .filter(|(_, state)| *state == wanted)
        .count()
}

pub fn of(overview: &Overview, now: Time) -> Metrics {
    let (mut metrics, is_up) = (Metrics::default(), overview.trouble.is_none());
    (metrics.family("dashboard_store_up", "Whether the store could be read"))
        .sample(&[], u8::from(is_up));
    // Old figures would pass for new ones.
    if !is_up {
        return metrics;
    }
    let jobs = Vec::from_iter(overview.jobs.iter().map(|job| (label(job), job)));
    let living = overview
        .reports
        .iter()
        .filter(|report| report.summary.state.is_alive());
    let living = Vec::from_iter(living.map(|report| (label(&report.summary), report)));

    metrics.family("job_state", "1 for the state that the job is in");
    for (id, job) in &jobs {
        for state in JobState::ALL {
            metrics.sample(
                &[("job_id", id), ("state", &state.name())],
                u8::from(job.state == state),
            );
        }
    }
    metrics.family("job_attempts_total", "Attempts that have ended, by cause");
    for (id, job) in &jobs {
        for kind in CauseKind::ALL {
            metrics.sample(
                &[("job_id", id), ("cause", kind.name())],
                job.attempts_ended_by(kind),
            );
        }
    }
    let mut of_jobs = |name, help, figure: &dyn Fn(&JobSummary) -> Option<f64>| {
        metrics.family(name, help);
        for (id, job) in &jobs {
            figure(job)
                .into_iter()
                .for_each(|figure| metrics.sample(&[("job_id", id)], figure));
        }
    };
    of_jobs("job_attempt", "The number of the latest attempt", &|job| {
        Some(job.attempt as f64)
    });
    of_jobs(
        "job_restarts_left",
        "How many more failures of workers the job outlasts",
        &|job| {
            let (used, most) = job.restarts();
            Some(most?.saturating_sub(used).into())
        },
    );
    of_jobs(
        "job_lost_seconds_total",
        "Time from each attempt's end, or a lost node's last sign of life, to the next attempt",
        &|job| Some(job.time_lost(now).as_secs_f64()),
    );
    of_jobs(
        "job_end_time_seconds",
        "When the job ended, since 1970",
        &|job| Some(job.ended()?.since(Time(0)).as_secs_f64()),
    );

    metrics.family(
        "job_nodes",
        "Nodes of the latest attempt, and agents without a seat, by state",
    );
    for (id, report) in &living {
        for state in NodeState::ALL
            .into_iter()
            .filter(|state| *state != NodeState::Spare)
        {
            metrics.sample(
                &[("job_id", id), ("state", &state.name())],
                count(report, state),
            );
        }
    }
    metrics.family(
        "job_stalled_seconds",
        "For how long ranks have waited without progress, or 0",
    );
    for (id, report) in &living {
        let length = report.stall.as_ref().map(|stall| stall.length(now));
        metrics.sample(&[("job_id", id)], length.unwrap_or_default().as_secs_f64());
    }
    metrics.family("job_spares", "Agents without a seat that would take one");
    for (id, report) in &living {
        metrics.sample(&[("job_id", id)], count(report, NodeState::Spare));
    }
    metrics
}
