//! What every member does in the background: it follows the record, answers rounds and watches the watcher.

mod acting;
mod departure;
mod following;
mod key_wait;
mod running;
mod state;

pub(super) use state::Task;
