//! The order in which a handle's waiting pops are served. The kit decides that for every backend.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, poll_immediate};
use store_core::{ErrorKind, Queues, Registry, Store, StoreExt};
use tokio::time::sleep;

const STALL: Duration = Duration::from_secs(5);

async fn open(name: &str) -> Arc<dyn Store> {
    let mut registry = Registry::new();
    store_hash::register(&mut registry);
    registry.open(&format!("hash://{name}")).await.unwrap()
}

fn queues(store: &Arc<dyn Store>) -> &dyn Queues {
    store.capability().unwrap()
}

async fn gets_an_item_while_it_waits(store: &dyn Queues) {
    let waiting = tokio::time::timeout(2 * STALL, store.queue_pop("q"));
    let (item, ()) = tokio::join!(waiting, async {
        sleep(STALL).await;
        store.queue_push("q", b"item").await.unwrap();
    });
    assert_eq!(item.expect("it was not woken").unwrap(), "item");
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_does_not_overtake_a_taker_that_waits() {
    let store = open("").await;
    let store = queues(&store);
    let mut first = store.queue_pop("q");
    assert!(poll_immediate(&mut first).await.is_none());
    store.queue_push("q", b"a").await.unwrap();
    store.queue_push("q", b"b").await.unwrap();
    let (second, first) = tokio::join!(biased; store.queue_pop("q"), first);
    assert_eq!([first.unwrap(), second.unwrap()], ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn takers_whose_executor_stalls_keep_their_order() {
    let store = open("").await;
    let store = queues(&store);
    let mut takers = Vec::from_iter((0..4).map(|_| store.queue_pop("q")));
    for taker in &mut takers {
        assert!(poll_immediate(taker).await.is_none());
    }
    store.queue_push("q", b"a").await.unwrap();
    sleep(STALL).await;
    // All four have been woken for the one item. Another comes while they are polled.
    assert_eq!(takers.remove(0).await.unwrap(), "a");
    assert!(poll_immediate(&mut takers[0]).await.is_none());
    for item in [b"b", b"c", b"d"] {
        store.queue_push("q", item).await.unwrap();
    }
    assert!(poll_immediate(&mut takers[1]).await.is_none());
    let items = join_all(takers).await.into_iter().map(Result::unwrap);
    assert_eq!(Vec::from_iter(items), ["b", "c", "d"]);
}

#[tokio::test(start_paused = true)]
async fn a_taker_that_is_no_longer_polled_leaves_its_item_to_another_handle() {
    let (store, other) = (open("neglected").await, open("neglected").await);
    let mut neglected = queues(&store).queue_pop("q");
    assert!(poll_immediate(&mut neglected).await.is_none());
    sleep(STALL).await;
    gets_an_item_while_it_waits(queues(&other)).await;
}

#[test]
fn a_taker_that_has_timed_out_on_an_idle_runtime_holds_up_none_on_another() {
    let runtime = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true).build().unwrap()
    };
    let (idle, busy) = (runtime(), runtime());
    let store = idle.block_on(open(""));
    let timed_out = idle.block_on(queues(&store).queue_pop_for("q", STALL));
    assert_eq!(timed_out.unwrap_err().kind(), ErrorKind::Timeout);
    busy.block_on(gets_an_item_while_it_waits(queues(&store)));
}

#[tokio::test(start_paused = true)]
async fn a_thousand_takers_that_are_no_longer_polled_cost_three_turns() {
    let store = open("").await;
    let store = queues(&store);
    let mut neglected = Vec::from_iter((0..1000).map(|_| store.queue_pop("q")));
    for taker in &mut neglected {
        assert!(poll_immediate(taker).await.is_none());
    }
    store.queue_push("q", b"item").await.unwrap();
    let popped = tokio::time::timeout(Duration::from_millis(300), store.queue_pop("q"));
    assert_eq!(popped.await.expect("it was held up").unwrap(), "item");
}

#[test]
fn a_pop_without_a_deadline_needs_no_runtime_that_runs() {
    let idle = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let store = idle.block_on(open(""));
    let store = queues(&store);
    let _entered = idle.enter();
    let mut pop = store.queue_pop_for("q", Duration::MAX);
    assert!((&mut pop).now_or_never().is_none());
    store
        .queue_push("q", b"item")
        .now_or_never()
        .unwrap()
        .unwrap();
    assert_eq!(pop.now_or_never().unwrap().unwrap(), "item");
}
