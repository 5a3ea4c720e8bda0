//! Ranks form a group by filling the slots of a roster (`join`). Each call then has slots of its own,
//! from which rank 0 publishes the result (`call`).

mod call;
mod handle;
mod join;
mod launcher;
mod member;
mod rank;
mod rendezvous;
mod roster;
mod waiting;

pub use handle::Group;
pub use member::Member;
