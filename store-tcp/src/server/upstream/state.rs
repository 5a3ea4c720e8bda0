use std::sync::Arc;
use std::sync::atomic::AtomicI64;

use parking_lot::Mutex;
use store_core::{Bytes, Error, Store};
use tokio::sync::Semaphore;

use super::batcher::Batcher;
use super::request::{Asker, Outcome, Read};
use super::takers::Lines;
use crate::client::ServerCalls;
use crate::protocol::Hello;
use crate::shared_waits::SharedWaits;

pub(in crate::server) struct Upstream {
    pub(super) store: Arc<dyn Store>,
    /// If it is a `tcp://` server, and this one so a relay.
    pub(super) root: Option<Arc<dyn ServerCalls>>,
    /// What this server can do in front of it.
    pub(in crate::server) hello: Hello,
    pub(super) reads: Batcher<(Read, Asker, Arc<[String]>), (), Outcome>,
    pub(super) adds: Batcher<String, i64, i64>,
    pub(super) sets: Batcher<(), Vec<(String, Bytes)>, ()>,
    /// For each kind of asker.
    pub(super) waits: [Arc<SharedWaits>; 3],
    pub(super) lines: Arc<Lines>,
    /// Nobody knows how large a value is until it has come, so only so many are asked for at once.
    pub(super) fetches: Semaphore,
    /// As of the last probe, or the last join through this server.
    pub(in crate::server) ranks_joined: AtomicI64,
    pub(super) health: Mutex<Health>,
}

#[derive(Clone)]
pub(super) enum Health {
    Up,
    /// Requests are held.
    Away(Error),
    /// Clients are dropped.
    Lost(Error),
}

impl Upstream {
    pub(in crate::server) fn handle(&self) -> Arc<dyn Store> {
        Arc::clone(&self.store)
    }
}
