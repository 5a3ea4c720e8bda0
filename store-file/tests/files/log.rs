//! The FileStore format.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::Duration;

use store_core::{ErrorKind, KeyCounting, KeyDeletion, KeyListing, Queues, StoreExt};
use test_support::{Process, patiently};

use crate::assert_fails;
use crate::place::Place;

fn record(name: &str, value: &str) -> Vec<u8> {
    let field = |text: &str| [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
    [field(name), field(value)].concat()
}

#[test]
fn it_writes_the_bytes_that_pytorch_does() {
    // Captured from PyTorch 2.16, after the same calls.
    let captured = "09000000726566636f756e742f0100000031020000002f6b020000007631020000002f6e01000000\
                    35020000002f6b020000007632030000002d2f6b0000000008000000636c65616e75702f01000000\
                    3109000000726566636f756e742f0100000030";
    let place = Place::new("file");
    patiently(async {
        let store = place.open("world_size=2").await;
        store.set("k", b"v1").await.unwrap();
        store.add("n", 5).await.unwrap();
        store.compare_set("k", b"v1", b"v2").await.unwrap();
        store.compare_set("k", b"zz", b"v3").await.unwrap();
        let deletion = store.capability::<dyn KeyDeletion>().unwrap();
        deletion.delete_key("k").await.unwrap();
        assert_fails(
            store.capability::<dyn Queues>(),
            ErrorKind::Unsupported,
            "Queues",
        );
        store.close().await.unwrap();
    });
    assert_eq!(hex::encode(fs::read(&place.path).unwrap()), captured);
}

#[test]
fn a_tail_torn_at_any_offset_is_ignored_by_readers_and_mended_by_writers() {
    let whole = [record("refcount/", "1"), record("/kept", "yes")].concat();
    let last_records = [
        record("/a key that is longer than the part looked at", "value"),
        record("-/kept", ""),
        record("cleanup/", "10"),
        record("refcount/", "10"),
    ];
    patiently(async {
        for last in last_records {
            for cut in 1..last.len() {
                let place = Place::new("file");
                fs::write(&place.path, &whole).unwrap();
                let early = place.open("").await;
                let intact = fs::read(&place.path).unwrap();
                let torn = [&intact[..], &last[..cut]].concat();
                fs::write(&place.path, &torn).unwrap();

                let listing = early.capability::<dyn KeyListing>().unwrap();
                assert_eq!(listing.list_keys("").await.unwrap(), ["kept"]);
                assert_eq!(fs::read(&place.path).unwrap(), torn);
                early.set("new", b"v").await.unwrap();
                assert_eq!(
                    fs::read(&place.path).unwrap(),
                    [intact, record("/new", "v")].concat()
                );

                fs::write(&place.path, &torn).unwrap();
                assert_eq!(place.open("").await.get("kept").await.unwrap(), "yes");
            }
        }
    });
}

#[test]
fn a_torn_first_record_is_mended_too() {
    let first = record("refcount/", "1");
    patiently(async {
        for cut in 0..first.len() {
            let place = Place::new("file");
            fs::write(&place.path, &first[..cut]).unwrap();
            let _store = place.open("").await;
            assert_eq!(fs::read(&place.path).unwrap(), first);
        }
    });
}

#[test]
fn damage_that_is_no_torn_record_is_reported_and_not_cut() {
    let place = Place::new("file");
    let damaged = [
        record("refcount/", "1"),
        b"a stray log line\n".to_vec(),
        record("/k", "v"),
    ]
    .concat();
    fs::write(&place.path, &damaged).unwrap();
    assert_fails(
        patiently(place.try_open("")),
        ErrorKind::CorruptData,
        "from byte 18",
    );
    assert_eq!(fs::read(&place.path).unwrap(), damaged);
}

#[test]
fn a_damaged_length_does_not_cost_the_records_behind_it() {
    let records = [
        record("refcount/", "1"),
        record("/a", "1"),
        record("/b", "2"),
    ];
    // The second byte of the name's length, and of the value's.
    for offset in [19, 25] {
        let place = Place::new("file");
        let mut damaged = records.concat();
        damaged[offset] = 1;
        fs::write(&place.path, &damaged).unwrap();
        let opened = patiently(place.try_open(""));
        assert_fails(opened, ErrorKind::CorruptData, "from byte 18");
        assert_eq!(fs::read(&place.path).unwrap(), damaged);
    }
}

#[test]
fn a_torn_value_that_is_itself_a_log_is_reported_with_a_way_out_that_works() {
    let place = Place::new("file");
    patiently(async {
        let early = place.open("").await;
        early.set("kept", b"yes").await.unwrap();
        let inner = String::from_utf8(record("/inner", "v")).unwrap();
        let outer = record("/copy", &inner.repeat(3));
        let intact = fs::read(&place.path).unwrap();
        let torn = [&intact, &outer[..outer.len() - inner.len()]].concat();
        fs::write(&place.path, &torn).unwrap();

        let cause = "a writer died";
        assert_fails(early.get("kept").await, ErrorKind::CorruptData, cause);
        let text = assert_fails(early.set("k", b"v").await, ErrorKind::CorruptData, cause);
        assert_eq!(fs::read(&place.path).unwrap(), torn);

        let command = text.split('`').nth(1).unwrap();
        let script = format!("{command} \"$0\"");
        Process::spawn(Command::new("sh").args(["-c", &script]).arg(&place.path)).succeed();
        assert_eq!(fs::read(&place.path).unwrap(), intact);
        early.set("k", b"v").await.unwrap();
        let values = place.open("").await.multi_get(&["kept", "k"]).await;
        assert_eq!(values.unwrap(), ["yes", "v"]);
    });
}

#[test]
fn a_tail_that_was_judged_torn_is_judged_again_once_it_changes() {
    let place = Place::new("file");
    patiently(async {
        let store = place.open("").await;
        let tear = || {
            let whole = fs::read(&place.path).unwrap();
            let torn = [&whole, &record("/torn", &"x".repeat(100))[..20]].concat();
            fs::write(&place.path, &torn).unwrap();
            (whole, torn)
        };
        // Another handle mends it, and writes as many bytes.
        let (whole, _) = tear();
        assert_eq!(store.try_get("k").await.unwrap(), None);
        fs::write(&place.path, [whole, record("/k", "0123456789")].concat()).unwrap();
        assert_eq!(store.try_get("k").await.unwrap().unwrap(), "0123456789");

        // PyTorch's `set` writes behind it, and that must not be cut off.
        let (_, torn) = tear();
        assert_eq!(store.try_get("torn").await.unwrap(), None);
        fs::write(&place.path, [torn, record("/theirs", "v")].concat()).unwrap();
        assert_fails(
            store.set("k", b"v").await,
            ErrorKind::CorruptData,
            "untouched",
        );
    });
}

#[test]
fn a_lock_that_comes_after_its_call_gave_up_is_released() {
    let place = Place::new("file");
    patiently(async {
        let (hasty, closed) = (
            place.open("timeout=1").await,
            place.visit("timeout=1").await,
        );
        let holder = File::open(&place.path).unwrap();
        fs2::FileExt::lock_exclusive(&holder).unwrap();
        let outcomes = tokio::join!(hasty.add("n", 1), closed.add("n", 1), async {
            place.try_open("timeout=1").await.map(|_| 0)
        });
        for outcome in <[_; 3]>::from(outcomes) {
            assert_fails(outcome, ErrorKind::Timeout, "holds the lock");
        }
        closed.close().await.unwrap();
        fs2::FileExt::unlock(&holder).unwrap();
        let other = place.open("").await;
        for sum in 1..100 {
            assert_eq!(other.add("n", 1).await.unwrap(), sum);
        }
    });
}

/// PyTorch's processes wait there, so one that only polled might never find the lock free.
#[test]
fn a_writer_queues_for_the_lock_in_the_kernel() {
    let place = Place::new("file");
    patiently(async {
        let store = place.open("").await;
        let holder = File::open(&place.path).unwrap();
        fs2::FileExt::lock_exclusive(&holder).unwrap();
        let inode = format!(":{} ", holder.metadata().unwrap().ino());
        let adding = tokio::spawn(async move { store.add("n", 1).await });
        test_support::eventually("the writer is queued", || {
            let locks = std::fs::read_to_string("/proc/locks").unwrap();
            (locks.lines()).any(|lock| lock.contains("->") && lock.contains(&inode))
        });
        fs2::FileExt::unlock(&holder).unwrap();
        assert_eq!(adding.await.unwrap().unwrap(), 1);
    });
}

#[test]
fn bookkeeping_and_unknown_names_are_neither_counted_nor_listed() {
    let place = Place::new("file");
    let names = ["refcount/", "cleanup/", "#meta", "-#ext", "", "/k"];
    fs::write(&place.path, names.map(|name| record(name, "1")).concat()).unwrap();
    patiently(async {
        let store = place.open("").await;
        let counting = store.capability::<dyn KeyCounting>().unwrap();
        assert_eq!(counting.num_keys().await.unwrap(), 1);
    });
}

#[test]
fn a_file_that_was_emptied_is_a_reset() {
    let place = Place::new("file");
    patiently(async {
        let store = place.open("").await;
        fs::write(&place.path, "").unwrap();
        assert_fails(store.try_get("k").await, ErrorKind::StoreReset, "replaced");
    });
}

#[test]
fn a_lock_that_is_never_released_is_named_at_the_deadline() {
    let place = Place::new("file");
    patiently(async {
        let store = place.open("timeout=1").await;
        let holder = File::open(&place.path).unwrap();
        fs2::FileExt::lock_exclusive(&holder).unwrap();
        let outcomes = tokio::join!(
            store.set("k", b"v"),
            store.wait_for(&["k"], Duration::ZERO),
            async { store.get("k").await.map(drop) },
            async { place.try_open("timeout=1").await.map(drop) },
        );
        let complaint = format!("holds the lock on {:?}", place.path);
        for outcome in <[_; 4]>::from(outcomes)
            .into_iter()
            .chain([store.close().await])
        {
            assert_fails(outcome, ErrorKind::Timeout, &complaint);
        }
    });
}

#[test]
fn the_last_of_the_world_to_close_removes_the_file_and_visitors_do_not_count() {
    let place = Place::new("file");
    patiently(async {
        let (brief, lasting) = (
            place.visit("world_size=2").await,
            place.visit("world_size=2").await,
        );
        brief.set("k", b"v").await.unwrap();
        brief.close().await.unwrap();
        for is_last in [false, true] {
            let rank = place.open("world_size=2").await;
            assert_eq!(rank.get("k").await.unwrap(), "v");
            rank.close().await.unwrap();
            assert_eq!(place.path.exists(), !is_last);
        }
        lasting.close().await.unwrap();

        place.open("").await.close().await.unwrap();
        assert!(place.path.exists(), "without world_size the file stays");
        drop(place.open("world_size=2").await);
        while place.path.exists() {
            tokio::task::yield_now().await;
        }
    });
}
