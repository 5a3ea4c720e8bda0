//! Leases through failovers, and what they cost and leave.

use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use store_core::ErrorKind;
use test_support::{
    PATIENCE, RedisNode, RedisService, assert_fails, eventually, hold, keeps_lease,
    renew_past_reconnect, resent_acquisitions_have_one_holder,
};

use crate::failovers::behind_one_address;
use crate::{open, registry};

const TTL: Duration = Duration::from_secs(3);

pub async fn renewals_go_on_past_reconnect(program: &Path) {
    let redis = RedisService::single(program);
    renew_past_reconnect(registry(), "redis", redis.masters[0].daemon.address()).await;
}

pub async fn a_resent_acquisition_has_one_holder(program: &Path) {
    let redis = RedisService::single(program);
    resent_acquisitions_have_one_holder(registry(), "redis", redis.masters[0].daemon.address())
        .await;
}

pub async fn a_lease_outlasts_a_failover(program: &Path) {
    let services = [
        RedisService::with_sentinels(program, 2000),
        RedisService::cluster(program, true),
    ];
    let failovers = services.iter().map(|redis| async {
        let has_leases =
            |node: &&RedisNode| !node.run::<Vec<String>>("KEYS *:l:records").is_empty();
        let (store, ttl) = (open(&redis.url).await, Duration::from_secs(20));
        let lease = hold(&*store, "l", ttl).await;
        let master = redis.masters.iter().find(has_leases).unwrap();
        // Under Sentinel, either replica may take over.
        let copies = redis.replicas.len() / redis.masters.len();
        eventually("the replicas have the lease", || {
            redis.replicas.iter().filter(has_leases).count() == copies
        });
        master.daemon.kill();
        keeps_lease(&*store, &lease, ttl).await;
        lease.release().await.unwrap();
        assert!(hold(&*store, "l", ttl).await.token() > lease.token());
    });
    join_all(failovers).await;
}

pub async fn a_failover_that_loses_a_lease_ends_it_and_tokens_still_grow(program: &Path) {
    let (master, replica, proxy) = behind_one_address(program).await;
    let store = open(&format!("redis://{}?replicas=0", proxy.address())).await;
    eventually("the replica has the epoch", || {
        replica.run::<bool>("EXISTS rankstore:v1:{00}:e:lasting")
    });
    replica.run::<()>("REPLICAOF NO ONE");
    let lease = hold(&*store, "l", TTL).await;
    proxy.redirect(replica.daemon.address());
    master.daemon.kill();
    lease.lost().await;
    assert!(hold(&*store, "l", TTL).await.token() > lease.token());
}

pub async fn a_dump_that_lacks_only_leases_is_no_reset(program: &Path) {
    let redis = RedisService::single(program);
    let store = open(&redis.url).await;
    store.set("k", b"v").await.unwrap();
    redis.masters[0].run::<()>("SAVE");
    let lease = hold(&*store, "l", TTL).await;
    assert!(store.try_get("k").await.unwrap().is_some());
    redis.masters[0].restart();
    lease.lost().await;
    assert!(store.try_get("k").await.unwrap().is_some());
}

pub async fn a_lease_waits_for_replicas(program: &Path) {
    let redis = RedisService::single(program);
    let store = open(&format!("{}replicas=1&reconnect=0", redis.url)).await;
    let acquiring = store.as_leasing().unwrap().acquire_lease("l", b"", TTL);
    assert_fails(
        acquiring.await,
        ErrorKind::ConnectionLost,
        "only 0 of 1 replicas",
    );
}

pub async fn listing_costs_what_matches_and_names_leave_no_record(program: &Path) {
    let redis = RedisService::single(program);
    let (server, store) = (&redis.masters[0], open(&redis.url).await);
    let leasing = store.as_leasing().unwrap();
    let names = Vec::from_iter((0..2500).map(|n| format!("member/{n:04}")));
    let _held = join_all(names.iter().map(|name| hold(&*store, name, 10 * PATIENCE))).await;
    for (prefix, matches, requests) in [("member/", 2500, 3), ("member/0007", 1, 1)] {
        server.run::<()>("CONFIG RESETSTAT");
        assert_eq!(leasing.leases(prefix).await.unwrap().len() as u64, matches);
        let calls = ["hget", "evalsha", "scan"].map(|command| server.calls(command));
        assert_eq!(calls, [matches, requests, 0]);
    }
    store.close().await.unwrap();
    assert_eq!(
        server.run::<Vec<String>>("KEYS *:l:*"),
        ["rankstore:v1:{00}:l:token"]
    );
}

pub async fn a_full_server_renews_and_releases_but_grants_none(program: &Path) {
    let redis = RedisService::single(program);
    let (server, store) = (&redis.masters[0], open(&redis.url).await);
    let leasing = store.as_leasing().unwrap();
    let lease = hold(&*store, "l", TTL).await;
    server.run::<()>("CONFIG SET maxmemory 1");
    assert_fails(
        leasing.acquire_lease("m", b"", TTL).await,
        ErrorKind::Io,
        "maxmemory",
    );
    let seen = leasing.leases("").await.unwrap();
    let releasing = async {
        keeps_lease(&*store, &lease, TTL).await;
        lease.release().await.unwrap();
    };
    let (left, ()) = tokio::join!(leasing.leases_changed(&seen, PATIENCE), releasing);
    assert!(left.unwrap().is_empty());
}

pub async fn a_lease_keeps_its_job_from_expiring(program: &Path) {
    let redis = RedisService::single(program);
    let store = open(&format!("{}ttl=3s", redis.url)).await;
    let lease = hold(&*store, "l", TTL).await;
    drop(store);
    keeps_lease(&*open(&redis.url).await, &lease, 2 * TTL).await;
    drop(lease);
    eventually("the job expires", || {
        redis.masters[0].run::<Vec<String>>("KEYS *ttl*").is_empty()
    });
}
