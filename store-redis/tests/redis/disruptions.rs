use std::path::Path;
use std::time::Duration;

use store_core::{ErrorKind, KeyCounting, StoreExt};
use test_support::{
    Loss, Proxy, RedisNode, RedisService, Signal, assert_fails, lose_an_answer, under_load,
};

use crate::{open, registry};

pub async fn cut_connections(program: &Path) {
    for redis in [
        RedisService::single(program),
        RedisService::cluster(program, false),
    ] {
        let cut = || (0..30).for_each(|_| redis.cut_connections());
        under_load(&registry(), &redis.url, Loss::None, cut).await;
    }
}

pub async fn a_write_whose_answer_is_lost_is_applied_once(program: &Path) {
    let redis = RedisService::single(program);
    let proxy = Proxy::start(redis.masters[0].daemon.address()).await;
    let store = open(&format!("redis://{}", proxy.address())).await;
    lose_an_answer(&proxy, &*store, &*open(&redis.url).await).await;
}

/// As `redis-cli --cluster reshard` does it, but a key at a time.
fn move_slot(slot: u16, from: &RedisNode, to: &RedisNode, third: &RedisNode) {
    let [from_id, to_id]: [String; 2] = [from, to].map(|node| node.run("CLUSTER MYID"));
    to.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
    from.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
    let next = || {
        from.run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1"))
            .pop()
    };
    while let Some(key) = next() {
        let port = to.daemon.port.to_string();
        from.run_words::<()>(&["MIGRATE", "127.0.0.1", &port, &key, "0", "60000"])
            .unwrap();
    }
    for node in [to, from, third] {
        node.run::<()>(&format!("CLUSTER SETSLOT {slot} NODE {to_id}"));
    }
}

pub async fn slots_move(program: &Path) {
    let redis = RedisService::cluster(program, false);
    let [from, to, third] = &redis.masters[..] else {
        unreachable!()
    };
    let bystander = open(&format!("{}prefix=still", redis.url)).await;
    for number in 0..200 {
        bystander.set(&number.to_string(), b"").await.unwrap();
    }
    let counting = tokio::spawn(async move {
        while bystander.try_get("over").await.unwrap().is_none() {
            let count = bystander
                .capability::<dyn KeyCounting>()
                .unwrap()
                .num_keys()
                .await;
            assert!(count.unwrap() >= 200, "a moving key was missed");
        }
    });
    let move_all = || {
        let epochs: Vec<String> = from.run("KEYS *:e:lasting");
        assert!(!epochs.is_empty());
        for epoch in epochs {
            move_slot(
                from.run(&format!("CLUSTER KEYSLOT {epoch}")),
                from,
                to,
                third,
            );
        }
    };
    under_load(&registry(), &redis.url, Loss::None, move_all).await;
    assert_eq!(from.run::<u32>("DBSIZE"), 0);
    open(&redis.url).await.set("still/over", b"").await.unwrap();
    counting.await.unwrap();
}

pub async fn a_clusters_master_dies(program: &Path) {
    let redis = RedisService::cluster(program, true);
    let kill = || redis.masters[0].daemon.kill();
    under_load(&registry(), &redis.url, Loss::None, kill).await;
}

pub async fn the_sentinels_master_dies(program: &Path) {
    let redis = RedisService::with_sentinels(program, 2000);
    let kill = || {
        redis.sentinels[0].daemon.kill();
        redis.masters[0].daemon.kill();
    };
    let url = format!("{}reconnect=none", redis.url);
    under_load(&registry(), &url, Loss::None, kill).await;
}

pub async fn the_sentinels_master_hangs_and_replicas_lose_nothing(program: &Path) {
    let redis = RedisService::with_sentinels(program, 2000);
    let stop = || redis.masters[0].daemon.signal(Signal::STOP);
    let url = format!("{}replicas=1&reconnect=none", redis.url);
    under_load(&registry(), &url, Loss::None, stop).await;
}

pub async fn a_write_without_enough_replicas_says_so(program: &Path) {
    let redis = RedisService::single(program);
    let store = open(&format!("{}replicas=1&reconnect=300ms", redis.url)).await;
    let added = store.add("n", 1).await;
    assert!(added.as_ref().is_err_and(|error| error.outcome_unknown()));
    assert_fails(added, ErrorKind::ConnectionLost, "only 0 of 1 replicas");
    assert_eq!(store.get("n").await.unwrap(), "1");
}

pub async fn scripts_are_flushed_and_the_server_restarts_with_its_data(program: &Path) {
    let redis = RedisService::single(program);
    let (store, server) = (open(&redis.url).await, &redis.masters[0]);
    server.run::<()>("SCRIPT FLUSH");
    assert_eq!(store.add("n", 1).await.unwrap(), 1);
    server.run::<()>("SAVE");
    server.restart();
    assert_eq!(store.add("n", 1).await.unwrap(), 2);
    server.run::<()>("FLUSHALL");
    assert_fails(store.add("n", 1).await, ErrorKind::StoreReset, "flushed");
}

pub async fn a_silent_connection_is_replaced_within_a_short_timeout(program: &Path) {
    let redis = RedisService::single(program);
    let proxy = Proxy::start(redis.masters[0].daemon.address()).await;
    let url = |timeout| format!("redis://{}?timeout={timeout}", proxy.address());
    let (store, hasty) = (open(&url(15)).await, open(&url(1)).await);
    proxy.silence();
    // No one of these calls lasts long enough to notice.
    let retrying = async {
        for _ in 0..8 {
            if hasty.try_get("k").await.is_ok() {
                return;
            }
        }
        panic!("the connection was kept");
    };
    assert_eq!(tokio::join!(store.add("n", 1), retrying).0.unwrap(), 1);
}

/// Longer than a silent connection is kept.
const LONG_PAUSE: Duration = Duration::from_secs(7);

pub async fn a_stalled_server_is_waited_for(program: &Path) {
    let redis = RedisService::single(program);
    let server = &redis.masters[0];
    let store = open(&format!("{}reconnect=0", redis.url)).await;
    server.daemon.signal(Signal::STOP);
    let resuming = async {
        tokio::time::sleep(LONG_PAUSE).await;
        server.daemon.signal(Signal::CONT);
    };
    assert_eq!(tokio::join!(store.add("n", 1), resuming).0.unwrap(), 1);
}

pub async fn a_reply_that_is_always_slow_arrives(program: &Path) {
    let redis = RedisService::single(program);
    let server = &redis.masters[0];
    let store = open(&format!("{}reconnect=1s", redis.url)).await;
    // This holds up writes on any connection, and lets new connections in.
    server.run::<()>("CLIENT PAUSE 12000 WRITE");
    assert_eq!(store.add("n", 1).await.unwrap(), 1);
}

pub async fn writes_that_await_replicas_hold_up_no_read(program: &Path) {
    let redis = RedisService::single(program);
    let store = open(&format!("{}replicas=1&reconnect=none", redis.url)).await;
    // In line behind these, a read would take minutes.
    let writes = futures_util::future::join_all((0..2000).map(|_| store.set("k", b"v")));
    tokio::select! {
        biased;
        _ = writes => panic!("there is no replica"),
        read = store.get("k") => assert_eq!(read.unwrap(), "v"),
    }
}
