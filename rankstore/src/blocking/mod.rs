//! [`Group`] and [`Membership`] for programs without an async runtime.

mod group;
mod membership;
mod runtime;
mod store_runtime;

pub use group::Group;
pub use membership::{Generation, Membership};
