//! What the ranks of a large NCCL job ask of their store while they train: each checks a key, and sleeps a second.

use std::net::SocketAddr;
use std::time::Duration;

use bench::{Watched, list, opcode};
use tokio::task::JoinSet;
use tokio::time::{Instant, interval_at, sleep};

use crate::cluster::{Cluster, RANKS_PER_RELAY};
use crate::load::open_many;
use crate::start_up::join_all;

const KEY: &str = "exception_dump";
/// In this time the ranks of a relay fall into step.
const SETTLING: Duration = Duration::from_secs(8);
const MEASURED: Duration = Duration::from_secs(10);
/// How often a relay then sends their check, and how often it asks for the root's health.
const BEAT: Duration = Duration::from_millis(1025);
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

fn part_of(time: Duration, seed: usize) -> Duration {
    time.mul_f64(fastrand::Rng::with_seed(seed as u64).f64())
}

/// A stock client for each server.
async fn ranks_on(servers: impl Iterator<Item = SocketAddr>) -> JoinSet<()> {
    let clients = join_all(servers).await.into_iter().enumerate();
    JoinSet::from_iter(clients.map(async |(rank, mut client)| {
        let (check, second) = (list(opcode::CHECK, [KEY].iter()), Duration::from_secs(1));
        sleep(part_of(second, rank)).await;
        loop {
            client.exchange(&check, &[1]).await;
            sleep(second).await;
        }
    }))
}

/// Lets them run for so long. None may fail.
async fn run_for(tasks: &mut JoinSet<()>, time: Duration) {
    let ended = tokio::time::timeout(time, tasks.join_next()).await;
    assert!(ended.is_err(), "{ended:?}");
}

/// In each second: the root's requests, and the milliseconds of its CPU and of the relays'.
pub async fn traffic(
    root: SocketAddr,
    process: Watched,
    ranks: usize,
    has_relays: bool,
) -> [f64; 3] {
    let (cluster, _) = Cluster::start(root, process, ranks, has_relays).await;
    let mut ranks = ranks_on(cluster.servers()).await;
    run_for(&mut ranks, SETTLING).await;
    let before = cluster.totals().await;
    run_for(&mut ranks, MEASURED).await;
    let [requests, of_root, of_relays] = cluster.since(before).await;
    [requests, of_root * 1e3, of_relays * 1e3].map(|total| total / MEASURED.as_secs_f64())
}

/// The share of a core that the root takes under these `tasks`.
async fn cores(root: Watched, mut tasks: JoinSet<()>) -> f64 {
    run_for(&mut tasks, PROBE_INTERVAL).await;
    let before = root.cpu_seconds();
    run_for(&mut tasks, MEASURED).await;
    (root.cpu_seconds() - before) / MEASURED.as_secs_f64()
}

pub async fn directly(root: SocketAddr, process: Watched, ranks: usize) -> f64 {
    cores(process, ranks_on(std::iter::repeat_n(root, ranks)).await).await
}

/// Through a session for each relay, which sends what a relay does once its ranks are in step.
pub async fn as_relays(root: SocketAddr, process: Watched, ranks: usize) -> f64 {
    let sessions = open_many(root, ranks / RANKS_PER_RELAY).await;
    let relays = sessions
        .into_iter()
        .enumerate()
        .map(async |(relay, store)| {
            let ticks = |period| interval_at(Instant::now() + part_of(period, relay), period);
            let (mut beats, mut probes) = (ticks(BEAT), ticks(PROBE_INTERVAL));
            loop {
                tokio::select! {
                    _ = beats.tick() => assert!(!store.check(&[KEY]).await.unwrap()),
                    _ = probes.tick() => assert_eq!(store.try_get("joined").await.unwrap(), None),
                }
            }
        });
    cores(process, relays.collect()).await
}
