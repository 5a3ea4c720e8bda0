use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use store_core::{ErrorKind, Queues, StoreExt};
use test_support::{EtcdCluster, Process, Proxy, assert_fails};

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

pub async fn the_manuals_commands_remove_a_job(program: &Path) {
    let manual = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/etcd.md");
    let manual = std::fs::read_to_string(manual).unwrap();
    let blocks = manual.split("```sh\n").skip(1);
    let commands = String::from_iter(blocks.map(|block| block.split("```").next().unwrap()));

    let etcd = EtcdCluster::start(program, 1, &[]);
    for options in ["prefix=job-7", "prefix=job-70", "namespace=job-7"] {
        let store = open(&format!("{}{options}", etcd.url())).await;
        store.set("k", b"v").await.unwrap();
        for queue in ["work", "it's a/long name", "work"] {
            let queues = store.as_queues().unwrap();
            queues.queue_push(queue, b"item").await.unwrap();
        }
        store.close().await.unwrap();
    }
    let job = open(&format!("{}prefix=job-7", etcd.url())).await;
    etcd.control("put rankstore/v1/q/00/stray x");
    let deletion = job.as_prefix_deletion().unwrap();
    assert_eq!(deletion.delete_prefix("").await.unwrap(), 1);
    let path = std::env::var("PATH").unwrap();
    let path = format!("{}:{path}", program.parent().unwrap().display());
    let mut shell = Command::new("sh");
    shell.args(["-ec", &commands]).env("PATH", path);
    Process::spawn(shell.env("ETCDCTL_ENDPOINTS", etcd.members[0].address().to_string())).succeed();

    let left = etcd.control("get / --from-key --keys-only");
    assert!(!left.contains("job-7/"), "{left}");
    assert_eq!(left.matches("job-70/").count(), 4, "{left}");
}
