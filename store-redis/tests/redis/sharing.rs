use std::path::Path;
use std::sync::Arc;

use futures_util::future::join_all;
use store_core::{KeyListing, Queues, Store, StoreExt};
use test_support::{Proxy, RedisNode, RedisService, eventually};

use crate::open;

fn keys(server: &RedisNode, pattern: &str) -> Vec<String> {
    let mut keys: Vec<String> = server.run(&format!("KEYS {pattern}"));
    keys.sort();
    keys
}

async fn listed(store: &Arc<dyn Store>) -> Vec<String> {
    let listing = store.capability::<dyn KeyListing>().unwrap();
    listing.list_keys("").await.unwrap()
}

pub async fn all_data_is_in_the_namespace_and_strangers_are_not_seen(program: &Path) {
    let redis = RedisService::single(program);
    let server = &redis.masters[0];
    server.run::<()>("MSET k theirs ab:v1:{00}:k:x theirs");
    let store = open(&format!("{}namespace=a*", redis.url)).await;
    store.set("k", b"ours").await.unwrap();
    store
        .as_queues()
        .unwrap()
        .queue_push("q", b"")
        .await
        .unwrap();
    assert_eq!(listed(&store).await, ["k"]);
    assert_eq!(
        store.as_key_counting().unwrap().num_keys().await.unwrap(),
        1
    );
    store.close().await.unwrap();

    let commands: String = server.run("INFO commandstats");
    assert!(commands.contains("cmdstat_scan"));
    assert!(!commands.contains("cmdstat_keys") && !commands.contains("cmdstat_flush"));
    let expected = [
        "a*:v1:{00}:e:lasting",
        "a*:v1:{00}:h:lasting",
        "a*:v1:{00}:k:k",
        "a*:v1:{00}:q:q",
        "ab:v1:{00}:k:x",
        "k",
    ];
    assert_eq!(keys(server, "*"), expected);

    let store = open(&format!("{}namespace=a*", redis.url)).await;
    let deletion = store.as_prefix_deletion().unwrap();
    assert_eq!(deletion.delete_prefix("").await.unwrap(), 1);
    store.close().await.unwrap();
    assert_eq!(keys(server, "*"), [&expected[..2], &expected[4..]].concat());
}

pub async fn version_1_opens_whole(program: &Path) {
    // On a cluster, the shard is the name's CRC-16 modulo 64. That of 123456789 is 0x31c3.
    for (redis, shard) in [
        (RedisService::single(program), "00"),
        (RedisService::cluster(program, false), "03"),
    ] {
        let stem = format!("rankstore:v1:{{{shard}}}");
        for words in [
            ["SET", &format!("{stem}:k:123456789"), "-7"],
            ["RPUSH", &format!("{stem}:q:123456789"), "item"],
        ] {
            assert!(
                redis
                    .masters
                    .iter()
                    .any(|master| master.run_words::<()>(&words).is_ok())
            );
        }
        let store = open(&redis.url).await;
        assert_eq!(listed(&store).await, ["123456789"]);
        assert_eq!(store.add("123456789", 8).await.unwrap(), 1);
        let queues = store.capability::<dyn Queues>().unwrap();
        assert_eq!(queues.queue_pop("123456789").await.unwrap(), "item");
    }
}

pub async fn a_jobs_keys_spread_over_the_masters(program: &Path) {
    let redis = RedisService::cluster(program, false);
    let store = open(&format!("{}prefix={{job}}", redis.url)).await;
    for rank in 0..600 {
        store.set(&format!("address/{rank}"), b"").await.unwrap();
    }
    for master in &redis.masters {
        let share = keys(master, "*:k:*").len();
        assert!((120..280).contains(&share), "{share} of 600");
    }
}

