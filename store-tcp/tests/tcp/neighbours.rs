//! While the upstream sits on one client's requests, another client is served.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use store_core::{Result, Store, StoreExt};
use store_tcp::Server;
use test_support::patiently;

use crate::gated::Gated;
use crate::native::status;
use crate::open;
use crate::raw::{Raw, field};

const MEMORY: usize = 16 << 20;

/// `load` is held at the upstream until a neighbour has made calls of every kind. Gives how many names were held.
fn beside(memory: usize, load: impl AsyncFn(&Arc<dyn Store>) -> Result<()>) -> usize {
    let mut held = 0;
    for protocol in ["native", "c10d"] {
        let upstream = Gated::default();
        let server = upstream.behind(Server::builder().max_memory(memory));
        let url = format!("{}?protocol={protocol}", server.url());
        patiently(async {
            let (busy, watcher) = (open(server.url()).await, open(server.url()).await);
            let neighbour = open(format!("{url}&timeout=15")).await;
            neighbour.set("known", b"v").await.unwrap();
            let calls = async {
                upstream.until_one_is_held().await;
                // The server has read all that it will of the load.
                let mut seen = None;
                while seen.replace(upstream.arrived()) != Some(upstream.arrived()) {
                    for _ in 0..50 {
                        status(&watcher).await;
                    }
                }
                neighbour.set("small", b"v").await?;
                neighbour.set("larger", &[7; 100 << 10]).await?;
                assert_eq!(neighbour.add("n", 1).await?, 1);
                assert_eq!(neighbour.multi_get(&["small", "n"]).await?, ["v", "1"]);
                let queues = neighbour.as_queues().unwrap();
                queues.queue_push("q", b"item").await?;
                assert_eq!(queues.queue_pop("q").await?, "item");
                held = held.max(upstream.arrived());
                upstream.open();
                Ok(())
            };
            tokio::try_join!(load(&busy), calls).unwrap();
        });
    }
    held
}

fn held_keys(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("held/{number}")).collect()
}

#[test]
fn one_set_holds_up_no_other_client() {
    beside(MEMORY, async |busy| busy.set("held", b"v").await);
}

#[test]
fn a_set_of_many_keys_holds_up_no_other_client() {
    let keys = held_keys(10_000);
    let pairs = Vec::from_iter(keys.iter().map(|key| (&**key, &b"v"[..])));
    beside(MEMORY, async |busy| busy.multi_set(&pairs).await);
}

#[test]
fn a_request_that_fills_the_memory_for_requests_holds_up_no_other_client() {
    let value = vec![7; MEMORY / 3];
    beside(MEMORY, async |busy| busy.set("held", &value).await);
}

#[test]
fn one_client_gets_only_a_part_of_its_flood_to_the_upstream_at_once() {
    let keys = held_keys(10_000);
    let held = beside(1 << 30, async |busy| {
        let adds = keys.iter().map(|key| busy.add(key, 1));
        try_join_all(adds).await.map(drop)
    });
    assert!(held < keys.len() / 2, "{held}");
}

#[test]
fn many_reads_hold_up_no_other_client() {
    let keys = held_keys(100);
    beside(MEMORY, async |busy| {
        let reads = keys.iter().map(|key| busy.try_get(key));
        try_join_all(reads).await.map(drop)
    });
}

#[test]
fn stock_waits_put_few_polls_before_the_upstream_however_many_they_are() {
    let (upstream, keys) = (Gated::default(), held_keys(300));
    let server = upstream.behind(Server::builder());
    let start_wait = |key: &String| {
        let mut waiter = Raw::validated(&server);
        let name = field(format!("/{key}").as_bytes());
        waiter.send(&[&[6], &1_u64.to_le_bytes()[..], &name].concat());
        waiter
    };
    let waiters = Vec::from_iter(keys.iter().map(start_wait));
    patiently(async {
        upstream.until_one_is_held().await;
        // This times out after every wait's first poll is due.
        let later = open(server.url()).await;
        let waited = later.wait_for(&["never"], Duration::from_millis(200)).await;
        assert!(waited.is_err() && upstream.arrived() < 30);
        let pairs = Vec::from_iter(keys.iter().map(|key| (&**key, &b""[..])));
        upstream.data.multi_set(&pairs).await.unwrap();
    });
    for mut waiter in waiters {
        assert_eq!(waiter.receive(1), [0]);
    }
}

#[test]
fn those_at_a_barrier_share_one_poll() {
    let upstream = Gated::default();
    upstream.open();
    let server = upstream.behind(Server::builder());
    let arrive = |_| {
        let mut rank = Raw::validated(&server);
        rank.send(&[&[0x12], &field(b"/held")[..], &301_i64.to_le_bytes()].concat());
        rank
    };
    let mut ranks = Vec::from_iter((0..300).map(arrive));
    patiently(async {
        let other = open(server.url()).await;
        while upstream
            .data
            .peek("held")
            .is_none_or(|count| count != "300")
        {
            status(&other).await;
        }
        let (before, since) = (upstream.arrived(), Instant::now());
        let waited = other.wait_for(&["never"], Duration::from_millis(500)).await;
        // One poller's pauses soon reach 100 ms, less their jitter.
        let most = 10 + since.elapsed().as_millis() as usize / 25;
        assert!(waited.is_err() && upstream.arrived() - before < most);
    });
    ranks.push(arrive(300));
    for mut rank in ranks {
        assert_eq!(rank.receive(1), [0]);
    }
}
