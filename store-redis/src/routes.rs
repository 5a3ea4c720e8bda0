//! Knows which server has each shard, and keeps one connection to each.
//!
//! The crate's cluster and Sentinel clients are not used. They do not tell when a subscription had a
//! gap, or whether a failed command was ever sent.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::Value;
use store_core::backend::Wakeups;
use store_core::internal::{Redial, bad_url, endpoint};
use store_core::{Endpoint, ErrorKind, Result};

use crate::dial::{Dialler, Mode};
use crate::failure::{classify, outage};
use crate::layout::{self, Shard};
use crate::link::Link;
use crate::settings::{Settings, Topology};

/// How long a sentinel or node has to answer before the next is asked.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(3);
/// A map this new is not drawn again, however many requests fail.
const FRESH: Duration = Duration::from_millis(100);
/// How often a request that gets no answer checks for a failover.
const SUSPICION: Duration = Duration::from_secs(1);

pub(crate) struct Map {
    /// The master of each shard.
    masters: Vec<Endpoint>,
    drawn: Instant,
}

impl Map {
    pub(crate) fn master(&self, shard: Shard) -> &Endpoint {
        &self.masters[usize::from(shard)]
    }
}

/// How to reach the servers. It holds no connection.
pub(crate) struct Atlas {
    pub(crate) settings: Settings,
    dialler: Dialler,
    /// The cluster's masters when it was last asked, for when the seeds are gone.
    learned: Mutex<Vec<Endpoint>>,
}

impl Atlas {
    pub(crate) fn new(settings: Settings, dialler: Dialler) -> Arc<Self> {
        Arc::new(Self {
            settings,
            dialler,
            learned: Mutex::default(),
        })
    }

    pub(crate) async fn dial_master(&self, address: &Endpoint, wakeups: Wakeups) -> Result<Link> {
        let mode = match self.settings.topology {
            Topology::Cluster => Mode::Cluster,
            _ => Mode::Standalone,
        };
        let dialled = (self.dialler).dial(address, &self.settings.login, mode, wakeups);
        let connected = dialled.await?;
        match connected.is_replica {
            true => Err(outage(address, "it is a replica, not the master")),
            false => Ok(connected.link),
        }
    }

