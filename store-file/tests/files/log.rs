//! The FileStore format.

use std::fs::{self, File};
use std::time::Duration;

use store_core::{ErrorKind, KeyCounting, KeyDeletion, KeyListing, Queues, StoreExt, StoreUrl};
use test_support::patiently;

use crate::assert_fails;
use crate::place::{Place, registry};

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
        let complaint = format!("holds the lock on {}", place.path.display());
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
        let url: StoreUrl = format!("{}?world_size=2", place.url).parse().unwrap();
        let visit = || async {
            registry()
                .open_url(url.clone().into_visitor())
                .await
                .unwrap()
        };
        let (brief, lasting) = (visit().await, visit().await);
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
