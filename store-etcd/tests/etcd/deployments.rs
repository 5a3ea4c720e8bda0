//! Quotas, proxies and learners.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use store_core::{ErrorKind, StoreExt};
use test_support::{EtcdCluster, assert_fails};
use tokio::net::TcpListener;
use tonic::Status;

use crate::{compact, open};

pub async fn a_full_database_refuses_only_writes(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &["--quota-backend-bytes", "16777216"]);
    let early = open(&etcd.url()).await;
    let queues = early.as_queues().unwrap();
    for item in ["0", "1"] {
        queues.queue_push("q", item.as_bytes()).await.unwrap();
    }
    let (value, mut stored) = (vec![7; 1 << 20], 0);
    // etcd measures its file only as it flushes, so a burst takes it past the quota.
    let refusal = loop {
        match early.set(&stored.to_string(), &value).await {
            Ok(()) => stored += 1,
            refusal => break refusal,
        }
        assert!(stored < 64, "the quota does not hold");
    };
    assert_fails(refusal, ErrorKind::Io, "--quota-backend-bytes");
    assert!(etcd.control("alarm list").contains("NOSPACE"));

    // The second time, the file is certainly larger than the quota.
    for (key, quota) in [("0", None), ("1", Some("1048576"))] {
        if let Some(quota) = quota {
            etcd.members[0].restart_with(&["--quota-backend-bytes", quota]);
        }
        let late = open(&etcd.url()).await;
        for store in [&early, &late] {
            let refusal = store.set("small", b"v").await;
            assert!(!refusal.as_ref().unwrap_err().outcome_unknown());
            assert_fails(refusal, ErrorKind::Io, "--quota-backend-bytes");
            let refusal = store.add("n", 1).await;
            assert_fails(refusal, ErrorKind::Io, "--quota-backend-bytes");
            assert!(store.multi_get(&[key, "2"]).await.unwrap() == [&value[..]; 2]);
            let keys = store.as_key_listing().unwrap().list_keys("").await;
            assert_eq!(keys.unwrap().len(), stored);
        }
        let deletion = late.as_key_deletion().unwrap();
        assert!(deletion.delete_key(key).await.unwrap());
        assert!(!deletion.delete_key(key).await.unwrap());
        stored -= 1;
        assert_eq!(queues.queue_pop("q").await.unwrap(), key);
        late.close().await.unwrap();
    }

    let deletion = early.as_prefix_deletion().unwrap();
    assert_eq!(deletion.delete_prefix("").await.unwrap(), stored as u64);
    compact(&etcd);
    etcd.control("defrag");
    etcd.control("alarm disarm");
    assert_eq!(early.add("n", 1).await.unwrap(), 1);
}

pub async fn waits_are_woken_behind_grpc_proxy(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let proxy = etcd.grpc_proxy();
    // A wait that is not woken reads again only after 30 s, and so is still pending then.
    let patience = Duration::from_secs(20);
    let url = format!("etcd://{}", proxy.address());
    let (store, writer) = (open(&url).await, open(&url).await);
    let waiters = Vec::from_iter((0..50).map(|number| {
        let store = Arc::clone(&store);
        tokio::spawn(async move {
            match number % 2 {
                0 => store.get(&number.to_string()).await,
                _ => (store.as_queues().unwrap().queue_pop(&number.to_string())).await,
            }
        })
    }));
    for (number, waiter) in waiters.into_iter().enumerate().rev() {
        // Its watch is made and cancelled among the others.
        let brief = store.wait_for(&["never"], Duration::from_millis(20)).await;
        assert_fails(brief, ErrorKind::Timeout, "never");
        let name = number.to_string();
        match number % 2 {
            0 => writer.set(&name, b"v").await.unwrap(),
            _ => (writer.as_queues().unwrap().queue_push(&name, b"v").await).unwrap(),
        }
        let woken = tokio::time::timeout(patience, waiter).await;
        assert_eq!(woken.expect("not woken").unwrap().unwrap(), "v");
    }
}

/// Refuses every request as a learner of etcd 3.6 does. Earlier ones use the code `Unavailable`.
async fn serve_as_learner(listener: TcpListener, refusals: Arc<AtomicUsize>) -> Infallible {
    loop {
        let (socket, _) = listener.accept().await.unwrap();
        let refusals = Arc::clone(&refusals);
        tokio::spawn(async move {
            let mut connection = h2::server::handshake(socket).await.unwrap();
            while let Some(Ok((mut request, mut reply))) = connection.accept().await {
                refusals.fetch_add(1, Ordering::Relaxed);
                tokio::spawn(async move {
                    while let Some(Ok(_)) = request.body_mut().data().await {}
                    let text = "etcdserver: rpc not supported for learner";
                    drop(reply.send_response(Status::failed_precondition(text).into_http(), true));
                });
            }
        });
    }
}

pub async fn a_learner_is_passed_over(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let learner = format!("{},", listener.local_addr().unwrap());
    let refusals = Arc::<AtomicUsize>::default();
    tokio::spawn(serve_as_learner(listener, Arc::clone(&refusals)));
    // A handle starts at a random member.
    let hosts = format!("{}{}", learner.repeat(3), etcd.members[0].address());
    for login in ["", "job:secret@"] {
        let url = format!("etcd://{login}{hosts}");
        for store in join_all((0..16).map(|_| open(&url))).await {
            store.add("n", 1).await.unwrap();
        }
        assert!(refusals.swap(0, Ordering::Relaxed) > 0);
    }
    assert_eq!(open(&etcd.url()).await.get("n").await.unwrap(), "32");
}
