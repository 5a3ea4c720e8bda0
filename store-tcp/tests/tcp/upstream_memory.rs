//! What a server fetches from its upstream stays within its memory, and leaves it again.

use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::try_join_all;
use store_core::backend::borrowed;
use store_core::{ErrorKind, Store, StoreExt};
use store_tcp::Server;
use test_support::{assert_fails, eventually, patiently};

use crate::gated::Gated;
use crate::native::status;
use crate::raw::{Raw, field};
use crate::upstream::before;
use crate::{open, server};

const LIMIT: usize = 16 << 20;
const VALUE_LEN: usize = 1 << 20;

fn value(number: usize) -> Vec<u8> {
    vec![number as u8; VALUE_LEN]
}

/// A server whose upstream has five times as much in these keys as it has memory.
fn overfull() -> (Gated, Server, Vec<String>) {
    let upstream = Gated::default();
    let keys = Vec::from_iter((0..5 * LIMIT / VALUE_LEN).map(|number| format!("shard/{number}")));
    patiently(async {
        for (number, key) in keys.iter().enumerate() {
            upstream.data.set(key, &value(number)).await.unwrap();
        }
    });
    let server = upstream.behind(Server::builder().max_memory(LIMIT));
    (upstream, server, keys)
}

#[track_caller]
fn assert_stayed_within_the_limit(upstream: &Gated) {
    let peak = upstream.usage.peak.load(SeqCst);
    assert!(peak <= LIMIT, "it took {peak} bytes");
    eventually("all is freed", || upstream.usage.now() == 0);
}

#[test]
fn a_multi_get_of_more_than_the_memory_succeeds_in_both_protocols() {
    for protocol in ["native", "c10d"] {
        let (upstream, server, keys) = overfull();
        patiently(async {
            let store = open(format!("{}?timeout=20&protocol={protocol}", server.url())).await;
            let values = store.multi_get(&borrowed(&keys)).await.unwrap();
            assert!(
                values
                    .iter()
                    .eq(&Vec::from_iter((0..keys.len()).map(value)))
            );
        });
        assert_stayed_within_the_limit(&upstream);
    }
}

#[test]
fn a_stock_client_that_does_not_read_its_values_costs_others_nothing() {
    let (upstream, server, keys) = overfull();
    let mut stock = Raw::validated(&server);
    stock.send(&[&[0x0a][..], &(keys.len() as u64).to_le_bytes()].concat());
    (keys.iter()).for_each(|key| stock.send(&field(format!("/{key}").as_bytes())));
    eventually("its values come", || upstream.usage.peak.load(SeqCst) > 0);
    patiently(async {
        let store = open(format!("{}?timeout=20", server.url())).await;
        for (number, key) in keys.iter().enumerate() {
            assert!(store.get(key).await.unwrap() == value(number));
        }
    });
    for expected in (0..keys.len()).map(|number| field(&value(number))) {
        assert!(stock.receive(expected.len()) == expected);
    }
    assert_stayed_within_the_limit(&upstream);
}

#[test]
fn many_gets_at_once_are_fetched_only_as_fast_as_their_client_reads() {
    let (upstream, server, keys) = overfull();
    patiently(async {
        let store = open(format!("{}?timeout=20", server.url())).await;
        let values = try_join_all(keys.iter().map(|key| store.get(key))).await;
        assert!(values.unwrap().iter().all(|value| value.len() == VALUE_LEN));
        assert_eq!(status(&store).await.connections_accepted, 1);
    });
    assert_stayed_within_the_limit(&upstream);
}

#[test]
fn a_listing_that_cannot_fit_names_the_cause() {
    const LIMIT: usize = 1 << 20;
    for (count, key_len) in [(100_000, 8), (500, 4000)] {
        let upstream = Gated::default();
        let server = upstream.behind(Server::builder().max_memory(LIMIT));
        let keys = Vec::from_iter((0..count).map(|number| format!("{number:0key_len$}")));
        let pairs = Vec::from_iter(keys.iter().map(|key| (&**key, &b""[..])));
        patiently(async {
            upstream.data.multi_set(&pairs).await.unwrap();
            let store = open(format!("{}?timeout=20", server.url())).await;
            let listing = store.as_key_listing().unwrap();
            let refused = listing.list_keys("").await.map(|keys| keys.len());
            assert_fails(refused, ErrorKind::Io, "--max-memory");
            assert_eq!(listing.list_keys(&keys[7]).await.unwrap().len(), 1);
        });
        assert!(key_len > 8 || upstream.usage.peak.load(SeqCst) < LIMIT);
    }
}

#[test]
fn a_relay_asks_its_root_once_for_each_page() {
    // A page is an eighth of the memory, and ends with the value that fills it.
    for (count, len, pages) in [(800, 100, 1), (8000, 400, 2), (10, VALUE_LEN, 5)] {
        let root = server();
        let relay = before(Server::builder().max_memory(LIMIT), &root.url());
        let relay = relay.bind("127.0.0.1:0").unwrap();
        patiently(async {
            let (direct, relayed) = (open(root.url()).await, open(relay.url()).await);
            let keys = Vec::from_iter((0..count).map(|number| format!("shard/{number}")));
            let keys = borrowed(&keys);
            for (number, key) in keys.iter().enumerate() {
                direct.set(key, &vec![number as u8; len]).await.unwrap();
            }
            // The root keeps its reply to a long read that is repeated, and later sends that from a file.
            for _ in 0..7 {
                direct.multi_get(&keys).await.unwrap();
            }
            let expected = direct.multi_get(&keys).await.unwrap();
            let started = std::time::Instant::now();
            let before = status(&direct).await.requests;
            assert!(relayed.multi_get(&keys).await.unwrap() == expected);
            let asked = status(&direct).await.requests - before - 1;
            // The relay also checks the root's health, every two seconds.
            let most = pages + 1 + started.elapsed().as_secs() / 2;
            assert!((pages..=most).contains(&asked), "{asked} requests");
            assert_eq!(status(&direct).await.connections_accepted, 2);
        });
    }
}

#[test]
fn a_relay_keeps_nothing_of_the_values_that_it_has_passed_on() {
    let root = server();
    let relay = before(Server::builder(), &root.url());
    let relay = relay.bind("127.0.0.1:0").unwrap();
    patiently(async {
        let (store, value) = (open(relay.url()).await, vec![7; 100 << 10]);
        store
            .multi_set(&[("a", &value), ("b", &value)])
            .await
            .unwrap();
        store.multi_get(&["a", "b"]).await.unwrap();
        tokio::try_join!(store.get("a"), store.get("a")).unwrap();
        assert_eq!(status(&store).await.memory.buffers, 0);
    });
}
