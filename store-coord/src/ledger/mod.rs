//! A claim advances a cursor over the unfinished items. A completion is appended to a log, which is
//! folded into a summary now and then. Neither makes workers retry against each other.
//!
//! With a ttl, each worker also records what it holds. Once the cursor has passed all items, a watcher
//! puts the items that are neither finished nor held in front of it again. That one rule covers a death, a
//! claim that failed, and items that were given back.

mod checkpoint;
mod claims;
mod finishes;
mod handle;
mod holdings;
mod journal;
mod keys;
mod recovery;
mod run;
mod sequence;
mod state;
mod task;
mod watcher;
mod worker;

pub use checkpoint::Checkpoint;
pub use handle::{Ledger, LedgerOptions};
