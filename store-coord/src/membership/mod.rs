//! An agreed list of living members, formed anew whenever one is lost.
//!
//! All that members must agree on is one small [`record`], which changes only by `compare_set`. It has a
//! random id, the *round*, which those who want to join answer in a [`log`]. One elected member, the
//! [`watcher`], reads the answers and everyone's signs of life, and forms and ends generations. Each
//! member runs a [`task`], and the application holds a [`handle`] on that.

mod fence;
mod formation;
mod generation;
mod handle;
mod job;
mod keys;
mod log;
mod record;
mod report;
mod settings;
mod state;
mod task;
mod tidying;
mod watcher;

pub use generation::Generation;
pub use handle::Membership;
pub use job::Job;
pub use record::Outcome;
pub use report::{JobReport, JobState, NodeReport, job_states, remove_job};
