//! What the ranks of a large NCCL job ask of their store as they start, directly and through relays.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bench::{Client, Watched, field, list, opcode, request};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use rankstore::{Store, StoreExt};
use store_tcp::Barrier;
use store_tcp::TcpStore;
use tokio::io::AsyncReadExt;

use crate::cluster::{Cluster, RANKS_PER_RELAY};
use crate::load::{Usage, measure, open_many, together, value_of};

/// At 100,000 ranks, every 128th publishes an id, and all read them all.
static IDS: LazyLock<Vec<String>> =
    LazyLock::new(|| (0..782).map(|id| format!("nccl/{id}")).collect());

static VALUES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| (0..IDS.len()).map(value_of).collect());

fn ids_of(publisher: usize, publishers: usize) -> impl Iterator<Item = usize> {
    (0..IDS.len()).filter(move |id| id * publishers / IDS.len() == publisher)
}

/// Connects a stock client to each address, and counts it as joined.
pub async fn join_all(servers: impl Iterator<Item = SocketAddr>) -> Vec<Client> {
    let clients: Vec<_> = stream::iter(servers)
        .map(Client::connect)
        .buffered(64)
        .collect()
        .await;
    let joins = clients.into_iter().map(async |mut client| {
        let join = [&[opcode::ADD][..], &field("init/"), &1_i64.to_le_bytes()].concat();
        client.send(&join).await;
        (client.0.read_i64_le().await.unwrap(), client)
    });
    let (mut counts, clients): (Vec<_>, Vec<_>) = together(joins).await.into_iter().unzip();
    counts.sort_unstable();
    assert!(counts.into_iter().eq(1..=clients.len() as i64));
    clients
}

async fn share_ids(clients: Vec<Client>) -> Vec<Client> {
    let on_all = |opcode| list(opcode, IDS.iter());
    let values = VALUES.iter().flat_map(field);
    let steps = Arc::new([
        (on_all(opcode::WAIT), vec![0]),
        (on_all(opcode::WAIT), vec![0]),
        (on_all(opcode::MULTI_GET), values.collect()),
        (list(opcode::CHECK, ["failure"].iter()), vec![1]),
    ]);
    let ranks = clients.len();
    together(clients.into_iter().enumerate().map(|(rank, mut client)| {
        let steps = Arc::clone(&steps);
        async move {
            for id in ids_of(rank, ranks) {
                let set = request(opcode::SET, &IDS[id], &field(&VALUES[id]));
                client.send(&set).await;
            }
            for (request, reply) in &*steps {
                client.exchange(request, reply).await;
            }
            client
        }
    }))
    .await
}

/// The connections that the root gets and the requests on them, and the microseconds of CPU for each rank: the
/// root's, and the relays'.
pub async fn traffic(
    root: SocketAddr,
    process: Watched,
    ranks: usize,
    has_relays: bool,
) -> [f64; 4] {
    let (cluster, before) = Cluster::start(root, process, ranks, has_relays).await;
    let _clients = share_ids(join_all(cluster.servers()).await).await;
    let [requests, of_root, of_relays] = cluster.since(before).await;
    let status = cluster.status().await;
    assert_eq!(status.ranks_joined, ranks as i64);
    let each = 1e6 / ranks as f64;
    [
        (status.connections - 1) as f64,
        requests,
        of_root * each,
        of_relays * each,
    ]
}

/// A stock client for each rank, which also passes a barrier.
pub async fn directly(root: SocketAddr, process: Watched, ranks: usize) -> Usage {
    let load = async {
        let clients = share_ids(join_all(std::iter::repeat_n(root, ranks)).await).await;
        together(clients.into_iter().map(|mut client| async move {
            let arrival = request(opcode::BARRIER, "ready", &(ranks as i64).to_le_bytes());
            client.exchange(&arrival, &[0]).await;
            client
        }))
        .await
    };
    measure(process, load).await
}

/// The same through a session for each relay, which sends what a relay makes of its ranks' requests.
pub async fn as_relays(root: SocketAddr, process: Watched, ranks: usize) -> Usage {
    let relays = ranks / RANKS_PER_RELAY;
    let load = async {
        let sessions = open_many(root, relays).await.into_iter().enumerate();
        let finished = together(sessions.map(|(relay, store)| async move {
            (start_ranks(&*store, relay, relays).await, store)
        }));
        let (mut counts, stores): (Vec<_>, Vec<_>) = finished.await.into_iter().unzip();
        counts.sort_unstable();
        assert!(
            counts
                .into_iter()
                .eq((1..=relays).map(|relays| (relays * RANKS_PER_RELAY) as i64))
        );
        assert_eq!(stores[0].get("ready").await.unwrap(), ranks.to_string());
        stores
    };
    measure(process, load).await
}

/// Gives the count of ranks that had joined with this relay's.
async fn start_ranks(store: &dyn Store, relay: usize, relays: usize) -> i64 {
    let root = store.backend::<TcpStore>().unwrap();
    root.join_ranks(0).await.unwrap();
    let joined = root.join_ranks(RANKS_PER_RELAY as i64).await.unwrap();
    for id in ids_of(relay, relays) {
        store.set(&IDS[id], &VALUES[id]).await.unwrap();
    }
    for _ in 0..2 {
        store.wait(&IDS).await.unwrap();
    }
    assert!(store.multi_get(&IDS).await.unwrap() == *VALUES);
    assert!(!store.check(&["failure"]).await.unwrap());
    // A relay does not merge these.
    let (barrier, ranks) = (
        store.extension::<dyn Barrier>().unwrap(),
        relays * RANKS_PER_RELAY,
    );
    let arrivals =
        (0..RANKS_PER_RELAY).map(|_| barrier.barrier("ready", ranks as u32, Duration::MAX));
    try_join_all(arrivals).await.unwrap();
    joined
}
