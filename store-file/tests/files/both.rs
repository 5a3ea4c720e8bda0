//! Faults that both formats must meet alike.

use std::fs;
use std::path::Path;
use std::time::Duration;

use futures_util::FutureExt;
use store_core::{ErrorKind, KeyCounting, KeyListing, Queues, StoreExt};
use test_support::patiently;

use crate::assert_fails;
use crate::place::{Place, SCHEMES, registry};

#[test]
fn removing_the_file_or_its_folder_fails_calls_and_waiters() {
    let removals: [fn(&Place); 3] = [
        |place| fs::remove_file(&place.path).unwrap(),
        |place| fs::remove_dir_all(&place.folder).unwrap(),
        |place| {
            let copy = place.folder.path().join("copy");
            fs::copy(&place.path, &copy).unwrap();
            fs::rename(copy, &place.path).unwrap();
        },
    ];
    for (scheme, remove) in SCHEMES.into_iter().flat_map(|s| removals.map(|r| (s, r))) {
        patiently(async {
            let place = Place::new(scheme);
            let store = place.open("timeout=none").await;
            let removing = async {
                store
                    .get_for("k", Duration::from_millis(50))
                    .await
                    .unwrap_err();
                remove(&place);
            };
            let (waited, ()) = tokio::join!(store.get("k"), removing);
            let complaint = format!("{:?} was removed", place.path);
            assert_fails(waited, ErrorKind::StoreReset, &complaint);
            assert_fails(
                store.set("k", b"v").await,
                ErrorKind::StoreReset,
                &complaint,
            );
            store.close().await.unwrap();
        });
    }
}

#[test]
fn a_file_that_is_no_store_is_refused_and_untouched() {
    let mut rng = fastrand::Rng::with_seed(1);
    let int32s = |numbers: &[u32]| numbers.iter().flat_map(|n| n.to_le_bytes()).collect();
    let strangers: [Vec<u8>; 10] = [
        b"\n".to_vec(),
        b"hi\n".to_vec(),
        b"epoch,loss\r\n1,0.5\r\n".repeat(100),
        b"PK\x03\x04 a checkpoint".repeat(100),
        vec![0; 8],
        vec![0; 4096],
        // These two begin as a record of the key "" would.
        int32s(&[5, 47, 1 << 20, 7]),
        [&b"\x01\0\0\0/\0\0\0\0"[..], b"and then text"].concat(),
        int32s(&[9])
            .into_iter()
            .chain(*b"refcoin")
            .collect::<Vec<u8>>(),
        (0..100_000).map(|_| rng.u8(..)).collect(),
    ];
    for (scheme, stranger) in SCHEMES
        .into_iter()
        .flat_map(|s| strangers.iter().map(move |f| (s, f)))
    {
        let place = Place::new(scheme);
        fs::write(&place.path, stranger).unwrap();
        let opened = patiently(place.try_open("world_size=1"));
        assert_fails(
            opened,
            ErrorKind::CorruptData,
            &format!("{:?} is not a", place.path),
        );
        assert_eq!(&fs::read(&place.path).unwrap(), stranger);
        assert_eq!(place.folder.path().read_dir().unwrap().count(), 1);
    }
}

#[test]
fn each_format_refuses_the_other() {
    for [written, opened] in [["file", "sqlite"], ["sqlite", "file"]] {
        patiently(async {
            let place = Place::new(written);
            let store = place.open("").await;
            store.set("k", &[7; 1000]).await.unwrap();
            store.close().await.unwrap();
            let before = fs::read(&place.path).unwrap();
            let wrong = registry()
                .open(&place.url.replacen(written, opened, 1))
                .await;
            assert_fails(wrong, ErrorKind::CorruptData, "left untouched");
            assert_eq!(fs::read(&place.path).unwrap(), before);
        });
    }
}

#[test]
fn a_path_where_no_store_can_be_is_named_with_the_cause() {
    for scheme in SCHEMES {
        let place = Place::new(scheme);
        let folder = place.folder.path().display();
        let _socket = std::os::unix::net::UnixListener::bind(format!("{folder}/socket")).unwrap();
        for (path, cause) in [
            (
                format!("{folder}/no/store"),
                format!("the folder \"{folder}/no\" does not exist"),
            ),
            (format!("{folder}"), "it is a folder".into()),
            (
                format!("{folder}/socket"),
                "it is not a regular file".into(),
            ),
            (format!("{folder}/socket/store"), "Not a directory".into()),
        ] {
            let opened = patiently(registry().open(&format!("{scheme}://{path}")));
            assert_fails(opened, ErrorKind::Io, &format!("{path:?}: {cause}"));
        }
        let mistyped = patiently(place.try_open("wrold_size=2"));
        assert_fails(mistyped, ErrorKind::BadUrl, "world_size");
        assert!(!place.path.exists());
    }
}

