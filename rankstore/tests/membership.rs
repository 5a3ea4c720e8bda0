//! A membership of real processes on every backend. This program is also each of those processes.

use std::process::{Command, ExitCode};
use std::time::Duration;

use rankstore::blocking::Membership;
use test_support::{
    EtcdCluster, Peer, Process, RedisService, Served, Signal, Tests, Torch, TorchServers, rankstore,
};

const MEMBER: &str = "RANKSTORE_TEST_MEMBER";
const TTL: Duration = Duration::from_secs(3);

/// Prints each generation's number and its rank there, and then why that ended.
fn run_member(url: &str, label: &str) -> rankstore::Result<ExitCode> {
    let mut membership = Membership::open(url, "set", 3..=3, |membership| {
        membership.with_label(label).with_ttl(TTL)
    })?;
    loop {
        let generation = membership.join()?;
        println!("{} {}", generation.number(), generation.rank());
        println!("{}", generation.wait_ended(Duration::MAX).unwrap());
    }
}

/// `disrupt` troubles the store, which must end no generation.
fn members_are_replaced(url: &str, disrupt: impl FnOnce()) {
    let start = |label: &str| {
        Process::spawn(
            Command::new(std::env::current_exe().unwrap())
                .env(MEMBER, label)
                .arg(url),
        )
    };
    let expect = |members: [&Process; 3], number| {
        for (rank, member) in members.into_iter().enumerate() {
            assert_eq!(member.next_line(), format!("{number} {rank}"));
        }
    };
    let expect_cause = |members: &[&Process], cause: &str| {
        for line in members.iter().map(|member| member.next_line()) {
            assert!(line.contains(cause), "{line}");
        }
    };
    let [a, b, c] = ["a", "b", "c"].map(start);
    expect([&a, &b, &c], 1);
    let spare = start("spare");
    disrupt();

    b.signal(Signal::STOP);
    expect_cause(
        &[&a, &c],
        &format!("generation 1 has ended: rank 1 (b) has been silent for {TTL:?}"),
    );
    expect([&a, &spare, &c], 2);
    b.signal(Signal::CONT);
    expect_cause(&[&b], "rank 1 (b) has been silent");

    a.signal(Signal::KILL);
    expect_cause(
        &[&spare, &c],
        &format!("generation 2 has ended: rank 0 (a) has been silent for {TTL:?}"),
    );
    expect([&b, &spare, &c], 3);
}

/// The length of the outage is what is tested, and so is the time in which nothing must come of it.
fn freeze(signal: impl Fn(Signal)) {
    signal(Signal::STOP);
    std::thread::sleep(3 * TTL);
    signal(Signal::CONT);
    std::thread::sleep(2 * TTL);
}

fn main() -> ExitCode {
    if let Ok(label) = std::env::var(MEMBER) {
        return run_member(&std::env::args().nth(1).unwrap(), &label).unwrap();
    }
    let mut tests = Tests::default();
    for protocol in ["native", "c10d"] {
        tests.add(&format!("{protocol}_with_a_frozen_server"), move || {
            let served = Served::by(rankstore!());
            members_are_replaced(&format!("{}?protocol={protocol}", served.url), || {
                freeze(|signal| served.process.signal(signal))
            });
        });
    }
    for scheme in ["file", "sqlite"] {
        tests.add(scheme, move || {
            let folder = tempfile::tempdir().unwrap();
            members_are_replaced(
                &format!("{scheme}://{}/store", folder.path().display()),
                || {},
            );
        });
    }
    tests.add_with("pytorch", Peer::Torch, |python| {
        let (_server, address) = TorchServers::new(Torch(python), true).start();
        members_are_replaced(&format!("tcp://{address}"), || {});
    });
    tests.add_with("redis_with_a_failover", Peer::Redis, |program| {
        let redis = RedisService::with_sentinels(&program, 2000);
        members_are_replaced(&redis.url, || {
            redis.masters[0].daemon.kill();
            std::thread::sleep(4 * TTL);
        });
    });
    tests.add_with("redis_cluster_frozen", Peer::Redis, |program| {
        let redis = RedisService::cluster(&program, false);
        members_are_replaced(&redis.url, || {
            freeze(|signal| {
                redis
                    .masters
                    .iter()
                    .for_each(|master| master.daemon.signal(signal))
            })
        });
    });
    tests.add_with("etcd_with_an_election", Peer::Etcd, |program| {
        let etcd = EtcdCluster::start(&program, 3, &[]);
        members_are_replaced(&etcd.url(), || {
            etcd.leader().kill();
            std::thread::sleep(4 * TTL);
        });
    });
    tests.main()
}
