//! Tells when a server lacks writes that a handle knows of, after a restart or a failover.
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
    /// The last write that was acknowledged to the handle itself.
    own: Position,
}

impl LastSeen {
    /// The write that `server` must have. A promoted replica need only have the handle's own, since
    /// others that it saw may not have been acknowledged, and are then sent again.
    pub(crate) fn required_of(&self, server: &ServerInfo) -> Position {
        let seen = self.0.lock();
        match server.was_never_replica && server.run_id != seen.reporter {
            true => seen.position.clone(),
            false => seen.own.clone(),
        }
    }

    pub(crate) fn record_own(&self, position: Position) {
        let own = &mut self.0.lock().own;
        // A later run goes on from the numbers that it inherited.
        if position.number > own.number {
            *own = position;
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
