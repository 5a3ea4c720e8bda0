//! Containers on one machine, each with a boot id or a clock of its own, that share a SQLite database.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use store_core::{Leasing, Store, StoreExt};
use test_support::{PATIENCE, Peer, Process, hold, patiently};

use crate::place::Place;
use crate::worker;

/// The shortest that a busy machine renews in time.
const TTL: Duration = Duration::from_secs(3);

pub fn with_its_own_boot_id(unshare: &Path) {
    let place = Place::new("sqlite");
    let boot_id = place.folder.path().join("boot_id");
    std::fs::write(&boot_id, "9d1c54be-7a30-4e8f-b2c6-05f1e3a8d477\n").unwrap();
    let mut container = Command::new(unshare);
    let script = r#"mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@""#;
    container.args(Peer::UNSHARE_FLAGS);
    container.args(["sh", "-c", script]).arg(boot_id);
    shares_leases(&place, container);
}

pub fn with_its_own_clock(unshare: &Path) {
    let place = Place::new("sqlite");
    let mut container = Command::new(unshare);
    container.args(Peer::UNSHARE_FLAGS);
    container.args(["--time", "--monotonic=86400", "--kill-child"]);
    shares_leases(&place, container);
}

fn shares_leases(place: &Place, mut container: Command) {
    patiently(async {
        let store = place.open("").await;
        let leasing = store.capability::<dyn Leasing>().unwrap();
        let _outside = hold(&*store, "outside", PATIENCE).await;
        let mut inside = Process::spawn(container.args(worker::arguments("lease", &place.url, 0)));
        inside.say("");
        assert_eq!(inside.next_line(), "sees 1, takes outside: false");

        let taken = leasing.acquire_lease("inside", b"", TTL).await.unwrap();
        assert!(taken.is_none());
        let both = leasing.leases("").await.unwrap();
        assert_eq!(both.len(), 2);
        drop(inside);
        let left = leasing.leases_changed(&both, PATIENCE).await.unwrap();
        assert_eq!(
            Vec::from_iter(left.iter().map(|(name, ..)| name)),
            ["outside"]
        );
    });
}

/// The container's side. It holds a lease until it is killed.
pub async fn contend(store: &dyn Store) {
    let leasing = store.capability::<dyn Leasing>().unwrap();
    let seen = leasing.leases("").await.unwrap().len();
    let _inside = hold(store, "inside", TTL).await;
    let outside = leasing.acquire_lease("outside", b"", TTL).await.unwrap();
    println!("sees {seen}, takes outside: {}", outside.is_some());
    std::future::pending().await
}
