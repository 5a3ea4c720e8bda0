//! Recipes for coordinating processes, which work on any [`Store`](store_core::Store).
//!
//! - [`Group`]: barrier, broadcast and gather among ranks, with timeouts that name the absent.
//! - [`FanIn`]: the rounds of a parameter server.
//! - [`Ledger`]: hands out work, and resumes from a [`Checkpoint`].

mod fan_in;
mod group;
mod ledger;
mod ranges;
mod records;

pub use fan_in::{Contributions, Delivery, FanIn, RoundResult};
pub use group::{Group, Member};
pub use ledger::{Checkpoint, Ledger};

/// What the command needs. It is no part of the API, and changes in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::group::farewell::{leave, leave_last};
}
