//! Finds the master of each shard, by asking the sentinels or the nodes of a cluster.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::Value;
use store_core::backend::{Wakeups, bad_url};
use store_core::{Endpoint, ErrorKind, Result};

use crate::connection::RedisConnection;
use crate::dial::{Dialer, ServerMode};
use crate::eviction;
use crate::failure::{classify, outage};
use crate::layout::{self, Shard};
use crate::replicas::KnownReplicas;
use crate::settings::{Login, Settings, Topology};

/// How long a sentinel or node has to answer before the next is asked.
pub(crate) const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct ShardMap {
    /// The master of each shard.
    masters: Vec<Endpoint>,
    pub(crate) found_at: Instant,
}

impl ShardMap {
    pub(crate) fn master(&self, shard: Shard) -> &Endpoint {
        &self.masters[usize::from(shard)]
    }
}

/// How to reach the servers. It holds no connection.
pub(crate) struct Discovery {
    pub(crate) settings: Settings,
    pub(crate) replicas: KnownReplicas,
    dialer: Dialer,
    /// The cluster's masters when it was last asked, for when the seeds are gone.
    known_masters: Mutex<Vec<Endpoint>>,
}

impl Discovery {
    pub(crate) fn new(settings: Settings, dialer: Dialer) -> Arc<Self> {
        Arc::new(Self {
            settings,
            replicas: KnownReplicas::default(),
            dialer,
            known_masters: Mutex::default(),
        })
    }

    pub(crate) async fn dial_master(
        &self,
        address: &Endpoint,
        wakeups: Wakeups,
    ) -> Result<RedisConnection> {
        let mode = match self.settings.topology {
            Topology::Cluster => ServerMode::Cluster,
            _ => ServerMode::Standalone,
        };
        let dialled = (self.dialer).dial(address, &self.settings.login, mode, wakeups);
        let connected = dialled.await?;
        if connected.is_replica {
            return Err(outage(address, "it is a replica, not the master"));
        }
        eviction::check(&connected.connection.server, self.settings.ttl.is_some())?;
        Ok(connected.connection)
    }

    pub(crate) async fn dial_sentinel(
        &self,
        node: &Endpoint,
        login: &Login,
    ) -> Result<RedisConnection> {
        let dialling = (self.dialer).dial(node, login, ServerMode::Sentinel, Default::default());
        let dialled = dialling.await.map_err(|error| match error.kind() {
            ErrorKind::CredentialsRefused => {
                error.with_source("a Sentinel takes sentinel_user and sentinel_password")
            }
            _ => error,
        });
        Ok(dialled?.connection)
    }

    pub(crate) fn known_masters(&self) -> Vec<Endpoint> {
        self.known_masters.lock().clone()
    }

    pub(crate) async fn find_masters(self: Arc<Self>) -> Result<ShardMap> {
        let mut nodes = [&self.settings.seeds[..], &self.known_masters()].concat();
        fastrand::shuffle(&mut nodes);
        let mut failure = None::<store_core::Error>;
        for node in &nodes {
            let asked = tokio::time::timeout(DISCOVERY_TIMEOUT, self.ask(node)).await;
            match asked.unwrap_or_else(|_| Err(outage(node, "it does not answer"))) {
                Ok(masters) => {
                    return Ok(ShardMap {
                        masters,
                        found_at: Instant::now(),
                    });
                }
                // A refusal says more than a node that is down.
                Err(error) if error.kind() != ErrorKind::Unreachable => failure = Some(error),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(failure.unwrap_or_else(|| bad_url("the URL has no host")))
    }

    /// The master of each shard, as one sentinel or node has it.
    pub(crate) async fn ask(&self, node: &Endpoint) -> Result<Vec<Endpoint>> {
        let failed = |cause| classify(node, &cause);
        match &self.settings.topology {
            Topology::Single => Ok(vec![node.clone()]),
            Topology::Sentinel { master, login } => {
                let sentinel = self.dial_sentinel(node, login).await?;
                let mut question = redis::cmd("SENTINEL");
                question.arg("get-master-addr-by-name").arg(master);
                let answer: Option<(String, u16)> =
                    sentinel.query(&question).await.map_err(failed)?;
                let (host, port): (String, _) = answer.ok_or_else(|| {
                    bad_url(format!(
                        "the Sentinel at {node} has no master named {master:?}"
                    ))
                })?;
                Ok(vec![Endpoint::new(host, port)])
            }
            Topology::Cluster => {
                let login = &self.settings.login;
                let dialling =
                    (self.dialer).dial(node, login, ServerMode::Cluster, Default::default());
                let connection = dialling.await?.connection;
                let ranges: Vec<Vec<Value>> =
                    (connection.query(redis::cmd("CLUSTER").arg("SLOTS")).await).map_err(failed)?;
                let ranges = Vec::from_iter(ranges.iter().filter_map(|row| slot_range(row, node)));
                for range in &ranges {
                    if let Some(name) = &range.host_name {
                        self.dialer.names.learn(&range.master, name.clone());
                    }
                }
                let masters = self.settings.layout.shards().map(|shard| {
                    let slot = layout::slot(shard);
                    let range = ranges.iter().find(|range| range.slots.contains(&slot));
                    let master = range.map(|range| range.master.clone());
                    master.ok_or_else(|| outage(node, format!("no node serves slot {slot}")))
                });
                let masters = masters.collect::<Result<Vec<_>>>()?;
                let distinct = std::collections::HashSet::<_>::from_iter(masters.iter().cloned());
                *self.known_masters.lock() = distinct.into_iter().collect();
                Ok(masters)
            }
        }
    }
}

struct SlotRange {
    slots: std::ops::RangeInclusive<u16>,
    master: Endpoint,
    /// The master's `cluster-announce-hostname`.
    host_name: Option<String>,
}

fn slot_range(row: &[Value], node: &Endpoint) -> Option<SlotRange> {
    let [first, last, Value::Array(master), ..] = row else {
        return None;
    };
    let number = |value| redis::from_redis_value_ref::<u16>(value).ok();
    let host = redis::from_redis_value_ref::<String>(master.first()?).ok();
    // No host means the one that was asked.
    let host = host.as_deref().filter(|host| !host.is_empty());
    let details = master
        .get(3)
        .map(redis::from_redis_value_ref::<HashMap<String, String>>);
    Some(SlotRange {
        slots: number(first)?..=number(last)?,
        master: Endpoint::new(host.unwrap_or(node.host()), number(master.get(1)?)?),
        host_name: details.and_then(|details| details.ok()?.remove("hostname")),
    })
}
