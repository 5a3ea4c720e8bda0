//! The group for programs without a runtime.

use std::time::Duration;

use rankstore::blocking::Group;
use rankstore::{ErrorKind, Member};
use test_support::{assert_fails, patiently, reserve_port};

#[test]
fn threads_without_a_runtime_share_an_id_through_a_host_that_drops_its_group() {
    let (_reserved, port) = reserve_port();
    let ranks = Vec::from_iter((0..3).map(|rank| {
        std::thread::spawn(move || {
            let url = format!("tcp://127.0.0.1:{port}?rank={rank}");
            let mut group = Group::join(&url, "nccl", Member::new(rank, 3)?)?;
            group.barrier()?;
            assert_eq!(group.gather(1, b"")?.is_some(), rank == 1);
            assert_eq!(group.all_gather(&[rank as u8])?.concat(), [0, 1, 2]);
            group.broadcast(0, &[rank as u8 + 7; 128])
        })
    }));
    for rank in ranks {
        assert_eq!(rank.join().unwrap().unwrap(), &[7; 128][..]);
    }
}

#[tokio::test]
async fn it_does_not_panic_within_a_runtime() {
    let member = Member::new(1, 2).unwrap().with_timeout(Duration::ZERO);
    assert_fails(
        Group::join("hash://", "g", member),
        ErrorKind::Timeout,
        "rank 0 is missing",
    );
}

#[test]
fn closing_leaves_no_key() {
    let url = "hash://closing";
    let store = patiently(rankstore::open(url)).unwrap();
    let keys = || patiently(store.as_key_listing().unwrap().list_keys("")).unwrap();
    let mut group = Group::join(url, "g", Member::new(0, 1).unwrap()).unwrap();
    group.barrier().unwrap();
    assert!(!keys().is_empty());
    group.close().unwrap();
    assert_eq!(keys(), [""; 0]);
}

#[test]
fn a_store_that_is_given_stays_open() {
    let store = std::sync::Arc::new(rankstore::HashStore::new());
    let join = |rank| Group::join_on(store.clone(), "g", Member::new(rank, 2)?);
    let gather = |rank| join(rank)?.all_gather(&[rank as u8]);
    std::thread::scope(|scope| {
        scope.spawn(|| gather(1).unwrap());
        assert_eq!(gather(0).unwrap().concat(), [0, 1]);
    });
    assert_eq!(
        patiently(rankstore::Store::add(&*store, "n", 1)).unwrap(),
        1
    );
}
