use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize};

use parking_lot::Mutex;
use store_core::{Bytes, Error, Store};
use tokio::sync::Semaphore;

use super::batcher::Batcher;
use super::fetches::Fetches;
use super::request::{Asker, Outcome, Read};
use super::takers::Lines;
use super::tickets::Tickets;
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
    /// By the number of their batch.
    pub(super) sets: Batcher<usize, Vec<(String, Bytes)>, ()>,
    /// Of all that were merged so far. It gives each its batch.
    pub(super) weight_of_sets: AtomicUsize,
    /// For each kind of asker.
    pub(super) waits: [Arc<SharedWaits>; 3],
    /// Those who have arrived at a barrier share one poll of its count.
    pub(super) barriers: Arc<SharedWaits>,
    pub(super) polls: Semaphore,
    pub(super) lines: Arc<Lines>,
    pub(super) tickets: Tickets,
    pub(in crate::server) fetches: Fetches,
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
