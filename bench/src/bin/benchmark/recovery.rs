//! How soon a lost member is named and replaced on each backend, and a lost node under torchrun.

use std::process::Command;
use std::time::{Duration, Instant};

use rankstore::blocking::Membership;
use test_support::{EtcdCluster, Peer, Process, RedisService, Served, Signal, Torch, TorchServers};

const TTL: Duration = Duration::from_secs(3);

/// The life of one of the processes that [`seconds_to_replace`] starts.
pub fn run_member(url: &str, name: &str, label: &str) -> ! {
    let configure = |membership: rankstore::Membership| membership.with_label(label).with_ttl(TTL);
    let mut membership = Membership::open(url, name, 3..=3, configure).unwrap();
    loop {
        let generation = membership.join().unwrap();
        println!("{}", generation.rank());
        println!("{}", generation.wait_ended(Duration::MAX).unwrap());
    }
}

fn seconds_to_replace(url: &str, fault: Signal, victim: usize) -> f64 {
    let name = fastrand::u64(..).to_string();
    let start = |label| {
        Process::spawn(
            Command::new(std::env::current_exe().unwrap()).args(["member", url, &name, label]),
        )
    };
    // It comes first, and so is the watcher.
    let first = start("0");
    std::thread::sleep(TTL / 10);
    let mut members = [first, start("1"), start("2")];
    let expect_ranks = |members: &[Process]| {
        assert_eq!(
            Vec::from_iter(members.iter().map(Process::next_line)),
            ["0", "1", "2"]
        );
    };
    expect_ranks(&members);
    let spare = start("spare");
    std::thread::sleep(TTL.mul_f64(1.0 + fastrand::f64() / 2.0));
    let (lost, began) = (
        std::mem::replace(&mut members[victim], spare),
        Instant::now(),
    );
    lost.signal(fault);
    for (_, survivor) in members
        .iter()
        .enumerate()
        .filter(|(rank, _)| *rank != victim)
    {
        assert!(
            survivor
                .next_line()
                .contains(&format!("rank {victim} ({victim}) has been silent"))
        );
    }
    expect_ranks(&members);
    began.elapsed().as_secs_f64()
}

pub fn report_members() {
    let (folder, served) = (tempfile::tempdir().unwrap(), Served::by(bench::rankstore()));
    let redis = RedisService::single(&Peer::Redis.locate().unwrap());
    let etcd = EtcdCluster::start(&Peer::Etcd.locate().unwrap(), 1, &[]);
    let (_pytorch, address) =
        TorchServers::new(Torch(Peer::TlsTorch.locate().unwrap()), true).start();
    let in_folder = |scheme| format!("{scheme}://{}/{scheme}", folder.path().display());
    let backends = [
        ("`tcp://`", served.url.clone()),
        ("PyTorch's server", format!("tcp://{address}")),
        ("`file://`", in_folder("file")),
        ("`sqlite://`", in_folder("sqlite")),
        ("`redis://`", redis.url.clone()),
        ("`etcd://`", etcd.url()),
    ];
    println!(
        "\n| Until it is replaced, with a `ttl` of {TTL:?} | A member killed | Frozen | The watcher killed | Frozen |\n|---|--:|--:|--:|--:|"
    );
    for (name, url) in &backends {
        let cases = [
            (Signal::KILL, 1),
            (Signal::STOP, 1),
            (Signal::KILL, 0),
            (Signal::STOP, 0),
        ];
        // Side by side, since they only wait.
        let cells = std::thread::scope(|scope| {
            let runs = cases
                .map(|(fault, victim)| scope.spawn(move || seconds_to_replace(url, fault, victim)));
            runs.map(|run| format!("{:.1} s", run.join().unwrap()))
        });
        println!("| {name} | {} |", cells.join(" | "));
    }
}

pub fn report_torchrun() {
    let mut python = Torch(Peer::TlsTorch.locate().unwrap()).python();
    python.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/python/torchrun_recovery.py"
    ));
    assert!(python.status().unwrap().success());
}
