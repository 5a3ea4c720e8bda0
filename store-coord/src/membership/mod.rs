//! An agreed list of living members, formed anew whenever one is lost.
//!
//! # The protocol
//!
//! **The record.** All that members must agree on is one small record, the [`Agreement`](agreement::Agreement).
//! It changes only by `compare_set`, so of two members who decide at once, one wins and the other reads the
//! result. It names the latest generation, that generation's ending if it has one, the watcher, and the
//! *round*: a random id that changes whenever a generation forms or ends.
//!
//! **Answers.** A member that wants a seat *answers* the round, with an entry in a [log](answers). An answer to
//! an earlier round counts for nothing, so a process that died before the round began is never seated. A member
//! also says there that it has finished, or that it withdraws.
//!
//! **Signs of life.** Each member holds a lease, or keeps changing a key. A member is *silent* for an observer
//! that has missed its signs for a `ttl`, during which the observer's own reads and signs got through. So an
//! outage of the store is no death. A member whose application knows that another's process has ended writes that
//! into the log, and the other then counts as silent at once.
//!
//! **The watcher.** One member is [elected](crate::parts::Election) to read all answers and all signs. The others
//! read only the record and the watcher's signs, so the cost grows with the members and not with their square.
//! Of a large membership, only some *deputies* read those signs often enough to replace the watcher at once.
//! The watcher [decides](machine::decision): it ends a generation that has lost a member, and forms the next once
//! enough have answered. To form one, it first writes the list of seats under a fresh id, and then puts that id
//! into the record. A list whose writer lost the `compare_set` is never read.
//!
//! ```text
//!                    watcher: enough have answered
//!      no generation ------------------------------> generation N runs
//!      runs; a round <------------------------------ (spares answer the round, and wait)
//!      is open         watcher: a member is silent, has withdrawn or has answered again
//!                      any member: it aborts, joins again or is dropped
//! ```
//!
//! **The fence.** A generation's keys are deleted once the next has formed, and a frozen member may not know
//! that yet. So each answer from a generation's store is [checked against the record](fence).
//!
//! **A store that loses writes.** Each member remembers the latest record that it has seen, and writes it back
//! if it finds an older one or none. It then writes its seat and its answer again. Nothing forms for two `ttl`s,
//! since members who know more may be on their way. A record that a newcomer made on an empty store is
//! *provisional* for as long, and gives way to one that a member remembers.
//!
//! **One holder of a rank.** A policy may ask for more than the fence: that a member can stop its work before
//! another gets its rank. A generation then forms only once each member of the last has answered, withdrawn or is
//! silent, by a look that began after that one ended, or else after `rejoin`. So a member that has found its
//! generation running, and has missed no sign of life since, [is safe](monitor) for a little longer.
//!
//! **The policy's state.** The record also carries what a policy remembers, so that this changes together with
//! the generations, and is restored with them. A member tells the policy things in a *statement*, which goes with its
//! answer. The watcher has the policy review those in each pass.
//!
//! **Closing.** A [`Policy`](policy::Policy) may close the membership with an outcome. A later member then
//! begins a new *run* under the same name.
//!
//! # The code
//!
//! The [`machine`] is one member's part in all this. It does no I/O and reads no clock: it is given answers and
//! the time, and says what to ask the store next, or how long to wait. One [`task`] drives it, and gives the
//! signs of life beside it. The application's [`handle`] talks to that task through a [`mailbox`].

mod agreement;
mod answers;
mod fence;
mod generation;
mod handle;
mod keys;
mod machine;
mod mailbox;
mod monitor;
mod outsider;
mod policy;
mod settings;
mod snapshot;
pub mod supervised;
mod task;
mod tidying;

pub use generation::Generation;
pub use handle::Membership;
