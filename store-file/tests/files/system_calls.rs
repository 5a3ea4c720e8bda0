//! Systems that lack something, made by having the kernel refuse a call to the test's own threads.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, io};

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use store_core::{ErrorKind, StoreExt};
use test_support::patiently;

use crate::assert_fails;
use crate::place::{Place, SCHEMES};

/// Runs `test` on a new thread, where `calls` fail with `errno`, as they do on threads it starts.
fn refusing(calls: &[i64], errno: i32, test: impl FnOnce() + Send) {
    let rules = calls.iter().map(|call| (*call, Vec::new())).collect();
    refusing_if(rules, errno, test);
}

fn refusing_if(rules: BTreeMap<i64, Vec<SeccompRule>>, errno: i32, test: impl FnOnce() + Send) {
    let refusal = SeccompAction::Errno(errno as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, architecture);
    let filter: BpfProgram = filter.unwrap().try_into().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            seccompiler::apply_filter(&filter).unwrap();
            test();
        });
    });
}

#[test]
fn a_file_system_without_flock_is_refused() {
    for errno in [libc::ENOSYS, libc::ENOLCK, libc::EOPNOTSUPP] {
        refusing(&[libc::SYS_flock], errno, || {
            let opened = patiently(Place::new("file").try_open(""));
            assert_fails(opened, ErrorKind::Unsupported, "does not support flock");
        });
    }
}

#[test]
fn waiters_wake_when_the_notification_limits_are_used_up() {
    let limits = [
        (libc::SYS_inotify_init1, libc::EMFILE),
        (libc::SYS_inotify_add_watch, libc::ENOSPC),
    ];
    for (scheme, (call, errno)) in SCHEMES.into_iter().flat_map(|s| limits.map(|l| (s, l))) {
        refusing(&[call], errno, || {
            patiently(async {
                let place = Place::new(scheme);
                let (waiter, writer) = (place.open("timeout=none").await, place.open("").await);
                let writing = async {
                    waiter
                        .get_for("k", Duration::from_millis(100))
                        .await
                        .unwrap_err();
                    writer.set("k", b"v").await.unwrap();
                };
                assert_eq!(tokio::join!(waiter.get("k"), writing).0.unwrap(), "v");
            });
        });
    }
}

#[test]
fn with_sync_a_write_is_acknowledged_only_once_it_is_synced() {
    let place = Place::new("sqlite");
    patiently(async {
        // It starts the log, which is synced in either mode, and keeps it open.
        let first = place.open("").await;
        first.set("k", b"v").await.unwrap();
        refusing(&[libc::SYS_fsync, libc::SYS_fdatasync], libc::EIO, || {
            patiently(async {
                place.open("").await.set("k", b"unsynced").await.unwrap();
                let synced = place.open("sync=true").await.set("k", b"synced").await;
                assert_fails(synced, ErrorKind::Io, "may or may not have been applied");
            });
        });
    });
}

#[test]
fn a_write_whose_failure_only_close_reports_fails_and_is_undone() {
    for errno in [libc::EIO, libc::ENOSPC, libc::EDQUOT] {
        let place = Place::new("file");
        patiently(async {
            let other = place.open("").await;
            other.set("k", b"old").await.unwrap();
            let before = fs::read(&place.path).unwrap();
            refusing(&[libc::SYS_close], errno, || {
                patiently(async {
                    let store = place.visit("").await;
                    let error = store.set("k", b"new").await.unwrap_err();
                    assert!(!error.outcome_unknown(), "{error}");
                    let cause = io::Error::from_raw_os_error(errno).to_string();
                    assert_fails(Err::<(), _>(error), ErrorKind::Io, &cause);
                    assert_eq!(store.get("k").await.unwrap(), "old");
                    // Joining is a write too.
                    assert_fails(place.try_open("").await, ErrorKind::Io, &cause);
                });
            });
            assert_eq!(fs::read(&place.path).unwrap(), before);
        });
    }
}

#[test]
fn a_failed_write_that_cannot_be_undone_has_an_unknown_outcome() {
    let place = Place::new("file");
    refusing(&[libc::SYS_close, libc::SYS_ftruncate], libc::EIO, || {
        patiently(async {
            let store = place.visit("").await;
            assert!(store.add("n", 1).await.unwrap_err().outcome_unknown());
            // The handle goes by what reached the file.
            assert_eq!(store.get("n").await.unwrap(), "1");
        });
    });
}

#[test]
fn a_lock_that_is_busy_with_eacces_is_waited_for() {
    let place = Place::new("file");
    refusing(&[libc::SYS_flock], libc::EACCES, || {
        let opened = patiently(place.try_open("timeout=1"));
        assert_fails(opened, ErrorKind::Timeout, "holds the lock");
    });
}

/// As beside processes that queue for the lock, and so never leave it free.
#[test]
fn a_lock_that_no_poll_finds_free_is_queued_for() {
    let polls = [libc::LOCK_SH, libc::LOCK_EX].map(|kind| {
        let operation = (kind | libc::LOCK_NB) as u64;
        let is_poll =
            SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, operation);
        SeccompRule::new(vec![is_poll.unwrap()]).unwrap()
    });
    for errno in [libc::EWOULDBLOCK, libc::EACCES] {
        let place = Place::new("file");
        refusing_if([(libc::SYS_flock, polls.to_vec())].into(), errno, || {
            patiently(async {
                let store = place.open("world_size=2&timeout=10").await;
                let writer = place.open("world_size=2&timeout=10").await;
                let (got, set) = tokio::join!(store.get("k"), writer.set("k", b"v"));
                assert_eq!((got.unwrap(), set.unwrap()), ("v".into(), ()));
                store.close().await.unwrap();
                writer.close().await.unwrap();
            });
        });
        assert!(!place.path.exists());
    }
}
