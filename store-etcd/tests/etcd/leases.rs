//! Leases through elections and proxies, and the ttl that etcd grants.

use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use store_core::ErrorKind;
use test_support::{
    EtcdCluster, PATIENCE, Proxy, Signal, assert_fails, hold, is_lost_before_it_is_free,
    keeps_lease, renew_past_reconnect, resent_acquisitions_have_one_holder,
};

use crate::{open, registry};

pub async fn renewals_go_on_past_reconnect(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    renew_past_reconnect(registry(), "etcd", etcd.members[0].address()).await;
}

pub async fn a_resent_acquisition_has_one_holder(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    resent_acquisitions_have_one_holder(registry(), "etcd", etcd.members[0].address()).await;
}

async fn outlast_an_election(program: &Path, signal: Signal) {
    let (etcd, ttl) = (EtcdCluster::start(program, 3, &[]), Duration::from_secs(16));
    let (leader, url) = (etcd.leader(), &etcd.url());
    // Each handle picks a member at random, so some use the leader and some a follower.
    let holders = join_all((0..8).map(|n| async move {
        let store = open(url).await;
        let lease = hold(&*store, &n.to_string(), ttl).await;
        (store, lease)
    }));
    let holders = holders.await;
    // So that the first renewals meet the election.
    tokio::time::sleep(ttl / 5).await;
    leader.signal(signal);
    join_all((holders.iter()).map(|(store, lease)| keeps_lease(&**store, lease, ttl * 4 / 5)))
        .await;
}

pub async fn leases_outlast_a_leader_that_dies_or_hangs(program: &Path) {
    let elections = [Signal::KILL, Signal::STOP].map(|signal| {
        let program = program.to_owned();
        tokio::spawn(async move { outlast_an_election(&program, signal).await })
    });
    for election in elections {
        election.await.unwrap();
    }
}

pub async fn a_keep_alive_that_a_deposed_leader_answers_does_not_count(program: &Path) {
    let (etcd, ttl) = (EtcdCluster::start(program, 3, &[]), Duration::from_secs(24));
    let (leader, rival) = (etcd.leader(), open(&etcd.url()).await);
    let proxy = Proxy::start(leader.address()).await;
    // Several, since it answers only those that it reads before the news of the election.
    let holders = join_all((0..8).map(async |n| {
        let store = open(&format!("etcd://{}", proxy.address())).await;
        let lease = hold(&*store, &n.to_string(), ttl).await;
        (n.to_string(), store, lease)
    }));
    let holders = holders.await;
    leader.signal(Signal::STOP);
    // It wakes up to the first renewals, and the holders are cut off before the second.
    tokio::time::sleep(ttl * 7 / 24).await;
    leader.signal(Signal::CONT);
    tokio::time::sleep(ttl / 8).await;
    proxy.set_stalled(true);
    let checks = holders.iter();
    join_all(checks.map(|(name, _, lease)| is_lost_before_it_is_free(&*rival, name, lease))).await;
}

pub async fn the_ttl_is_what_etcd_grants(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let store = open(&etcd.url()).await;
    let least = store.info().limits().min_lease_ttl.unwrap().as_secs();
    let lease = hold(&*store, "l", Duration::from_millis(60_001)).await;
    let leases = etcd.control("lease list");
    let shown = etcd.control(&format!(
        "lease timetolive --keys {}",
        leases.lines().last().unwrap()
    ));
    assert!(
        shown.contains("TTL(61s)") && shown.contains("[rankstore/v1/l/l]"),
        "{shown}"
    );
    lease.release().await.unwrap();
    assert!(etcd.control("lease list").contains("found 0 leases"));
    assert!(
        etcd.control("lease grant 1")
            .contains(&format!("TTL({least}s)"))
    );

    let slow = EtcdCluster::start(program, 1, &["--election-timeout", "2000"]);
    let store = open(&slow.url()).await;
    let least = store.info().limits().min_lease_ttl.unwrap();
    assert_eq!(least, Duration::from_secs(3));
    let _lease = hold(&*store, "held", least).await;
    let acquiring = store
        .as_leasing()
        .unwrap()
        .acquire_lease("l", b"", Duration::from_secs(2));
    assert_fails(acquiring.await, ErrorKind::InvalidArgument, "from 3s");
}

pub async fn a_lease_works_behind_grpc_proxy_and_ends_with_its_key(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let (proxy, ttl) = (etcd.grpc_proxy(), Duration::from_secs(4));
    let store = open(&format!("etcd://{}", proxy.address())).await;
    let lease = hold(&*store, "l", ttl).await;
    keeps_lease(&*store, &lease, ttl).await;
    etcd.control("del rankstore/v1/l/l");
    lease.lost().await;
    lease.release().await.unwrap();
    assert!(hold(&*store, "l", PATIENCE).await.token() > lease.token());
}

pub async fn tokens_grow_when_the_namespace_is_deleted_or_the_cluster_replaced(program: &Path) {
    let mut last = 0;
    for _ in 0..2 {
        let etcd = EtcdCluster::start(program, 1, &[]);
        for _ in 0..2 {
            let store = open(&etcd.url()).await;
            let lease = hold(&*store, "l", PATIENCE).await;
            assert!(lease.token() > last, "{} after {last}", lease.token());
            last = lease.token();
            etcd.control("del --prefix rankstore/");
        }
    }
}