pub async fn receipts_do_not_pile_up(program: &Path) {
    let redis = RedisService::single(program);
    let (store, server) = (
        open(&format!("{}ttl=1m", redis.url)).await,
        &redis.masters[0],
    );
    join_all((0..2000).map(|_| store.add("n", 1))).await;
    assert_eq!(store.add("n", 0).await.unwrap(), 2000);
    let [receipts] = &keys(server, "*:r:*")[..] else {
        panic!("one handle has one set")
    };
    assert_eq!(
        server.run::<u32>(&format!("ZCARD {receipts}")),
        2,
        "the last, and the floor"
    );
    let life: i32 = server.run(&format!("TTL {receipts}"));
    assert!(
        life > 300,
        "they expire, but not while a write may be sent again"
    );
    store.close().await.unwrap();
    assert_eq!(keys(server, "*:r:*"), [""; 0]);
}

pub async fn thousands_of_waiters_share_two_connections_and_leave_no_subscription(program: &Path) {
    let redis = RedisService::single(program);
    let server = &redis.masters[0];
    let proxy = Proxy::start(server.daemon.address()).await;
    let store = open(&format!("redis://{}", proxy.address())).await;
    let waiters = Vec::from_iter((0..3000).map(|number| {
        let store = Arc::clone(&store);
        tokio::spawn(async move { store.get(&number.to_string()).await })
    }));
    server.until("INFO stats", "pubsub_channels:3000");
    assert_eq!(proxy.connections(), 2);

    let writer = open(&redis.url).await;
    for (number, waiter) in waiters.into_iter().enumerate() {
        if number % 2 == 0 {
            // With a poll every 30 s beneath, these end in time only if they are pushed.
            writer.set(&number.to_string(), b"v").await.unwrap();
            assert_eq!(waiter.await.unwrap().unwrap(), "v");
        } else {
            waiter.abort();
        }
    }
    server.until("INFO stats", "pubsub_channels:0\r");
    store.close().await.unwrap();
    proxy.until_connections(0).await;
}

pub async fn a_finished_job_expires_and_a_live_one_does_not(program: &Path) {
    let redis = RedisService::cluster(program, false);
    let job = async |name: &str| open(&format!("{}ttl=4s&prefix={name}", redis.url)).await;
    let is_gone = |pattern: &str| {
        redis
            .masters
            .iter()
            .all(|master| keys(master, pattern).is_empty())
    };
    let fill_and_close = async |store: Arc<dyn Store>| {
        store.multi_set(&[("a", b"1"), ("b", b"2")]).await.unwrap();
        store.add("n", 1).await.unwrap();
        store
            .as_queues()
            .unwrap()
            .queue_push("q", b"item")
            .await
            .unwrap();
        store.close().await.unwrap();
    };
    let lasting = open(&redis.url).await;
    lasting.set("live/kept", b"").await.unwrap();
    let idle_rank = job("live").await;
    fill_and_close(job("live").await).await;
    fill_and_close(job("finished").await).await;

    // The live job's keys are older, and were written by a rank that has left.
    eventually("the finished job expires", || is_gone("*finished*"));
    assert_eq!(listed(&idle_rank).await, ["a", "b", "kept", "n"]);
    assert_eq!(
        idle_rank.as_queues().unwrap().queue_len("q").await.unwrap(),
        1
    );
    drop(idle_rank);
    eventually("the other job expires", || {
        is_gone("*live/?") && is_gone("*ttl*")
    });
    assert_eq!(listed(&lasting).await, ["live/kept"]);
}

pub async fn a_live_job_outlasts_a_full_server_and_a_shorter_ttl(program: &Path) {
    let redis = RedisService::single(program);
    let server = &redis.masters[0];
    let job = async |options: &str| open(&format!("{}{options}", redis.url)).await;
    let (brief, long) = (
        job("prefix=brief&ttl=4s").await,
        job("prefix=long&ttl=1h").await,
    );
    brief.set("k", b"").await.unwrap();
    let guest = job("prefix=long&ttl=2s").await;
    guest.set("k", b"").await.unwrap();
    guest.close().await.unwrap();

    server.run::<()>("SET clock tick EX 6");
    server.run::<()>("CONFIG SET maxmemory 1");
    eventually("both ttls have passed", || keys(server, "clock").is_empty());
    for store in [brief, long] {
        assert_eq!(listed(&store).await, ["k"]);
    }
}
