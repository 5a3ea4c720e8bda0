//! The SQLite format.

use std::fs;
use std::time::Duration;

use rusqlite::Connection;
use store_core::{ErrorKind, KeyListing, Queues, StoreExt};
use test_support::patiently;

use crate::assert_fails;
use crate::place::Place;

const VERSION_1: &[u8] = include_bytes!("data/version-1.sqlite");

#[test]
fn a_database_of_version_1_opens_whole() {
    let place = Place::new("sqlite");
    fs::write(&place.path, VERSION_1).unwrap();
    patiently(async {
        let store = place.open("").await;
        let listing = store.capability::<dyn KeyListing>().unwrap();
        let keys = listing.list_keys("").await.unwrap();
        assert_eq!(keys, ["", "a\0b", "counter", "job/\u{e9}"]);
        let values = store.multi_get(&keys).await.unwrap();
        assert_eq!(values, [&b"empty key"[..], b"", b"-7", b"\0\xff"]);
        assert_eq!(store.add("counter", 8).await.unwrap(), 1);
        let queues = store.capability::<dyn Queues>().unwrap();
        queues.queue_push("work", b"third").await.unwrap();
        for item in ["first", "second", "third"] {
            assert_eq!(queues.queue_pop("work").await.unwrap(), item);
        }
    });
}

fn files(place: &Place) -> Vec<(std::path::PathBuf, Vec<u8>)> {
    let paths = place
        .folder
        .path()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    // The shared-memory index holds no data, and any reader may rebuild it.
    let paths = paths.filter(|path| !path.to_string_lossy().ends_with("-shm"));
    let mut files: Vec<_> = paths
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect();
    files.sort();
    files
}

#[test]
fn another_applications_database_or_a_newer_one_is_refused_and_untouched() {
    let stranger = "another application's database";
    for (start, sql, keeps_log, complaint) in [
        (
            &[][..],
            "CREATE TABLE entries (key, value)",
            false,
            stranger,
        ),
        (&[], "PRAGMA application_id = 7", false, stranger),
        (&[], "PRAGMA user_version = 1", false, stranger),
        (
            &[],
            "PRAGMA journal_mode = WAL; CREATE TABLE t (x)",
            false,
            stranger,
        ),
        (
            &[],
            "PRAGMA journal_mode = WAL; CREATE TABLE t (x)",
            true,
            stranger,
        ),
        (
            VERSION_1,
            "PRAGMA user_version = 2",
            false,
            "schema version 2",
        ),
        (
            VERSION_1,
            "PRAGMA user_version = 2",
            true,
            "schema version 2",
        ),
    ] {
        let place = Place::new("sqlite");
        fs::write(&place.path, start).unwrap();
        let connection = Connection::open(&place.path).unwrap();
        let no_checkpoint = rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
        connection.set_db_config(no_checkpoint, keeps_log).unwrap();
        connection.execute_batch(sql).unwrap();
        drop(connection);
        let before = files(&place);
        assert_fails(
            patiently(place.try_open("")),
            ErrorKind::CorruptData,
            complaint,
        );
        assert!(files(&place) == before, "{sql}: the files changed");
    }
}

#[test]
fn a_busy_database_is_waited_for_and_named_at_the_deadline() {
    let place = Place::new("sqlite");
    patiently(async {
        let (hasty, patient) = (place.open("timeout=1").await, place.open("").await);
        let holder = Connection::open(&place.path).unwrap();
        holder.execute_batch("BEGIN IMMEDIATE").unwrap();
        let releasing = async {
            let complaint = format!("holds the lock on {:?}", place.path);
            assert_fails(hasty.add("n", 1).await, ErrorKind::Timeout, &complaint);
            assert_eq!(hasty.try_get("n").await.unwrap(), None);
            holder.execute_batch("COMMIT").unwrap();
        };
        assert_eq!(tokio::join!(patient.add("n", 5), releasing).0.unwrap(), 5);
    });
}

#[test]
fn a_pop_that_timed_out_on_the_lock_gives_up() {
    let place = Place::new("sqlite");
    patiently(async {
        let (hasty, patient) = (place.open("timeout=1").await, place.open("").await);
        let [hasty, patient] = [&hasty, &patient].map(|s| s.capability::<dyn Queues>().unwrap());
        patient.queue_push("q", b"item").await.unwrap();
        let holder = Connection::open(&place.path).unwrap();
        holder.execute_batch("BEGIN IMMEDIATE").unwrap();
        assert_fails(hasty.queue_try_pop("q").await, ErrorKind::Timeout, "lock");
        // This waits for any pop in flight.
        assert_eq!(hasty.queue_len("q").await.unwrap(), 1);
        holder.execute_batch("COMMIT").unwrap();
        assert_eq!(patient.queue_pop("q").await.unwrap(), "item");
    });
}

