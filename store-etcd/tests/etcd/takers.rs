//! Handles that wait for an item of one queue.

use std::path::Path;
use std::time::Duration;

use store_core::Bytes;
use test_support::{EtcdCluster, Proxy, eventually};
use tokio::task::JoinSet;

use crate::open;

/// Well below the 30 s after which every taker looks by itself.
const SOON: Duration = Duration::from_secs(15);

async fn start_takers(url: &str, count: usize) -> JoinSet<Bytes> {
    let mut takers = JoinSet::new();
    for _ in 0..count {
        let store = open(url).await;
        takers.spawn(async move { store.as_queues().unwrap().queue_pop("q").await.unwrap() });
    }
    takers
}

async fn next_item(takers: &mut JoinSet<Bytes>) -> Bytes {
    let taken = tokio::time::timeout(SOON, takers.join_next()).await;
    taken.expect("the item is stranded").unwrap().unwrap()
}

fn places(etcd: &EtcdCluster) -> usize {
    let keys = etcd.control("get --prefix --keys-only rankstore/v1/w/");
    keys.split_whitespace().count()
}

fn until_in_line(etcd: &EtcdCluster, count: usize) {
    eventually("the takers wait", || places(etcd) == count);
}

pub async fn an_item_costs_a_few_requests_however_many_wait(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let proxy = Proxy::start(etcd.members[0].address()).await;
    let (pusher, url) = (
        open(&etcd.url()).await,
        format!("etcd://{}", proxy.address()),
    );
    let (queues, mut costs) = (pusher.as_queues().unwrap(), Vec::new());
    for count in [8, 80] {
        let handing_out = async {
            let mut takers = start_takers(&url, count).await;
            for item in (0..count).map(|number| number.to_string()) {
                queues.queue_push("q", item.as_bytes()).await.unwrap();
                assert_eq!(next_item(&mut takers).await, item);
            }
        };
        costs.push(proxy.record(handing_out).await.concat().len() / count);
    }
    assert!(costs[1] < 2 * costs[0], "bytes for each item: {costs:?}");
    until_in_line(&etcd, 0);
}

pub async fn takers_that_have_left_or_frozen_strand_no_item(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let pusher = open(&etcd.url()).await;
    let queues = pusher.as_queues().unwrap();
    for fate in ["left", "frozen"] {
        let proxy = Proxy::start(etcd.members[0].address()).await;
        let mut gone = start_takers(&format!("etcd://{}", proxy.address()), 4).await;
        until_in_line(&etcd, 4);
        let mut takers = start_takers(&etcd.url(), 3).await;
        until_in_line(&etcd, 7);
        match fate {
            "left" => gone.shutdown().await,
            _ => proxy.set_stalled(true),
        }
        for _ in 0..3 {
            queues.queue_push("q", fate.as_bytes()).await.unwrap();
        }
        for _ in 0..3 {
            assert_eq!(next_item(&mut takers).await, fate);
        }
        until_in_line(&etcd, 0);
    }
}

pub async fn the_last_to_leave_puts_the_next_on_standby(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let proxy = Proxy::start(etcd.members[0].address()).await;
    let _frozen = start_takers(&format!("etcd://{}", proxy.address()), 3).await;
    until_in_line(&etcd, 3);
    proxy.set_stalled(true);
    let mut takers = Vec::new();
    for count in 4..=6 {
        takers.push(start_takers(&etcd.url(), 1).await);
        until_in_line(&etcd, count);
    }
    // The middle one looks when the one ahead leaves, and sees another behind it.
    takers[0].shutdown().await;
    eventually("it has left", || places(&etcd) < 6);
    takers[2].shutdown().await;
    let pusher = open(&etcd.url()).await;
    let queues = pusher.as_queues().unwrap();
    queues.queue_push("q", b"item").await.unwrap();
    assert_eq!(next_item(&mut takers[1]).await, "item");
}
