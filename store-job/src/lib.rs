//! A training job, as a membership of its nodes' agents. Each generation of that is an *attempt*.
//!
//! | Part | For |
//! |---|---|
//! | [`Job`] | An agent: it joins attempts, reports its workers' failures, and finishes or fails the job |
//! | [`Attempt`] | The same agent, while its workers run: whether to hold them, or to stop them for another attempt |
//! | [`list_jobs`], [`JobReport`], [`History`] | An outsider: what the job's store says |
//! | [`Diagnosis`], [`Stacks`] | The same, with what the agents say of their workers |
//! | [`Drain`], [`remove_job`] | An operator |
//!
//! This crate is public so that the command and the Python package can share it. It may change in any release.

mod attempt;
mod beacon;
mod cause;
mod diagnosis;
mod dial;
mod drain;
mod failure;
mod hang;
mod history;
mod hosts;
mod introduction;
mod job;
mod jobs;
mod journal;
mod line;
mod meeting;
mod policy;
mod render;
mod report;
mod run;
mod standing;
mod time;
mod voice;

pub use attempt::Attempt;
pub use cause::{Cause, CauseKind};
pub use diagnosis::{Diagnosis, choose_job};
pub use dial::{Dial, Dialled, Offer, Secret, dial_tcp};
pub use drain::Drain;
pub use failure::WorkerEnd;
pub use hang::simulation::HungJob;
pub use hang::{
    Frame, LastStall, Place, ProcessState, SlowRank, Stacks, Stall, StallLimits, Workers,
};
pub use history::{Entry, History};
pub use job::{Job, JobSettings, Verdicts};
pub use jobs::{JobState, JobSummary, list_jobs, no_such_job, only_job, remove_job};
pub use meeting::Meeting;
pub use render::{jobs_table, shown};
pub use report::{JobReport, NodeReport, NodeState};
pub use standing::Hold;
pub use time::{Time, format_span};
