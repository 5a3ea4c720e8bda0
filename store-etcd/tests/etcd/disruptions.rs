use std::path::Path;

use futures_util::future::join_all;
use store_core::StoreExt;
use test_support::{EtcdCluster, Loss, Proxy, Signal, lose_an_answer, under_load};

use crate::{compact, open, registry};

pub async fn the_leader_dies(program: &Path) {
    let etcd = EtcdCluster::start(program, 3, &[]);
    under_load(&registry(), &etcd.url(), Loss::None, || {
        etcd.leader().kill()
    })
    .await;
}

pub async fn the_leader_hangs(program: &Path) {
    let etcd = EtcdCluster::start(program, 3, &[]);
    let stop = || etcd.leader().signal(Signal::STOP);
    under_load(&registry(), &etcd.url(), Loss::None, stop).await;
}

pub async fn a_write_whose_answer_is_lost_is_applied_once(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let proxy = Proxy::start(etcd.members[0].address()).await;
    let store = open(&format!("etcd://{}", proxy.address())).await;
    lose_an_answer(&proxy, &*store, &*open(&etcd.url()).await).await;
}

pub async fn a_wait_outlasts_the_compaction_of_its_revision(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let proxy = Proxy::start(etcd.members[0].address()).await;
    let (store, writer) = (
        open(&format!("etcd://{}", proxy.address())).await,
        open(&etcd.url()).await,
    );
    // More rounds than the poll beneath the watches could end in time.
    for round in 0..6 {
        let key = round.to_string();
        let held = proxy.hold_next_reply();
        let interfering = async {
            // The waiter's read has found the key missing, but its watch is yet to be made.
            held.await;
            for key in ["filler", &key, "filler", "filler"] {
                writer.set(key, b"v").await.unwrap();
            }
            compact(&etcd);
            proxy.pass_held_reply();
        };
        let keys = [&key];
        tokio::join!(store.wait(&keys), interfering).0.unwrap();
    }
}

pub async fn a_write_outlasts_its_lease(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let store = open(&etcd.url()).await;
    store.add("n", 1).await.unwrap();
    let leases = etcd.control("lease list");
    etcd.control(&format!("lease revoke {}", leases.lines().last().unwrap()));
    // One of these finds its receipt gone, and the others have none yet.
    let sets = join_all((0..8).map(|_| store.set("k", b"v"))).await;
    assert!(sets.iter().all(Result::is_ok), "{sets:?}");
    assert_eq!(store.add("n", 1).await.unwrap(), 2);
}

pub async fn sixty_four_handles_add_to_one_counter(program: &Path) {
    let etcd = EtcdCluster::start(program, 3, &[]);
    let adders = (0..64).map(|_| {
        let url = etcd.url();
        tokio::spawn(async move {
            let (store, mut sums) = (open(&url).await, Vec::new());
            for _ in 0..10 {
                sums.push(store.add("n", 1).await.unwrap());
            }
            sums
        })
    });
    let mut sums: Vec<_> = join_all(adders)
        .await
        .into_iter()
        .flat_map(Result::unwrap)
        .collect();
    sums.sort_unstable();
    assert_eq!(sums, Vec::from_iter(1..=640));
}
