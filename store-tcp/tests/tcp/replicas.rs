//! Servers on one upstream, between which a client moves.

use std::sync::Arc;
use std::time::Duration;

use store_core::{Queues, Store, StoreExt};
use store_tcp::status::Status;
use store_tcp::{Barrier, Server};
use test_support::{Proxy, patiently};

use crate::gated::Gated;
use crate::native::{attached, close, pop, status};
use crate::upstream::before;
use crate::{open, server};

fn replica(upstream: &str) -> Server {
    let builder = before(Server::builder(), upstream);
    builder.bind("127.0.0.1:0").unwrap()
}

async fn balancer(replicas: &[Server; 2]) -> Proxy {
    Proxy::balancing(&replicas.each_ref().map(Server::local_addr)).await
}

async fn until(watcher: &Arc<dyn Store>, is_reached: impl Fn(Status) -> bool) {
    while !is_reached(status(watcher).await) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

#[test]
fn a_write_that_one_replica_applied_is_not_applied_by_the_one_that_had_the_client_before() {
    let replicas = ["hash://there_and_back"; 2].map(replica);
    patiently(async {
        let balancer = balancer(&replicas).await;
        let store = open(format!("tcp://{}", balancer.address())).await;
        store.add("n", 1).await.unwrap();
        balancer.cut().await;
        store.get("n").await.unwrap();
        store.add("n", 1).await.unwrap();
        let held = balancer.hold_next_reply();
        let losing = async {
            held.await;
            balancer.lose_held_reply().await;
        };
        match tokio::join!(store.add("n", 1), losing).0 {
            Ok(sum) => assert_eq!(sum, 3),
            Err(error) => assert!(error.outcome_unknown(), "{error}"),
        }
        assert_eq!(store.add("n", 1).await.unwrap(), 4);
    });
}

#[test]
fn an_arrival_at_a_barrier_counts_once_and_ends_where_the_client_has_left_it() {
    let root = server();
    let replicas = [&*root.url(); 2].map(replica);
    patiently(async {
        let balancer = balancer(&replicas).await;
        let store = open(format!("tcp://{}?reconnect=9m", balancer.address())).await;
        let watcher = open(root.url()).await;
        let barrier = store.extension::<dyn Barrier>().unwrap();
        let moving = async {
            watcher.get("step").await.unwrap();
            balancer.cut().await;
        };
        let (arrived, ()) = tokio::join!(barrier.barrier("step", 2, Duration::MAX), moving);
        assert!(arrived.unwrap_err().outcome_unknown());
        // The second replica is told that the client is done with it.
        store.get("step").await.unwrap();
        balancer.cut().await;
        assert_eq!(store.get("step").await.unwrap(), "1");
        until(&watcher, |status| status.waiting_clients == 0).await;
    });
}

#[test]
fn the_item_of_a_pop_whose_session_has_ended_is_not_lost() {
    let upstream = Gated::default();
    let server = upstream.behind(Server::builder());
    patiently(async {
        upstream.data.queue_push("held", b"item").await.unwrap();
        let other = open(server.url()).await;
        let mut leaver = attached(&server, 1, 1, 0);
        leaver.send(&pop(1, b"/held"));
        upstream.until_one_is_held().await;
        leaver.send(&close());
        assert!(leaver.is_closed());
        upstream.open();
        let queues = other.as_queues().unwrap();
        let popped = queues.queue_pop_for("held", Duration::from_secs(20)).await;
        assert_eq!(popped.unwrap(), "item");
    });
}

#[test]
fn a_replica_that_starts_after_all_keys_were_deleted_has_the_same_epoch() {
    const UPSTREAM: &str = "hash://cleared";
    let first = replica(UPSTREAM);
    patiently(async {
        let registry = test_support::registry(&[store_hash::register]);
        let (direct, proxy) = (
            registry.open(UPSTREAM).await.unwrap(),
            Proxy::start(first.local_addr()).await,
        );
        let store = open(format!("tcp://{}", proxy.address())).await;
        let own = direct
            .as_key_listing()
            .unwrap()
            .list_keys("")
            .await
            .unwrap();
        let deletion = direct.as_prefix_deletion().unwrap();
        deletion.delete_prefix("").await.unwrap();
        direct
            .wait_for(&[&own[0]], Duration::from_secs(20))
            .await
            .unwrap();
        let second = replica(UPSTREAM);
        proxy.redirect(second.local_addr());
        proxy.cut().await;
        assert_eq!(store.try_get("k").await.unwrap(), None);
    });
}

#[test]
fn a_replica_shows_the_ranks_that_have_joined_through_another() {
    let replicas = ["hash://joined"; 2].map(replica);
    patiently(async {
        let _rank = open(format!("{}?world_size=2", replicas[0].url())).await;
        let watcher = open(replicas[1].url()).await;
        until(&watcher, |status| status.ranks_joined == 1).await;
    });
}
