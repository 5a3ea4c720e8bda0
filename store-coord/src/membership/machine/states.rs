//! The states of a member's machine, and the steps of a pass.

use store_core::Result;

use super::io::Departure;
use crate::membership::agreement::{Agreement, Formed, Seat};
use crate::membership::answers::Entry;
use crate::membership::keys::ListKeys;
use crate::parts::Record;

/// Where a member stands. Beside that, it may be the watcher while it is `Waiting` or `Seated`.
#[derive(Clone)]
pub(super) enum State {
    /// It has found no record yet in which it can take part.
    Entering,
    /// It is in no generation that runs: it is a spare, or none has formed.
    Waiting,
    /// It is in the generation that runs.
    Seated,
    /// It is telling the others that it goes.
    Departing(Departure),
    /// It has gone or failed, gives no more signs of life, and is deleting its keys.
    Tidying {
        result: Result<()>,
        /// The prefix that goes once the pause is over.
        last_prefix: Option<String>,
    },
    Stopped(Result<()>),
}

/// What an open request is for, and so which stage goes on with its response.
pub(super) enum Step {
    /// Reading the record, or writing a whole one.
    Record,
    /// Changing the record, which was `before`. The change is this member's if the round is then `round`.
    Change {
        before: Box<Agreement>,
        round: String,
    },
    /// Looking whether the watcher of a record with other terms is alive.
    RivalsWatcher(Box<Record<Agreement>>),
    /// Looking for this member in a new list.
    OwnRank(Formed),
    OwnSeat,
    /// Looking whether this member's entry is still in the log.
    OwnEntry(Entry),
    EntryNumber(Entry),
    Entry(String, Entry),
    WatchersSigns,
    /// One of the watcher's own reads.
    Watching,
    /// Writing the seats of a generation, which this record then begins.
    List(Box<Agreement>),
    /// Counting this member as having left its generation.
    CountLeft,
    /// Reading the record once more, after so many members have left.
    LastRecord {
        left: u64,
    },
    /// Deleting the keys of this member's own, earlier generation. It is repeated if a departure cuts it short.
    Sweep,
    /// A request whose failure matters to nobody.
    Cleanup,
}

/// This member's place in the latest generation that it was in.
pub(super) struct OwnSeat {
    pub(super) number: u64,
    pub(super) rank: u32,
    pub(super) size: u32,
    pub(super) list: ListKeys,
    pub(super) seat: Seat,
    /// Whether the store has the seat as it is here.
    pub(super) is_stored: bool,
    /// Whether this member has deleted the generation's keys itself.
    pub(super) is_swept: bool,
}