/// Keeps writers out and lets readers in, until it is dropped.
fn lock_out_writers(scheme: &str, path: &Path) -> Box<dyn Send> {
    if scheme == "file" {
        let holder = fs::File::open(path).unwrap();
        fs2::FileExt::lock_shared(&holder).unwrap();
        return Box::new(holder);
    }
    let holder = rusqlite::Connection::open(path).unwrap();
    holder.execute_batch("BEGIN IMMEDIATE").unwrap();
    Box::new(holder)
}

fn reads_answer_while_writes_wait(scheme: &str) {
    let place = Place::new(scheme);
    patiently(async {
        let store = place.open("timeout=none").await;
        store.set("k", b"v").await.unwrap();
        let holder = lock_out_writers(scheme, &place.path);
        let mut writes = [1, 10, 100].map(|delta| store.add("n", delta));
        for write in &mut writes {
            assert!(write.now_or_never().is_none());
        }

        let soon = Duration::from_secs(5);
        assert_eq!(store.get_for("k", soon).await.unwrap(), "v");
        store.wait_for(&["k"], soon).await.unwrap();
        let missed = store.get_for("n", Duration::from_millis(100)).await;
        let text = assert_fails(missed, ErrorKind::Timeout, "waiting for \"n\"");
        assert!(!text.contains("lock"), "{text}");
        assert!(store.check(&["k"]).await.unwrap());
        let listing = store.capability::<dyn KeyListing>().unwrap();
        assert_eq!(listing.list_keys("").await.unwrap(), ["k"]);
        let counting = store.capability::<dyn KeyCounting>().unwrap();
        assert_eq!(counting.num_keys().await.unwrap(), 1);
        if scheme == "sqlite" {
            let queues = store.capability::<dyn Queues>().unwrap();
            assert_eq!(queues.queue_len("q").await.unwrap(), 0);
            assert_eq!(queues.queue_try_pop("q").await.unwrap(), None);
        }

        drop(holder);
        for (write, sum) in writes.into_iter().zip([1, 11, 111]) {
            assert_eq!(write.await.unwrap(), sum);
        }
    });
}

#[test]
fn reads_answer_while_the_handles_writes_wait_on_file() {
    reads_answer_while_writes_wait("file");
}

#[test]
fn reads_answer_while_the_handles_writes_wait_on_sqlite() {
    reads_answer_while_writes_wait("sqlite");
}

#[test]
fn control_characters_in_a_path_are_escaped() {
    let (name, encoded) = ("a\x1b\n\u{9b}\u{202e}z", "a%1B%0A%C2%9B%E2%80%AEz");
    let assert_escaped = |error: store_core::Error| {
        let text = error.to_string();
        let (message, _url) = text.split_once("(store").unwrap();
        assert!(
            message.contains(r"a\u{1b}\n\u{9b}\u{202e}z")
                && message.bytes().all(|byte| (b' '..=b'~').contains(&byte)),
            "{message:?}"
        );
    };
    for scheme in SCHEMES {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(name);
        let url = format!("{scheme}://{}/{encoded}", folder.path().display());
        let open = async |rest: &str| registry().open(&format!("{url}{rest}")).await;
        patiently(async {
            assert_escaped(open("/no/store").await.unwrap_err());
            // SQLite refuses so long a path itself, and quotes it.
            let deep = format!("/{}", "d".repeat(200)).repeat(3);
            fs::create_dir_all(format!("{}-{deep}", path.display())).unwrap();
            if scheme == "sqlite" {
                assert_escaped(open(&format!("-{deep}/store")).await.unwrap_err());
            }
            fs::write(&path, "no store").unwrap();
            assert_escaped(open("").await.unwrap_err());
            fs::remove_file(&path).unwrap();

            let store = open("?timeout=1").await.unwrap();
            let holder = lock_out_writers(scheme, &path);
            assert_escaped(store.set("k", b"v").await.unwrap_err());
            drop(holder);
            fs::remove_file(&path).unwrap();
            assert_escaped(store.set("k", b"v").await.unwrap_err());
        });
    }
}
