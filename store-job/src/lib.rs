//! A training job, as a membership of its nodes' agents. Each generation of that is an *attempt*.
//!
//! | Part | For |
//! |---|---|
//! | [`Job`] | An agent: it joins attempts, and finishes or fails the job |
//! | [`Attempt`] | The same agent, while its workers run: whether to hold them, or to stop them for another attempt |
//! | [`JobReport`], [`job_states`], [`remove_job`] | An outsider: what the job's store says |
//! | [`Diagnosis`] | The same, with whom the workers are waiting for |
//!
//! This crate is public so that the command and the Python package can share it. It may change in any release.

mod attempt;
mod diagnosis;
mod dial;
mod job;
mod line;
mod meeting;
mod policy;
mod render;
mod report;
mod standing;

pub use attempt::Attempt;
pub use diagnosis::{Diagnosis, choose_job};
pub use dial::{Dial, Dialled, Offer, dial_tcp};
pub use job::{Job, JobSettings};
pub use meeting::Meeting;
pub use report::{EndingReport, JobReport, JobState, NodeReport, job_states, remove_job};
pub use standing::Hold;
