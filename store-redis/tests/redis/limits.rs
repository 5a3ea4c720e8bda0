//! What a server has only so much of: connections, memory, and time for one script.

use std::path::Path;
use std::time::Duration;

use store_core::ErrorKind::{ConnectionLost, Io, Timeout, Unreachable};
use store_core::StoreExt;
use test_support::{RedisNode, RedisService, assert_fails};

use crate::{open, registry};

const LIMIT: &str = "reached maxclients";

pub async fn a_handle_that_is_refused_names_maxclients(program: &Path) {
    let redis = RedisService::with_tls(program);
    let server = &redis.masters[0];
    let plain = format!("redis://:hunter2@{}/3?", server.daemon.address());
    let store = open(&format!("{plain}timeout=1")).await;
    let hasty = open(&format!("{plain}reconnect=100ms")).await;
    server.run::<()>("CONFIG SET maxclients 1");

    for url in [&plain, &redis.url] {
        let opened = registry().open(&format!("{url}timeout=1")).await;
        assert_fails(opened, Unreachable, LIMIT);
    }
    // Each of these needs a second connection.
    assert_fails(store.wait(&["k"]).await, Timeout, LIMIT);
    assert_fails(store.get("k").await, Timeout, LIMIT);
    assert_fails(
        store.as_queues().unwrap().queue_pop("q").await,
        Timeout,
        LIMIT,
    );
    assert_fails(hasty.get("k").await, ConnectionLost, LIMIT);
}

pub async fn a_wait_for_a_rank_that_is_refused_names_maxclients(program: &Path) {
    let redis = RedisService::single(program);
    let (store, server) = (open(&redis.url).await, &redis.masters[0]);
    let waited = store.wait_for(&["late"], Duration::from_millis(100)).await;
    assert!(!assert_fails(waited, Timeout, "late").contains("maxclients"));
    server.until("INFO stats", "pubsub_channels:0\r");
    server.run::<()>("CONFIG SET maxclients 2");
    let registry = registry();
    tokio::select! {
        opened = registry.open(&redis.url) => panic!("there is no room for {opened:?}"),
        waited = store.wait_for(&["late"], Duration::from_secs(5)) => {
            assert_fails(waited, Timeout, LIMIT);
        }
    }
    let looked = store.wait_for(&["late"], Duration::ZERO).await;
    assert_fails(looked, Timeout, LIMIT);
}

pub async fn a_server_that_cannot_save_refuses_writes_for_certain(program: &Path) {
    let server = RedisNode::start(program, "", |_| "save 3600 1000".into());
    let store = open(&format!("redis://{}", server.daemon.address())).await;
    store.add("n", 1).await.unwrap();
    std::fs::create_dir(server.daemon.folder().join("dump.rdb")).unwrap();
    server.run::<()>("BGSAVE");
    server.until("INFO persistence", "rdb_last_bgsave_status:err");
    for refused in [
        store.set("k", b"v").await,
        store.add("n", 1).await.map(drop),
    ] {
        assert!(!refused.as_ref().unwrap_err().outcome_unknown());
        assert_fails(refused, Io, "MISCONF");
    }
}

pub async fn large_values_are_read_and_written_in_pieces(program: &Path) {
    let redis = RedisService::single(program);
    let (store, server) = (open(&redis.url).await, &redis.masters[0]);
    let keys = Vec::from_iter((0..1000).map(|number| format!("{number:0200}")));
    let keys = Vec::from_iter(keys.iter().map(String::as_str));
    let value = |number: usize| vec![number as u8; if number < 64 { 1 << 20 } else { 1 }];
    let values = Vec::from_iter((0..1000).map(value));
    let pairs = Vec::from_iter(keys.iter().copied().zip(values.iter().map(Vec::as_slice)));
    store.multi_set(&pairs).await.unwrap();
    assert!(server.calls("evalsha") >= 16);

    server.run::<()>("CONFIG RESETSTAT");
    assert!(store.multi_get(&keys).await.unwrap() == values);
    let scripts = server.calls("evalsha");
    assert!((16..32).contains(&scripts), "{scripts} scripts for 64 MiB");
    let statistics: String = server.run("INFO stats");
    let (_, rest) = statistics.split_once("total_net_input_bytes:").unwrap();
    let sent: usize = rest.lines().next().unwrap().parse().unwrap();
    assert!(sent < 4 * 200 * keys.len(), "{sent} bytes name the keys");
}
