//! A server that evicts keys when it is full, and what is cleared away without an expiry.

use std::path::Path;
use std::time::Duration;

use store_core::ErrorKind::Io;
use store_core::StoreExt;
use test_support::{PATIENCE, RedisNode, RedisService, assert_fails, eventually, hold};

use crate::failovers::until_called;
use crate::{open, registry};

const STEM: &str = "rankstore:v1:{00}";

fn start(program: &Path, policy: &str) -> (RedisNode, String) {
    let settings = format!("maxmemory 8mb\nmaxmemory-policy {policy}");
    let server = RedisNode::start(program, "", |_| settings.clone());
    let url = format!("redis://{}", server.daemon.address());
    (server, url)
}

/// Another tenant's traffic, after which every key that can be evicted is gone.
fn squeeze(server: &RedisNode) {
    server.run::<()>("SET cached page EX 600");
    server.run::<()>("CONFIG SET maxmemory 1");
    eventually("all is evicted", || {
        !server.run::<bool>("EXISTS cached")
            && server.run::<String>("INFO keyspace").contains("expires=0")
    });
    server.run::<()>("CONFIG SET maxmemory 8mb");
}

fn names(server: &RedisNode) -> Vec<String> {
    let mut names: Vec<String> = server.run("KEYS rankstore:*");
    names.sort();
    names
}

pub async fn a_volatile_policy_evicts_nothing_of_ours(program: &Path) {
    let (server, url) = start(program, "volatile-lru");
    let (store, rival) = (open(&url).await, open(&url).await);
    let (queues, leasing) = (rival.as_queues().unwrap(), rival.as_leasing().unwrap());
    store.add("n", 1).await.unwrap();
    let _lease = hold(&*store, "l", 10 * PATIENCE).await;
    let seen = leasing.leases("").await.unwrap();
    let squeezing = async {
        until_called(&server, "sadd").await;
        until_called(&server, "llen").await;
        let before = names(&server);
        squeeze(&server);
        assert_eq!(names(&server), before);
    };
    tokio::select! {
        _ = queues.queue_pop("q") => panic!("nothing was pushed"),
        _ = leasing.leases_changed(&seen, PATIENCE) => panic!("no lease changed"),
        () = squeezing => {}
    }
    let second = leasing.acquire_lease("l", b"", PATIENCE).await;
    assert!(second.unwrap().is_none());
}

pub async fn opening_fails_where_data_can_be_evicted(program: &Path) {
    for (policy, options) in [("allkeys-lfu", ""), ("volatile-ttl", "?ttl=1h")] {
        let (server, url) = start(program, policy);
        let url = url + options;
        assert_fails(registry().open(&url).await, Io, policy);
        assert_eq!(names(&server), [""; 0]);
        server.run::<()>("CONFIG SET maxmemory 0");
        open(&url).await;
    }
}

pub async fn calls_fail_while_a_later_policy_can_evict_data(program: &Path) {
    let (server, url) = start(program, "noeviction");
    let store = open(&url).await;
    server.run::<()>("CONFIG SET maxmemory-policy allkeys-lru");
    let mut sum = 0;
    let refused = loop {
        match store.add("n", 1).await {
            Ok(added) => sum = added,
            refused => break refused,
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    };
    assert!(!refused.as_ref().unwrap_err().outcome_unknown());
    assert_fails(refused, Io, "allkeys-lru");
    assert_fails(store.get("n").await, Io, "allkeys-lru");
    server.run::<()>("CONFIG SET maxmemory-policy noeviction");
    assert_eq!(store.add("n", 1).await.unwrap(), sum + 1);
}

/// Stores a lease as version 1 of the layout has it, which ends in `seconds`.
fn store_lease(server: &RedisNode, name: &str, seconds: i64) {
    let (now, _): (i64, i64) = server.run("TIME");
    let end = (now + seconds) * 1000;
    server.run::<()>(&format!("ZADD {STEM}:l:index 0 {name}"));
    server.run::<()>(&format!("ZADD {STEM}:l:expiries {end} {name}"));
    let records = format!("{STEM}:l:records");
    (server.run_words::<()>(&["HSET", &records, name, "7 1 value"])).unwrap();
}

pub async fn leases_that_were_stored_with_an_expiry_open_whole_and_lose_it(program: &Path) {
    let (server, url) = start(program, "volatile-lru");
    store_lease(&server, "l", 600);
    for key in ["index", "expiries", "records"] {
        server.run::<()>(&format!("EXPIRE {STEM}:l:{key} 1800"));
    }
    let store = open(&url).await;
    squeeze(&server);
    let leases = store.as_leasing().unwrap().leases("").await.unwrap();
    let listed = leases.iter().map(|(name, token, _)| (name, token));
    assert_eq!(Vec::from_iter(listed), [("l", 7)]);
}

pub async fn the_next_handle_clears_away_what_dead_ones_left(program: &Path) {
    let redis = RedisService::single(program);
    let server = &redis.masters[0];
    // To the server, an idle handle looks like a dead one.
    let idle = futures_util::future::join_all([(); 3].map(|()| open(&redis.url))).await;
    for store in &idle {
        store.add("n", 1).await.unwrap();
    }
    store_lease(server, "l", -1);
    let receipts = || server.run::<Vec<String>>("KEYS *:r:*");
    open(&redis.url).await;
    assert_eq!(receipts().len(), 3, "a copy of a write may still come");

    // Ten minutes pass.
    for name in receipts() {
        server.run::<()>(&format!("ZINCRBY {STEM}:x:deadlines -601000 {name}"));
    }
    open(&redis.url).await;
    let kept = ["e:lasting", "h:lasting", "k:n"].map(|rest| format!("{STEM}:{rest}"));
    assert_eq!(names(server), kept);
}
