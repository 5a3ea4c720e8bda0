//! The `rendezvous` example, with real processes.

mod example;

use std::process::{Command, ExitCode};

use test_support::{EtcdCluster, Peer, Process, RedisService, Served, Tests, rankstore};

fn meets(arguments: &[&str]) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = Process::spawn(command.envs([example::SWITCH]).args(arguments)).succeed();
    example::assert_token_went_round(&output, 4);
}

fn main() -> ExitCode {
    if let Some(status) = example::run_if_asked() {
        return status;
    }
    let mut tests = Tests::default();
    tests.add("rank_0_hosts_by_default", || meets(&[]));
    tests.add("twice_on_one_server", || {
        let served = Served::by(rankstore!());
        meets(&[&served.url]);
        meets(&[&served.url]);
    });
    for (scheme, stays) in [("file", false), ("sqlite", true)] {
        tests.add(&format!("twice_on_{scheme}"), move || {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("store");
            for _ in 0..2 {
                meets(&[&format!("{scheme}://{}", path.display())]);
                assert_eq!(path.exists(), stays);
            }
        });
    }
    tests.add_with("twice_on_redis", Peer::Redis, |program| {
        let redis = RedisService::single(&program);
        meets(&[&redis.url]);
        meets(&[&redis.url]);
    });
    tests.add_with("twice_on_etcd", Peer::Etcd, |program| {
        let etcd = EtcdCluster::start(&program, 1, &[]);
        meets(&[&etcd.url()]);
        meets(&[&etcd.url()]);
    });
    tests.main()
}
