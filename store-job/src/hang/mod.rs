//! Finds the ranks that a job hangs on, and those that slow it down.
//!
//! Each agent's [`watch`] counts its workers' collectives, and says nothing while they move. If one has long been
//! waiting, it raises the alarm. Node 0's [`judge`] then asks all agents for a [`snapshot`] over the [`exchange`],
//! and [`finding`] follows who waits for whom. Only then are stacks read, and only of the ranks that it has named.

mod case;
pub(crate) mod deadlock;
pub(crate) mod exchange;
mod finding;
pub(crate) mod judge;
mod limits;
mod members;
mod observer;
pub(crate) mod pace;
pub(crate) mod place;
mod probe;
mod recorder;
pub(crate) mod simulation;
pub(crate) mod snapshot;
mod split;
pub(crate) mod stacks;
pub(crate) mod stall;
pub(crate) mod waits;
pub(crate) mod watch;

pub use limits::StallLimits;
pub use pace::SlowRank;
pub use place::{Frame, Place, ProcessState};
pub use probe::Workers;
pub use stacks::Stacks;
pub use stall::{LastStall, Stall};

#[cfg(test)]
mod tests;