#[test]
fn a_pop_behind_a_waiting_write_gives_up_too() {
    let place = Place::new("sqlite");
    patiently(async {
        let store = place.open("timeout=none").await;
        let queues = store.capability::<dyn Queues>().unwrap();
        queues.queue_push("q", b"item").await.unwrap();
        let holder = Connection::open(&place.path).unwrap();
        holder.execute_batch("BEGIN IMMEDIATE").unwrap();
        let popping = async {
            let popped = queues.queue_pop_for("q", Duration::ZERO).await;
            assert_fails(popped, ErrorKind::Timeout, "lock");
            assert_eq!(queues.queue_len("q").await.unwrap(), 1);
            holder.execute_batch("COMMIT").unwrap();
        };
        tokio::join!(store.set("k", b"v"), popping).0.unwrap();
    });
}

#[test]
fn a_long_read_by_another_program_holds_up_no_write_and_the_log_shrinks_after_it() {
    let place = Place::new("sqlite");
    let log_len = || {
        fs::metadata(format!("{}-wal", place.path.display()))
            .unwrap()
            .len()
    };
    patiently(async {
        let store = place.open("").await;
        let reader = Connection::open(&place.path).unwrap();
        reader.execute_batch("BEGIN").unwrap();
        reader
            .pragma_query(None, "user_version", |_| Ok(()))
            .unwrap();
        for byte in 0..20 {
            store.set("k", &vec![byte; 1 << 20]).await.unwrap();
        }
        assert!(log_len() > 20 << 20);
        reader.execute_batch("COMMIT").unwrap();
        for byte in 0..20 {
            store.set("k", &vec![byte; 1 << 20]).await.unwrap();
        }
        assert!(log_len() < 10 << 20, "{} bytes", log_len());
    });
}

#[test]
fn removing_the_log_is_a_reset() {
    let place = Place::new("sqlite");
    patiently(async {
        let store = place.open("").await;
        fs::remove_file(format!("{}-wal", place.path.display())).unwrap();
        let set = store.set("k", b"v").await;
        assert_fails(set, ErrorKind::StoreReset, "-wal\" was removed");
    });
}

/// Leaves at `place` what a crash amid `sql` would.
fn crash_amid(place: &Place, committed: &str, sql: &str) {
    let original = Place::new("sqlite");
    let connection = Connection::open(&original.path).unwrap();
    connection.execute_batch(committed).unwrap();
    let spilling = "INSERT INTO t VALUES (zeroblob(1000000))";
    let script = format!("PRAGMA cache_size = 1; BEGIN; {sql}; {spilling}");
    connection.execute_batch(&script).unwrap();
    for suffix in ["", "-journal"] {
        let [from, to] =
            [&original, place].map(|place| format!("{}{suffix}", place.path.display()));
        fs::copy(from, to).unwrap();
    }
}

#[test]
fn a_strangers_crashed_transaction_is_not_rolled_back_but_a_crashed_creation_is() {
    let place = Place::new("sqlite");
    crash_amid(&place, "CREATE TABLE t (x)", "");
    let before = files(&place);
    let opened = patiently(place.try_open(""));
    assert_fails(opened, ErrorKind::CorruptData, "another application's");
    assert!(files(&place) == before, "the files changed");

    let place = Place::new("sqlite");
    crash_amid(&place, "", "CREATE TABLE t (x)");
    let sum = patiently(async { place.open("").await.add("n", 1).await });
    assert_eq!(sum.unwrap(), 1);
}

#[test]
fn a_link_is_judged_by_its_target() {
    let place = Place::new("sqlite");
    std::os::unix::fs::symlink("no/store", &place.path).unwrap();
    let opened = patiently(place.try_open(""));
    assert_fails(opened, ErrorKind::Io, "/no\" does not exist");
}

#[test]
fn data_outlasts_its_handles_whatever_the_world_size() {
    let place = Place::new("sqlite");
    patiently(async {
        for sum in 1..3 {
            let store = place.open("world_size=1").await;
            assert_eq!(store.add("n", 1).await.unwrap(), sum);
            store.close().await.unwrap();
            assert_eq!(files(&place).len(), 1, "closing folds the log in");
        }
    });
}

#[test]
fn a_queue_longer_than_one_transaction_goes_with_its_prefix() {
    let place = Place::new("sqlite");
    patiently(async {
        let store = place.open("").await;
        let queues = store.capability::<dyn Queues>().unwrap();
        for queue in ["job/q"; 2001].into_iter().chain(["jobs"]) {
            queues.queue_push(queue, b"").await.unwrap();
        }
        let deletion = store.as_prefix_deletion().unwrap();
        assert_eq!(deletion.delete_prefix("job/").await.unwrap(), 0);
        assert_eq!(queues.queue_len("job/q").await.unwrap(), 0);
        assert_eq!(queues.queue_len("jobs").await.unwrap(), 1);
    });
}