    async fn draw_map(self: Arc<Self>) -> Result<Map> {
        let mut guides = [&self.settings.seeds[..], &self.learned.lock()].concat();
        fastrand::shuffle(&mut guides);
        let mut failure = None::<store_core::Error>;
        for guide in &guides {
            let asked = tokio::time::timeout(SURVEY_TIMEOUT, self.ask(guide)).await;
            match asked.unwrap_or_else(|_| Err(outage(guide, "it does not answer"))) {
                Ok(masters) => {
                    return Ok(Map {
                        masters,
                        drawn: Instant::now(),
                    });
                }
                // A refusal says more than a guide that is down.
                Err(error) if error.kind() != ErrorKind::Unreachable => failure = Some(error),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(failure.unwrap_or_else(|| bad_url("the URL has no host")))
    }

    async fn ask(&self, guide: &Endpoint) -> Result<Vec<Endpoint>> {
        let dial = |login, mode| (self.dialler).dial(guide, login, mode, Default::default());
        let failed = |cause| classify(guide, &cause);
        match &self.settings.topology {
            Topology::Single => Ok(vec![guide.clone()]),
            Topology::Sentinel { master, login } => {
                let dialled =
                    dial(login, Mode::Sentinel)
                        .await
                        .map_err(|error| match error.kind() {
                            ErrorKind::CredentialsRefused => error.with_source(
                                "a Sentinel takes sentinel_user and sentinel_password",
                            ),
                            _ => error,
                        });
                let mut question = redis::cmd("SENTINEL");
                question.arg("get-master-addr-by-name").arg(master);
                let answer: Option<(String, u16)> =
                    dialled?.link.query(&question).await.map_err(failed)?;
                let (host, port): (String, _) = answer.ok_or_else(|| {
                    bad_url(format!(
                        "the Sentinel at {guide} has no master named {master:?}"
                    ))
                })?;
                Ok(vec![endpoint(host, port)])
            }
            Topology::Cluster => {
                let node = dial(&self.settings.login, Mode::Cluster).await?.link;
                let ranges: Vec<Vec<Value>> =
                    (node.query(redis::cmd("CLUSTER").arg("SLOTS")).await).map_err(failed)?;
                let ranges = Vec::from_iter(ranges.iter().filter_map(|row| slot_range(row, guide)));
                let masters = self.settings.layout.shards().map(|shard| {
                    let slot = layout::slot(shard);
                    let range = ranges.iter().find(|(slots, _)| slots.contains(&slot));
                    let master = range.map(|(_, master)| master.clone());
                    master.ok_or_else(|| outage(guide, format!("no node serves slot {slot}")))
                });
                let masters = masters.collect::<Result<Vec<_>>>()?;
                let distinct = std::collections::HashSet::<_>::from_iter(masters.iter().cloned());
                *self.learned.lock() = distinct.into_iter().collect();
                Ok(masters)
            }
        }
    }
}

fn slot_range(
    row: &[Value],
    guide: &Endpoint,
) -> Option<(std::ops::RangeInclusive<u16>, Endpoint)> {
    let [first, last, Value::Array(master), ..] = row else {
        return None;
    };
    let number = |value| redis::from_redis_value_ref::<u16>(value).ok();
    let host = redis::from_redis_value_ref::<String>(master.first()?).ok();
    // No host means the one that was asked.
    let host = host.as_deref().filter(|host| !host.is_empty());
    let master = endpoint(host.unwrap_or(guide.host()), number(master.get(1)?)?);
    Some((number(first)?..=number(last)?, master))
}

pub(crate) struct Routes {
    pub(crate) atlas: Arc<Atlas>,
    map: Redial<Map>,
    links: Mutex<HashMap<Endpoint, Arc<[Redial<Link>; 2]>>>,
}

impl Routes {
    pub(crate) fn new(atlas: Arc<Atlas>) -> Self {
        Self {
            atlas,
            map: Redial::default(),
            links: Mutex::default(),
        }
    }

    pub(crate) async fn map(&self) -> Result<Arc<Map>> {
        self.map.get(|| Arc::clone(&self.atlas).draw_map()).await
    }

    /// Has the next request ask again who the masters are.
    pub(crate) fn doubt(&self, map: &Arc<Map>) {
        if map.drawn.elapsed() > FRESH {
            self.map.discard(map);
        }
    }

    /// Requests that wait for replicas get a connection of their own, since they hold it up.
    pub(crate) async fn link(
        &self,
        address: &Endpoint,
        awaits_replicas: bool,
    ) -> Result<Arc<Link>> {
        let link = Arc::clone(self.links.lock().entry(address.clone()).or_default());
        let dial = || {
            let (atlas, address) = (Arc::clone(&self.atlas), address.clone());
            async move { atlas.dial_master(&address, Default::default()).await }
        };
        link[usize::from(awaits_replicas)].get(dial).await
    }

    pub(crate) fn discard(&self, address: &Endpoint, broken: &Arc<Link>) {
        if let Some(link) = self.links.lock().get(address) {
            link.iter().for_each(|link| link.discard(broken));
        }
    }

    /// Runs `request` against the master of `shard`. A master that hangs never closes its
    /// connections, so it gives up once another has taken over.
    pub(crate) async fn on_master<T>(
        &self,
        map: &Arc<Map>,
        shard: Shard,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let master = map.master(shard);
        let deposed = async {
            let mut latest = Arc::clone(map);
            while latest.master(shard) == master {
                tokio::time::sleep(SUSPICION).await;
                self.doubt(&latest);
                latest = self.map().await.unwrap_or(latest);
            }
            self.links.lock().remove(master);
        };
        let outcome = tokio::select! {
            biased;
            outcome = request => outcome,
            () = deposed => Err(outage(master, "it is no longer the master")),
        };
        if (outcome.as_ref()).is_err_and(|error| error.kind() == ErrorKind::Unreachable) {
            self.doubt(map);
        }
        outcome
    }

    pub(crate) fn hang_up(&self) {
        self.links.lock().clear();
    }
}
