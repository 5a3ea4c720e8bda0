//! Knows which server has each shard, and keeps one connection to each.
//!
//! The `redis` crate's cluster and Sentinel clients are not used. They do not tell when a subscription had a
//! gap, or whether a failed command was ever sent.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::backend::Cached;
use store_core::{Endpoint, ErrorKind, Result};

use crate::connection::RedisConnection;
use crate::discovery::{Discovery, ShardMap};
use crate::failure::outage;
use crate::layout::Shard;

/// A map this new is not replaced, however many requests fail.
const SHORTEST_MAP_LIFE: Duration = Duration::from_millis(100);
/// How often a request that gets no answer checks for a failover.
const FAILOVER_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Routes {
    pub(crate) discovery: Arc<Discovery>,
    map: Cached<ShardMap>,
    /// `None` once the handle is closed.
    connections: Mutex<Option<HashMap<Endpoint, Arc<Cached<RedisConnection>>>>>,
}

impl Routes {
    pub(crate) fn new(discovery: Arc<Discovery>) -> Self {
        Self {
            discovery,
            map: Cached::default(),
            connections: Mutex::new(Some(HashMap::new())),
        }
    }

    pub(crate) async fn map(&self) -> Result<Arc<ShardMap>> {
        self.map
            .get(|| Arc::clone(&self.discovery).find_masters())
            .await
    }

    /// Has the next request ask again who the masters are.
    pub(crate) fn invalidate(&self, map: &Arc<ShardMap>) {
        if map.found_at.elapsed() > SHORTEST_MAP_LIFE {
            self.map.discard(map);
        }
    }

    pub(crate) async fn connection(&self, address: &Endpoint) -> Result<Arc<RedisConnection>> {
        let cached = match &mut *self.connections.lock() {
            Some(connections) => Arc::clone(connections.entry(address.clone()).or_default()),
            // A request that outlives the handle must leave no connection open.
            None => Arc::default(),
        };
        let dial = || {
            let (discovery, address) = (Arc::clone(&self.discovery), address.clone());
            async move { discovery.dial_master(&address, Default::default()).await }
        };
        cached.get(dial).await
    }

    pub(crate) fn discard(&self, address: &Endpoint, broken: &Arc<RedisConnection>) {
        if let Some(cached) = (self.connections.lock().as_ref()).and_then(|all| all.get(address)) {
            cached.discard(broken);
        }
    }

    /// Runs `request` against the master of `shard`. A master that hangs never closes its
    /// connections, so it gives up once another has taken over.
    pub(crate) async fn on_master<T>(
        &self,
        map: &Arc<ShardMap>,
        shard: Shard,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let master = map.master(shard);
        let failed_over = async {
            let mut latest = Arc::clone(map);
            while latest.master(shard) == master {
                tokio::time::sleep(FAILOVER_CHECK_INTERVAL).await;
                self.invalidate(&latest);
                latest = self.map().await.unwrap_or(latest);
            }
            if let Some(connections) = &mut *self.connections.lock() {
                connections.remove(master);
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = request => outcome,
            () = failed_over => Err(outage(master, "it is no longer the master")),
        };
        if (outcome.as_ref()).is_err_and(|error| error.kind() == ErrorKind::Unreachable) {
            self.invalidate(map);
        }
        outcome
    }

    pub(crate) fn disconnect(&self) {
        self.connections.lock().take();
    }
}
