//! Systems that lack something, made by having the kernel refuse a call to the test's own threads.

use std::time::Duration;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use store_core::{ErrorKind, StoreExt};
use test_support::patiently;

use crate::assert_fails;
use crate::place::{Place, SCHEMES};

/// Runs `test` on a new thread, where `calls` fail with `errno`, as they do on threads it starts.
fn refusing(calls: &[i64], errno: i32, test: impl FnOnce() + Send) {
    let rules = calls.iter().map(|call| (*call, Vec::new())).collect();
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
