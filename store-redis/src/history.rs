//! Tells when a server was restarted without writes that a handle knows of.
//!
//! The script numbers a shard's writes, and keeps the last number under the id of each run of a
//! server. Later runs cannot raise that, so new writes do not hide a loss.

use parking_lot::Mutex;

use crate::server_info::ServerInfo;

/// A write: the run of a server that took it, and its number. The default comes before all.
#[derive(Clone, Default)]
pub(crate) struct Position {
    pub(crate) run_id: String,
    pub(crate) number: u64,
}

/// The newest write to one shard that a handle knows of.
#[derive(Default)]
pub(crate) struct LastSeen(Mutex<Observation>);

#[derive(Default)]
struct Observation {
    position: Position,
    /// The run of the server that reported it.
    reporter: String,
}

impl LastSeen {
    /// The write that `server` must have. None is asked of a promoted replica, since handles carry
    /// on through a failover.
    pub(crate) fn required_of(&self, server: &ServerInfo) -> Position {
        let seen = self.0.lock();
        match server.was_never_replica && server.run_id != seen.reporter {
            true => seen.position.clone(),
            false => Position::default(),
        }
    }

    pub(crate) fn record(&self, server: &ServerInfo, position: Position) {
        let mut seen = self.0.lock();
        if seen.reporter != server.run_id {
            seen.reporter.clone_from(&server.run_id);
            seen.position = position;
        } else if position.number > seen.position.number {
            seen.position = position;
        }
    }
}
