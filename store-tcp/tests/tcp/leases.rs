//! Leases on our server.

use std::time::Duration;

use futures_util::future::join_all;
use store_core::ErrorKind;
use store_tcp::Server;
use test_support::{
    PATIENCE, Proxy, assert_fails, hold, patiently, registry, renew_past_reconnect,
    resent_acquisitions_have_one_holder,
};

use crate::{open, server};

#[test]
fn renewals_go_on_past_reconnect() {
    let (server, registry) = (server(), registry(&[store_tcp::register]));
    patiently(renew_past_reconnect(registry, "tcp", server.local_addr()));
}

#[test]
fn a_resent_acquisition_has_one_holder() {
    let (server, registry) = (server(), registry(&[store_tcp::register]));
    patiently(resent_acquisitions_have_one_holder(
        registry,
        "tcp",
        server.local_addr(),
    ));
}

#[test]
fn a_refusal_frees_what_a_copy_of_the_request_took() {
    let server = server();
    patiently(async {
        let (rival, ttl) = (open(server.url()).await, Duration::from_secs(4));
        let first = Proxy::start(server.local_addr()).await;
        let copies = Proxy::start(server.local_addr()).await;
        let store = open(&format!("tcp://{}", first.address())).await;
        let is_held = async || {
            !rival
                .as_leasing()
                .unwrap()
                .leases("l")
                .await
                .unwrap()
                .is_empty()
        };
        hold(&*store, "l", ttl).await.release().await.unwrap();
        let rivals = hold(&*rival, "l", PATIENCE).await;
        first.redirect(copies.address());
        let refusal = first.hold_next_reply();
        let reordering = async {
            refusal.await;
            rivals.release().await.unwrap();
            while !is_held().await {
                copies.hold_next_reply().await;
            }
            first.pass_held_reply();
        };
        let acquiring = store.as_leasing().unwrap().acquire_lease("l", b"", ttl);
        tokio::join!(acquiring, reordering).0.unwrap();
        copies.pass_held_reply();
        store.close().await.unwrap();
        assert!(!is_held().await);
    });
}

#[test]
fn a_listing_has_more_leases_than_a_page() {
    let server = server();
    patiently(async {
        let store = open(server.url()).await;
        let names = Vec::from_iter((0..4100).map(|n| n.to_string()));
        let _held = join_all(names.iter().map(|name| hold(&*store, name, PATIENCE))).await;
        let leases = store.as_leasing().unwrap().leases("").await.unwrap();
        assert_eq!(leases.len(), names.len());
    });
}

#[test]
fn a_full_server_has_room_for_leases_up_to_their_share() {
    let builder = Server::builder().max_memory(8 << 20);
    let server = builder.bind("127.0.0.1:0").unwrap();
    patiently(async {
        let (store, value) = (open(server.url()).await, vec![0; 100_000]);
        let mut key = 0;
        while store.set(&key.to_string(), &value).await.is_ok() {
            key += 1;
        }
        let acquire = |name| {
            store
                .as_leasing()
                .unwrap()
                .acquire_lease(name, &value, PATIENCE)
        };
        let held = [acquire("a").await, acquire("b").await].map(|lease| lease.unwrap().unwrap());
        assert_fails(acquire("c").await, ErrorKind::Io, "full");
        held[0].release().await.unwrap();
        assert!(acquire("c").await.unwrap().is_some());
    });
}

#[test]
fn a_host_that_holds_a_lease_does_not_wait_for_itself() {
    patiently(async {
        let host = open("tcp://127.0.0.1:0?serve=true&linger=none").await;
        let lease = hold(&*host, "l", PATIENCE).await;
        host.close().await.unwrap();
        lease.release().await.unwrap();
    });
}
