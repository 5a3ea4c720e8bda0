//! A cluster goes back to a snapshot while handles stay open.

use std::path::Path;
use std::sync::Arc;

use futures_util::future::join_all;
use store_core::ErrorKind::StoreReset;
use store_core::{Result, Store, StoreExt};
use test_support::{EtcdCluster, Proxy, assert_fails};

use crate::{compact, open, revision};

const CALLS: [&str; 7] = ["set", "add", "delete", "push", "pop", "read", "wait"];

async fn call(store: &dyn Store, name: &str) -> Result<()> {
    let (queues, deletion) = (store.as_queues().unwrap(), store.as_key_deletion().unwrap());
    match name {
        "set" => store.set("after", b"v").await,
        "add" => store.add("after", 1).await.map(drop),
        "delete" => deletion.delete_key("k").await.map(drop),
        "push" => queues.queue_push("q", b"v").await,
        "pop" => queues.queue_try_pop("q").await.map(drop),
        "read" => store.try_get("k").await.map(drop),
        _ => store.wait(&["never"]).await,
    }
}

async fn behind_a_proxy(program: &Path) -> (EtcdCluster, Proxy, String) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let proxy = Proxy::start(etcd.members[0].address()).await;
    let url = format!("etcd://{}?timeout=20", proxy.address());
    (etcd, proxy, url)
}

async fn switch(proxy: &Proxy, restored: &EtcdCluster) {
    proxy.redirect(restored.members[0].address());
    proxy.cut().await;
}

async fn catch_up(restored: &EtcdCluster, original: &EtcdCluster) {
    let other = open(&format!("{}namespace=other", restored.url())).await;
    for _ in revision(restored)..revision(original) + 10 {
        other.set("filler", b"").await.unwrap();
    }
}

/// Each call is the first that its handle makes after the restore. Half of the handles have a
/// receipt in the snapshot.
async fn writers_notice(program: &Path, restore_flags: &[&str], catches_up: bool) {
    let (etcd, proxy, url) = behind_a_proxy(program).await;
    let handles = join_all((0..2 * CALLS.len()).map(|_| open(&url))).await;
    for store in &handles[..CALLS.len()] {
        store.set("k", b"old").await.unwrap();
    }
    let restored = etcd.restore_snapshot(restore_flags);
    for store in &handles {
        store.set("k", b"lost").await.unwrap();
    }
    if catches_up {
        catch_up(&restored, &etcd).await;
    }
    let waiter = Arc::clone(&handles[CALLS.len() - 1]);
    let waiting = tokio::spawn(async move { waiter.get("never").await });
    switch(&proxy, &restored).await;

    for (store, name) in handles.iter().zip(CALLS.iter().cycle()) {
        assert_fails(call(&**store, name).await, StoreReset, "snapshot");
        assert_fails(store.try_get("k").await, StoreReset, "snapshot");
    }
    assert_fails(waiting.await.unwrap(), StoreReset, "snapshot");
    let fresh = open(&url).await;
    assert_eq!(fresh.get("k").await.unwrap(), "old");
    assert_eq!(fresh.try_get("after").await.unwrap(), None);
}

pub async fn every_call_notices_a_restore(program: &Path) {
    writers_notice(program, &[], false).await;
}

pub async fn a_restore_is_noticed_after_its_revision_has_caught_up(program: &Path) {
    writers_notice(program, &[], true).await;
}

pub async fn a_restore_with_a_bumped_revision_is_noticed(program: &Path) {
    let flags = ["--bump-revision", "1000000", "--mark-compacted"];
    writers_notice(program, &flags, false).await;
}

pub async fn a_handle_that_only_read_notices_a_restore(program: &Path) {
    let (etcd, proxy, url) = behind_a_proxy(program).await;
    let writer = open(&etcd.url()).await;
    writer.set("changed", b"old").await.unwrap();
    let restored = etcd.restore_snapshot(&[]);
    let mut readers = Vec::new();
    for key in ["changed", "created", "missing"] {
        if key != "missing" {
            writer.set(key, b"lost").await.unwrap();
        }
        let reader = open(&url).await;
        reader.try_get(key).await.unwrap();
        readers.push(reader);
    }
    switch(&proxy, &restored).await;
    // This one has seen no key, so only the revision can tell it.
    let outcome = readers.pop().unwrap().try_get("k").await;
    assert_fails(outcome, StoreReset, "snapshot");
    catch_up(&restored, &etcd).await;
    for reader in readers {
        assert_fails(reader.try_get("k").await, StoreReset, "snapshot");
    }
}

pub async fn losing_nothing_is_no_reset(program: &Path) {
    let (etcd, proxy, url) = behind_a_proxy(program).await;
    let (store, other) = (open(&url).await, open(&etcd.url()).await);
    for compacts in [false, true] {
        other.set("brief", b"v").await.unwrap();
        store.get("brief").await.unwrap();
        let deletion = other.as_key_deletion().unwrap();
        deletion.delete_key("brief").await.unwrap();
        if compacts {
            compact(&etcd);
        }
        let value = compacts.to_string();
        store.set("k", value.as_bytes()).await.unwrap();
        assert_eq!(other.get("k").await.unwrap(), value);
    }
    let restored = etcd.restore_snapshot(&[]);
    switch(&proxy, &restored).await;
    assert_eq!(store.add("n", 1).await.unwrap(), 1);
}
