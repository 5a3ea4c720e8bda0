//! The nodes of a new attempt agree on an address at which all reach node 0.
//!
//! Each says which of node 0's hosts is the best that works for it, and node 0 picks the last of those. No node is
//! done before all have said so.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use store_coord::Generation;
use store_core::text::escaped;
use store_core::{Error, ErrorKind, Result, Store, StoreExt};

use crate::dial::{Dial, Offer, Secret};
use crate::hang::StallLimits;
use crate::introduction::introduce;

/// For how long each round goes on trying. A first one may fail in a short outage of the network, and a new pod's
/// name takes a while to appear.
const ROUNDS: [Duration; 2] = [Duration::ZERO, Duration::from_secs(30)];

/// Where an attempt's workers meet.
#[derive(Clone, Debug)]
pub struct Meeting {
    /// A name or an address of node 0 that works from this node.
    pub host: String,
    /// The workers' port there.
    pub port: u16,
    /// A random text, which is the same on all nodes.
    pub id: String,
    /// The token of the attempt's servers.
    pub secret: Secret,
    /// An address at which another machine reaches node 0, if the attempt has several.
    pub outer_address: Option<IpAddr>,
    /// As node 0 was given them.
    pub stall_limits: StallLimits,
}

/// What one node has found, or all together.
#[derive(Serialize, Deserialize)]
enum Finding {
    Reached {
        index: usize,
        outer_address: Option<IpAddr>,
    },
    Unreachable {
        node: u32,
        why: String,
    },
}

impl Finding {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (failed @ Self::Unreachable { .. }, _) | (_, failed @ Self::Unreachable { .. }) => {
                failed
            }
            (
                Self::Reached {
                    index,
                    outer_address,
                },
                Self::Reached {
                    index: other,
                    outer_address: others,
                },
            ) => {
                Self::Reached {
                    index: index.max(other),
                    // Node 0 comes first, and may reach itself where nobody else does.
                    outer_address: others.or(outer_address),
                }
            }
        }
    }
}

async fn write(store: &dyn Store, key: &str, value: &impl Serialize) -> Result<()> {
    store
        .set(key, serde_json::json!(value).to_string().as_bytes())
        .await
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| {
        Error::new(ErrorKind::CorruptData, "another agent wrote nonsense").with_source(cause)
    })
}

/// Node 0 makes the `offer`. This gives the line too, if there is one, and fails as `InvalidArgument` if some node
/// has no way to node 0.
pub(crate) async fn meet(
    generation: &Generation,
    offer: Option<Offer>,
    dial: &Dial,
) -> Result<(Meeting, Option<Arc<dyn Store>>)> {
    let store = &*generation.store();
    let offer = match offer {
        Some(offer) => write(store, "rankstore/offer", &offer)
            .await
            .map(|()| offer)?,
        None => parse(&store.get("rankstore/offer").await?)?,
    };
    let mut failure = (0, String::new());
    for (round, patience) in ROUNDS.into_iter().enumerate() {
        let reached = match offer.line {
            Some(_) => offer
                .reach(dial, patience)
                .await
                .map(|(index, line)| (index, Some(line))),
            None => Ok((0, None)),
        };
        if let (Err(why), 0) = (&reached, round) {
            tracing::warn!(
                "this node cannot reach node 0, and tries again: {}",
                escaped(why)
            );
        }
        let own = match &reached {
            Ok((index, line)) => Finding::Reached {
                index: *index,
                outer_address: line
                    .iter()
                    .map(|line| line.address.ip())
                    .find(|ip| !ip.is_loopback()),
            },
            Err(why) => Finding::Unreachable {
                node: generation.rank(),
                why: why.clone(),
            },
        };
        match (combine(generation, round, own).await?, reached) {
            (
                Finding::Reached {
                    index,
                    outer_address,
                },
                Ok((own, line)),
            ) => {
                let common = match index == own {
                    true => None,
                    false => offer.dial(dial, index).await.ok(),
                };
                let host = offer.hosts.get(if common.is_some() { index } else { own });
                if let (Some(way), true) = (common.as_ref().or(line.as_ref()), offer.is_guarded) {
                    introduce(&offer, way.address).await?;
                }
                let meeting = Meeting {
                    host: host.cloned().unwrap_or_default(),
                    port: offer.port,
                    id: offer.id,
                    secret: offer.secret,
                    stall_limits: offer.stall_limits,
                    outer_address,
                };
                return Ok((meeting, line.map(|line| line.store)));
            }
            (Finding::Unreachable { node, why }, _) => failure = (node, why),
            (_, Err(why)) => failure = (generation.rank(), why),
        }
    }
    let (labels, (node, why)) = (generation.members().await.unwrap_or_default(), failure);
    let label = |node: u32| escaped(labels.get(node as usize).map_or("unknown", String::as_str));
    let target = match node {
        0 => "itself".into(),
        _ => format!("node 0 ({})", label(0)),
    };
    let message = format!(
        "node {node} ({}) cannot reach {target}, where the workers meet: {}. Give each node a --local-addr at \
         which the others reach it, or none, and let the nodes connect to each other on any port",
        label(node),
        escaped(&why)
    );
    Err(Error::new(ErrorKind::InvalidArgument, message))
}

/// Gives all nodes' findings as one.
async fn combine(generation: &Generation, round: usize, own: Finding) -> Result<Finding> {
    let (store, key) = (&*generation.store(), |node| {
        format!("rankstore/found/{round}/{node}")
    });
    if generation.rank() > 0 {
        write(store, &key(generation.rank()), &own).await?;
        return parse(&store.get(&key(0)).await?);
    }
    let others = store
        .multi_get(&Vec::from_iter((1..generation.size()).map(key)))
        .await?;
    let all =
        (others.iter()).try_fold(own, |all, other| parse(other).map(|other| all.and(other)))?;
    write(store, &key(0), &all).await.map(|()| all)
}
