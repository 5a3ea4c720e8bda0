use std::path::Path;
use std::sync::Arc;

use store_core::{ErrorKind, Queues, StoreExt};
use test_support::{EtcdCluster, Proxy, assert_fails};

use crate::open;

pub async fn version_1_opens_whole(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    etcd.control("put rankstore/v1/k/job/n 41");
    etcd.control("put rankstore/v1/q/4/work/0000000000000001 first");
    let store = open(&etcd.url()).await;
    assert_eq!(store.add("job/n", 1).await.unwrap(), 42);
    let queues = store.capability::<dyn Queues>().unwrap();
    queues.queue_push("work", b"second").await.unwrap();
    for item in ["first", "second"] {
        assert_eq!(queues.queue_pop("work").await.unwrap(), item);
    }
}

pub async fn closing_leaves_only_data(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let store = open(&format!("{}namespace=/team", etcd.url())).await;
    let keys = || etcd.control("get / --from-key --keys-only");
    for _ in 0..50 {
        store.add("n", 1).await.unwrap();
    }
    assert_eq!(keys().matches("/r/").count(), 1, "receipts are reused");
    store.close().await.unwrap();
    assert_eq!(
        Vec::from_iter(keys().split_whitespace()),
        ["/team/v1/epoch", "/team/v1/k/n"]
    );
}

pub async fn the_largest_key_and_value_fit_together(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let store = open(&format!("{}namespace={}", etcd.url(), "n".repeat(256))).await;
    let limits = store.info().limits();
    let (key, value) = (
        "k".repeat(limits.max_key_len.unwrap()),
        vec![7; limits.max_value_len.unwrap()],
    );
    store.compare_set(&key, b"", &value).await.unwrap();
    store
        .as_queues()
        .unwrap()
        .queue_push(&key, &value)
        .await
        .unwrap();
    let appended = store.as_appending().unwrap().append(&key, b"!").await;
    assert_fails(appended, ErrorKind::TooLarge, "limit");
    assert!(store.multi_get(&[&key; 5]).await.unwrap() == [&value[..]; 5]);
    assert!(store.check(&[&key[..]; 300]).await.unwrap());
}

pub async fn thousands_of_waiters_share_one_connection(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let proxy = Proxy::start(etcd.members[0].address()).await;
    let store = open(&format!("etcd://{}", proxy.address())).await;
    let waiters = Vec::from_iter((0..2000).map(|number| {
        let store = Arc::clone(&store);
        tokio::spawn(async move { store.get(&number.to_string()).await })
    }));
    for (number, waiter) in waiters.into_iter().enumerate() {
        store.set(&number.to_string(), b"v").await.unwrap();
        assert_eq!(waiter.await.unwrap().unwrap(), "v");
    }
    assert_eq!(proxy.connections(), 1);
    store.close().await.unwrap();
    proxy.until_connections(0).await;
}
