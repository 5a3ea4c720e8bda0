//! Recipes for coordinating processes, which work on any [`Store`](store_core::Store).
//!
//! - [`Membership`]: names a process that dies, and replaces it.
//! - [`Group`]: barrier, broadcast and gather among ranks, with timeouts that name the absent.
//! - [`FanIn`]: the rounds of a parameter server.
//! - [`Ledger`]: hands out work, and resumes from a [`Checkpoint`].

mod chunked;
mod deadlines;
mod encoding;
mod errors;
mod fan_in;
mod group;
mod keys;
mod ledger;
mod membership;
mod parts;
mod ranges;

pub use fan_in::{Contributions, Delivery, FanIn, RoundResult};
pub use group::{Group, Member};
pub use ledger::{Checkpoint, Ledger, LedgerOptions};
#[doc(hidden)]
pub use membership::supervised;
pub use membership::{Generation, Membership};
