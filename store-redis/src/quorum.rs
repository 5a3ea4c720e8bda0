//! Asks all the sentinels, or a cluster's masters, whether a server is still a master.
//!
//! One answer is not enough: until a failover is over, only the sentinel that leads it knows of it.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use store_core::{Endpoint, Result};

use crate::discovery::{DISCOVERY_TIMEOUT, Discovery};
use crate::failure::outage;
use crate::settings::Topology;

/// How long the remaining sentinels or nodes have to answer once most have.
const STRAGGLING: Duration = Duration::from_millis(250);

/// What one sentinel or node says of a server.
#[derive(Default)]
struct MasterReport {
    is_master: bool,
    is_failing_over: bool,
    /// The configuration's epoch, which each of a Sentinel's failovers raises.
    epoch: u64,
    /// The other sentinels that it knows, each with whether it is up.
    peers: Vec<(Endpoint, bool)>,
}

type Fields = HashMap<String, String>;

fn address_in(fields: &Fields) -> Option<Endpoint> {
    let port = fields.get("port")?.parse().ok()?;
    Some(Endpoint::new(fields.get("ip")?, port))
}

fn has_flag(fields: &Fields, flag: &str) -> bool {
    (fields.get("flags")).is_some_and(|flags| flags.split(',').any(|set| set == flag))
}

/// Whether enough sentinels or nodes name `server` as a master. It is an outage if that is being replaced.
pub(crate) async fn confirms_master(discovery: &Discovery, server: &Endpoint) -> Result<bool> {
    let first = match discovery.settings.topology {
        Topology::Single => return Ok(false),
        Topology::Sentinel { .. } => discovery.settings.seeds.clone(),
        Topology::Cluster => discovery.known_masters(),
    };
    let ask = |node: Endpoint| async move {
        let report = tokio::time::timeout(DISCOVERY_TIMEOUT, ask_about(discovery, &node, server));
        (report.await.ok().flatten(), node)
    };
    let mut silent = HashSet::<_>::from_iter(first.iter().cloned());
    let (mut asked, mut voters) = (silent.clone(), silent.len());
    let mut asking = FuturesUnordered::from_iter(asked.iter().cloned().map(ask));
    let (mut reports, mut end) = (Vec::new(), None::<Instant>);
    loop {
        let next = match end {
            Some(end) => tokio::time::timeout_at(end.into(), asking.next()).await,
            None => Ok(asking.next().await),
        };
        let Ok(Some((report, node))) = next else {
            break;
        };
        let Some(report) = report else { continue };
        for (peer, is_up) in &report.peers {
            if *is_up && asked.insert(peer.clone()) {
                asking.push(ask(peer.clone()));
            }
        }
        voters = voters.max(report.peers.len() + 1);
        silent.remove(&node);
        reports.push(report);
        // The sentinels outside the URL may be out of our reach.
        if reports.len() > voters / 2 || silent.is_empty() {
            end.get_or_insert_with(|| Instant::now() + STRAGGLING);
        }
    }
    let newest = reports.iter().map(|report| report.epoch).max();
    reports.retain(|report| Some(report.epoch) == newest);
    let backers = reports.iter().filter(|report| report.is_master).count();
    let is_replaced = match discovery.settings.topology {
        // A node that is getting its first slot is in nobody's map.
        Topology::Cluster => backers > 0 && backers < reports.len(),
        _ => reports.iter().any(|r| r.is_failing_over) || backers == 0 && newest.is_some(),
    };
    match is_replaced {
        true => Err(outage(server, "it is being replaced as the master")),
        false => Ok(end.is_some()),
    }
}

async fn ask_about(
    discovery: &Discovery,
    node: &Endpoint,
    server: &Endpoint,
) -> Option<MasterReport> {
    let Topology::Sentinel { master, login } = &discovery.settings.topology else {
        return Some(MasterReport {
            is_master: discovery.ask(node).await.ok()?.contains(server),
            ..MasterReport::default()
        });
    };
    let mut questions = redis::pipe();
    for question in ["get-master-addr-by-name", "master", "sentinels"] {
        questions.cmd("SENTINEL").arg(question).arg(master);
    }
    let sentinel = discovery.dial_sentinel(node, login).await.ok()?;
    let replies = sentinel.pipeline(&questions).await.ok()?;
    let [named, state, peers] = replies.try_into().ok()?;
    let (host, port): (String, u16) = redis::from_redis_value(named).ok()?;
    let named = Endpoint::new(host, port);
    // A user may be allowed only the first question.
    let state: Fields = redis::from_redis_value(state).unwrap_or_default();
    let peers: Vec<Fields> = redis::from_redis_value(peers).unwrap_or_default();
    let peer = |peer: &Fields| Some((address_in(peer)?, !has_flag(peer, "s_down")));
    let epoch = state.get("config-epoch").and_then(|text| text.parse().ok());
    Some(MasterReport {
        is_master: named == *server,
        // Late in a failover it names the new master, while the state is still the old one's.
        is_failing_over: address_in(&state) == Some(named)
            && (has_flag(&state, "failover_in_progress") || has_flag(&state, "o_down")),
        epoch: epoch.unwrap_or(0),
        peers: peers.iter().filter_map(peer).collect(),
    })
}
