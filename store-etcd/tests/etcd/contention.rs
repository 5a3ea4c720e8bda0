//! Sixteen handles change one key or queue without a pause, and one of them is far away.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use store_core::{Store, StoreExt};
use test_support::{EtcdCluster, Proxy};

use crate::open;

const HANDLES: usize = 16;
const CALLS_EACH: usize = 3;
/// How many replies one call of the distant handle may need.
const MOST_REPLIES: usize = 100;

async fn all_progress(etcd: &EtcdCluster, call: impl AsyncFn(&dyn Store)) -> usize {
    let proxy = Proxy::start(etcd.members[0].address()).await;
    let mut urls = vec![etcd.url(); HANDLES];
    urls[0] = format!("etcd://{}", proxy.address());
    let handles = join_all(urls.iter().map(|url| open(url))).await;
    let (counts, replies) = (RefCell::new([0; HANDLES]), Cell::new(0));
    let latency = async {
        while replies.replace(replies.get() + 1) < MOST_REPLIES {
            proxy.hold_next_reply().await;
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
    };
    let run = async |number: usize| {
        while counts.borrow().iter().any(|count| *count < CALLS_EACH) {
            call(&*handles[number]).await;
            counts.borrow_mut()[number] += 1;
            if number == 0 {
                replies.set(0);
            }
        }
    };
    tokio::select! {
        _ = join_all((0..HANDLES).map(run)) => {}
        () = latency => panic!("it starves: {:?}", counts.borrow()),
    }
    let turns = etcd.control("get --prefix --keys-only rankstore/v1/t/");
    assert_eq!(turns, "");
    counts.into_inner().iter().sum()
}

pub async fn every_handle_gets_to_add(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let add = async |store: &dyn Store| assert!(store.add("n", 1).await.unwrap() > 0);
    let calls = all_progress(&etcd, add).await;
    let sum = open(&etcd.url()).await.get("n").await.unwrap();
    assert_eq!(sum, calls.to_string());
}

pub async fn every_handle_gets_to_append(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let append = async |store: &dyn Store| {
        let appending = store.as_appending().unwrap();
        appending.append("k", b".").await.unwrap();
    };
    let calls = all_progress(&etcd, append).await;
    assert_eq!(open(&etcd.url()).await.get("k").await.unwrap().len(), calls);
}

async fn push(store: &dyn Store) {
    let queues = store.as_queues().unwrap();
    queues.queue_push("q", b"item").await.unwrap();
}

async fn len(store: &dyn Store) -> usize {
    store.as_queues().unwrap().queue_len("q").await.unwrap() as usize
}

pub async fn every_handle_gets_to_push(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let calls = all_progress(&etcd, push).await;
    assert_eq!(len(&*open(&etcd.url()).await).await, calls);
}

pub async fn every_handle_gets_to_pop(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let (pusher, items) = (open(&etcd.url()).await, 2 * HANDLES);
    for _ in 0..items {
        push(&*pusher).await;
    }
    let pop = async |store: &dyn Store| {
        let queues = store.as_queues().unwrap();
        queues.queue_try_pop("q").await.unwrap().unwrap();
        push(store).await;
    };
    all_progress(&etcd, pop).await;
    assert_eq!(len(&*pusher).await, items);
}

pub async fn an_abandoned_turn_is_removed(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    etcd.control("put rankstore/v1/t/update/n 0000000000000001");
    assert_eq!(open(&etcd.url()).await.add("n", 1).await.unwrap(), 1);
    assert_eq!(etcd.control("get --prefix rankstore/v1/t/"), "");
}
