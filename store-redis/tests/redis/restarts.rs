//! A server that comes back with less than it had, or as a replica.

use std::path::Path;

use store_core::ErrorKind::StoreReset;
use store_core::StoreExt;
use test_support::{RedisNode, RedisService, assert_fails, eventually, reserve_port};

use crate::failovers::behind_one_address;
use crate::open;

pub async fn an_older_dump_is_a_reset(program: &Path) {
    from_an_older_dump(&RedisService::single(program), "").await;
    let user =
        "user job on >hunter2 ~rankstore:* resetchannels &rankstore:* +@all -@dangerous +info";
    let mut redis = RedisService::single(program);
    redis.masters = vec![RedisNode::start(program, "", |_| user.into())];
    redis.url = format!("redis://job:hunter2@{}?", redis.masters[0].daemon.address());
    from_an_older_dump(&redis, "ttl=1h").await;
}

pub async fn an_older_dump_is_a_reset_under_sentinels_and_in_a_cluster(program: &Path) {
    from_an_older_dump(&RedisService::with_sentinels(program, 60_000), "").await;
    from_an_older_dump(&RedisService::cluster(program, false), "").await;
}

async fn from_an_older_dump(redis: &RedisService, options: &str) {
    let url = format!("{}{options}", redis.url);
    let (writer, reader, unaware) = (open(&url).await, open(&url).await, open(&url).await);
    writer.add("n", 1).await.unwrap();
    assert_eq!(unaware.get("n").await.unwrap(), "1");
    (redis.masters.iter()).for_each(|master| master.run::<()>("SAVE"));
    writer.add("n", 1).await.unwrap();
    assert_eq!(reader.get("n").await.unwrap(), "2");
    redis.masters.iter().for_each(RedisNode::restart);

    // New writes outnumber the lost one, and must not hide it.
    let newcomer = open(&url).await;
    for sum in 2..6 {
        assert_eq!(newcomer.add("n", 1).await.unwrap(), sum);
    }
    assert_fails(writer.add("n", 1).await, StoreReset, "older");
    assert_fails(writer.try_get("other").await, StoreReset, "older");
    assert_fails(reader.try_get("n").await, StoreReset, "older");
    assert_eq!(unaware.get("n").await.unwrap(), "5");
}

pub async fn a_dump_from_before_an_earlier_restart_is_a_reset(program: &Path) {
    let redis = RedisService::single(program);
    let (store, server) = (open(&redis.url).await, &redis.masters[0]);
    let dump = server.daemon.folder().join("dump.rdb");
    server.run::<()>("SAVE");
    let backup = std::fs::read(&dump).unwrap();
    store.set("k", b"v").await.unwrap();
    server.run::<()>("SAVE");
    server.restart();
    assert_eq!(store.get("k").await.unwrap(), "v");
    std::fs::write(&dump, backup).unwrap();
    server.restart();
    assert_fails(store.get("k").await, StoreReset, "older");
}

pub async fn a_demoted_master_is_left(program: &Path) {
    let (master, replica, proxy) = behind_one_address(program).await;
    let url = format!("redis://{}", proxy.address());
    let (setter, adder) = (open(&url).await, open(&url).await);
    adder.add("n", 1).await.unwrap();
    replica.until("GET rankstore:v1:{00}:k:n", "1");
    replica.run::<()>("REPLICAOF NO ONE");
    let (_reserved, nowhere) = reserve_port();
    master.run::<()>(&format!("REPLICAOF 127.0.0.1 {nowhere}"));
    proxy.redirect(replica.daemon.address());
    setter.set("k", b"v").await.unwrap();
    assert_eq!(adder.add("n", 1).await.unwrap(), 2);
}

pub async fn the_history_outlasts_the_ttl(program: &Path) {
    let redis = RedisService::single(program);
    let server = &redis.masters[0];
    // It takes the turn, so the second handle renews nothing as it opens.
    let _first = open(&format!("{}ttl=4s", redis.url)).await;
    let store = open(&format!("{}ttl=4s", redis.url)).await;
    store.set("k", b"v").await.unwrap();
    server.run::<()>("SET clock tick EX 5");
    eventually("the ttl has passed", || !server.run::<bool>("EXISTS clock"));
    server.run::<()>("SAVE");
    server.restart();
    assert_eq!(store.try_get("k").await.unwrap().unwrap(), "v");
}
