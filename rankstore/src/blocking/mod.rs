//! [`Group`] and [`Membership`] for programs without an async runtime.

mod connection;
mod group;
mod membership;
mod runtime;

pub use group::Group;
pub use membership::{Generation, Membership};
