//! Leases in a SQLite database.

use futures_util::{StreamExt, stream};
use rusqlite::Connection;
use store_core::ErrorKind;
use test_support::{PATIENCE, assert_fails, hold, patiently};

use crate::place::Place;

#[test]
fn a_database_without_the_table_gains_it_and_stays_at_version_1() {
    let place = Place::new("sqlite");
    std::fs::write(&place.path, include_bytes!("data/version-1.sqlite")).unwrap();
    patiently(async {
        let (store, watcher) = (place.open("").await, place.open("").await);
        let watcher = watcher.as_leasing().unwrap();
        let none = watcher.leases("").await.unwrap();
        let _lease = hold(&*store, "l", PATIENCE).await;
        assert_eq!(
            watcher.leases_changed(&none, PATIENCE).await.unwrap().len(),
            1
        );
    });
    let connection = Connection::open(&place.path).unwrap();
    let version = connection.pragma_query_value(None, "user_version", |row| row.get(0));
    assert_eq!(version, Ok(1));
}

#[test]
fn a_lease_from_an_earlier_boot_is_over_and_its_token_is_not_reused() {
    let place = Place::new("sqlite");
    patiently(async {
        let store = place.open("").await;
        let old = hold(&*store, "l", PATIENCE).await;
        let connection = Connection::open(&place.path).unwrap();
        connection
            .execute_batch("UPDATE leases SET boot = 'earlier'")
            .unwrap();
        assert!(
            store
                .as_leasing()
                .unwrap()
                .leases("")
                .await
                .unwrap()
                .is_empty()
        );
        assert!(hold(&*store, "l", PATIENCE).await.token() > old.token());
    });
}

#[test]
fn a_handle_that_writes_without_a_pause_gives_way_to_its_leases() {
    const LEASES: usize = 10;
    let place = Place::new("sqlite");
    patiently(async {
        let store = place.open("").await;
        let keys = Vec::from_iter((0..20_000).map(|n| n.to_string()));
        let pairs = Vec::from_iter(keys.iter().map(|key| (&**key, &b""[..])));
        // Each request for a lease waits for a write or two, and not for a chance gap between them.
        let writing = stream::iter(0..5 * LEASES).for_each_concurrent(4, async |_| {
            store.multi_set(&pairs).await.unwrap();
        });
        let leasing = async {
            for _ in 0..LEASES {
                hold(&*store, "l", PATIENCE).await.release().await.unwrap();
            }
        };
        tokio::select! {
            () = writing => panic!("the leases were kept waiting"),
            () = leasing => {}
        }
    });
}

#[test]
fn closing_closes_the_connection_for_renewals_too() {
    let place = Place::new("sqlite");
    patiently(async {
        let store = place.open("").await;
        let _lease = hold(&*store, "l", PATIENCE).await;
        store.close().await.unwrap();
        assert_eq!(place.folder.path().read_dir().unwrap().count(), 1);
    });
}

#[test]
fn a_lease_does_not_bring_back_a_database_that_was_removed() {
    let place = Place::new("sqlite");
    patiently(async {
        let store = place.open("").await;
        std::fs::remove_file(&place.path).unwrap();
        let acquiring = store
            .as_leasing()
            .unwrap()
            .acquire_lease("l", b"", PATIENCE);
        assert_fails(acquiring.await, ErrorKind::StoreReset, "was removed");
        assert!(!place.path.exists());
    });
}
