//! Handles that wait for an item of one queue.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use store_core::{Bytes, Store};
use test_support::{Proxy, RedisService, eventually};
use tokio::task::JoinSet;

use crate::open;

/// Well below the 30 s after which every taker looks by itself.
const SOON: Duration = Duration::from_secs(15);

fn calls(redis: &RedisService, command: &str) -> u64 {
    redis.masters.iter().map(|node| node.calls(command)).sum()
}

/// Ends once the taker has found the queue empty and waits.
async fn start_taker(
    redis: &RedisService,
    url: &str,
    takers: &mut JoinSet<Bytes>,
) -> Arc<dyn Store> {
    let (store, looks) = (open(url).await, calls(redis, "llen"));
    let taker = Arc::clone(&store);
    takers.spawn(async move { taker.as_queues().unwrap().queue_pop("q").await.unwrap() });
    eventually("the taker waits", || calls(redis, "llen") > looks);
    store
}

async fn next_item(takers: &mut JoinSet<Bytes>) -> Bytes {
    let taken = tokio::time::timeout(SOON, takers.join_next()).await;
    taken.expect("the item is stranded").unwrap().unwrap()
}

pub async fn an_item_costs_a_few_scripts_however_many_wait(program: &Path) {
    let count = 60;
    for redis in [
        RedisService::single(program),
        RedisService::cluster(program, false),
    ] {
        let (pusher, mut takers) = (open(&redis.url).await, JoinSet::new());
        for _ in 0..count {
            start_taker(&redis, &redis.url, &mut takers).await;
        }
        let (queues, before) = (pusher.as_queues().unwrap(), calls(&redis, "evalsha"));
        for number in 0..count {
            let item = number.to_string();
            queues.queue_push("q", item.as_bytes()).await.unwrap();
            assert_eq!(next_item(&mut takers).await, item);
        }
        let scripts = calls(&redis, "evalsha") - before;
        assert!(scripts <= 6 * count, "{scripts} scripts for {count} items");
    }
}

pub async fn takers_that_have_left_died_or_frozen_strand_no_item(program: &Path) {
    let redis = RedisService::single(program);
    let address = redis.masters[0].daemon.address();
    let (pusher, mut takers) = (open(&redis.url).await, JoinSet::new());
    let queues = pusher.as_queues().unwrap();
    for fate in ["left", "dead", "frozen"] {
        let (proxy, mut gone) = (Proxy::start(address).await, JoinSet::new());
        let (url, mut handles) = (format!("redis://{}", proxy.address()), Vec::new());
        for _ in 0..4 {
            handles.push(start_taker(&redis, &url, &mut gone).await);
        }
        for _ in 0..3 {
            start_taker(&redis, &redis.url, &mut takers).await;
        }
        match fate {
            "left" => gone.shutdown().await,
            "dead" => {
                let (_reserved, nowhere) = test_support::reserve_port();
                proxy.redirect((address.ip(), nowhere).into());
                proxy.cut().await;
            }
            _ => proxy.set_stalled(true),
        }
        for _ in 0..3 {
            queues.queue_push("q", fate.as_bytes()).await.unwrap();
        }
        for _ in 0..3 {
            assert_eq!(next_item(&mut takers).await, fate);
        }
    }
}

pub async fn a_taker_that_leaves_as_it_is_woken_passes_the_item_on(program: &Path) {
    let redis = RedisService::single(program);
    let (leaver, mut takers) = (open(&redis.url).await, JoinSet::new());
    let queues = leaver.as_queues().unwrap();
    let mut popping = Box::pin(queues.queue_pop("q"));
    while calls(&redis, "llen") == 0 {
        let polled = tokio::time::timeout(Duration::from_millis(10), &mut popping).await;
        assert!(polled.is_err());
    }
    start_taker(&redis, &redis.url, &mut takers).await;
    queues.queue_push("q", b"item").await.unwrap();
    drop(popping);
    assert_eq!(next_item(&mut takers).await, "item");
}
