//! Real processes on one file. This program is its own worker.

mod containers;
mod disks;
mod growth;
#[path = "../place/mod.rs"]
mod place;
mod pytorch;
mod races;
mod worker;

use std::process::ExitCode;

use test_support::{Peer, Tests};

fn main() -> ExitCode {
    if let Some(status) = worker::run_if_asked() {
        return status;
    }
    let mut tests = Tests::default();
    for scheme in place::SCHEMES {
        let name = |test| format!("{scheme}::{test}");
        tests.add(&name("processes_create_one_file_and_count_exactly"), || {
            races::create_and_count(scheme)
        });
        tests.add(&name("acknowledged_writes_survive_kill_9"), || {
            races::kill_writers(scheme)
        });
        tests.add_with(
            &name("a_full_or_read_only_disk_loses_nothing"),
            Peer::Unshare,
            |unshare| {
                disks::in_a_private_mount_namespace(&unshare, scheme);
            },
        );
    }
    tests.add(
        "sqlite::eight_writers_keep_the_log_short",
        growth::write_ahead_log,
    );
    tests.add_with(
        "sqlite::a_container_with_its_own_boot_id_shares_leases",
        Peer::Unshare,
        |unshare| containers::with_its_own_boot_id(&unshare),
    );
    tests.add_with(
        "sqlite::a_container_with_its_own_clock_shares_leases",
        Peer::Unshare,
        |unshare| containers::with_its_own_clock(&unshare),
    );
    if cfg!(target_os = "linux") {
        tests.add("file::a_torn_tail_is_scanned_once", growth::torn_tail);
    }
    for (version, peer) in [("pytorch", Peer::Torch), ("pytorch_2_3", Peer::OldTorch)] {
        let name = |test| format!("{version}::{test}");
        tests.add_with(&name("both_add_to_one_counter"), peer, pytorch::one_counter);
        tests.add_with(
            &name("both_read_and_wake_each_other"),
            peer,
            pytorch::shared_keys,
        );
        tests.add_with(
            &name("the_file_goes_when_pytorch_would_remove_it"),
            peer,
            pytorch::removal,
        );
    }
    tests.main()
}
