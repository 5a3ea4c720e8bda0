//! The group for programs without a runtime.

use std::time::Duration;

use rankstore::blocking::Group;
use rankstore::{ErrorKind, Member};
use test_support::{assert_fails, reserve_port};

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
