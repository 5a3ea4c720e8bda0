//! A training job, as a membership of its nodes' agents. Each generation of that is an *attempt*.
//!
//! | Part | For |
//! |---|---|
//! | [`Job`] | An agent: it joins attempts, and finishes or fails the job |
//! | [`JobReport`], [`job_states`], [`remove_job`] | An outsider: what the job's store says |
//! | [`Diagnosis`] | The same, with whom the workers are waiting for |
//!
//! This crate is public so that the command and the Python package can share it. It may change in any release.

mod diagnosis;
mod job;
mod policy;
mod render;
mod report;

pub use diagnosis::{Diagnosis, choose_job};
pub use job::Job;
pub use report::{EndingReport, JobReport, JobState, NodeReport, job_states, remove_job};
