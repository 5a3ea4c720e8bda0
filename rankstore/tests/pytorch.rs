//! Real PyTorch jobs, meeting through our server and with our clients.

mod example;

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use rankstore::{Barrier, Queues, StoreExt};
use test_support::{
    Certificates, EtcdCluster, Peer, Process, Served, Tests, Torch, TorchServers, eventually,
    patiently, rankstore, reserve_port,
};

fn a_gloo_job_runs_through_rankstore_serve(python: PathBuf) {
    let served = Served::by(rankstore!());
    let port = served.port.to_string();
    let script = || Torch(python.clone()).script("gloo_job.py");
    let ranks = ["0", "1"].map(|rank| Process::spawn(script().args([&port, rank])));
    for rank in ranks {
        assert_eq!(rank.succeed().last().unwrap(), "sums 3 30");
    }
    assert_has_key(&served, "0//cpu//0/");
}

fn a_gloo_job_sets_up_groups_through_servers_on_etcd_while_the_leader_is_killed(python: PathBuf) {
    let etcd = EtcdCluster::start(&Peer::Etcd.locate().unwrap(), 3, &[]);
    let flags = format!("--upstream {}", etcd.url());
    let servers = [(); 2].map(|()| Served::with(rankstore!(), &flags));
    let ranks = [0, 1].map(|rank| {
        let mut script = Torch(python.clone()).script("many_groups.py");
        Process::spawn(script.args([servers[rank].port.to_string(), rank.to_string()]))
    });
    for rank in &ranks {
        while rank.next_line() != "begun" {}
    }
    etcd.leader().kill();
    // Only a new leader can take this.
    Process::spawn(rankstore!().args(["set", &servers[0].url, "stop", "now"])).succeed();
    for rank in ranks {
        assert_eq!(rank.succeed().last().unwrap(), "miscounted by 0");
    }
}

fn assert_has_key(served: &Served, part: &str) {
    let keys = Process::spawn(rankstore!().args(["keys", &served.url])).succeed();
    assert!(keys.iter().any(|key| key.contains(part)), "{keys:?}");
}

fn a_stock_client_gets_the_same_answers_as_from_its_own_server(python: PathBuf) {
    let served = Served::by(rankstore!());
    let mut script = Torch(python).script("compare_servers.py");
    let output = Process::spawn(script.arg(served.port.to_string())).succeed();
    assert_eq!(output.last().unwrap(), "same answers");
}

fn torchrun(python: PathBuf) -> Command {
    let mut command = Torch(python).python();
    command.args(["-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]);
    command
}

fn torchrun_agents_meet_at_rankstore_serve(python: PathBuf) {
    let served = Served::by(rankstore!());
    let endpoint = format!("127.0.0.1:{}", served.port);
    let agents = [(); 2].map(|()| {
        let mut agent = torchrun(python.clone());
        agent.args([
            "--nnodes",
            "2",
            "--rdzv-id",
            "job-7",
            "--rdzv-endpoint",
            &endpoint,
        ]);
        agent.args(["--rdzv-backend", "c10d", "--rdzv-conf", "is_host=0"]);
        Process::spawn(agent.arg(Torch::script_path("gloo_job.py")))
    });
    for agent in agents {
        assert_eq!(agent.succeed().last().unwrap(), "sums 3 30");
    }
    assert_has_key(&served, "torch.rendezvous.job-7");
}

fn rust_workers_meet_under_torchrun(python: PathBuf, agent_hosts: bool) {
    let (_reserved, port) = reserve_port();
    let mut agent = torchrun(python);
    agent.args([
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        &format!("127.0.0.1:{port}"),
    ]);
    agent.env(
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE",
        if agent_hosts { "0" } else { "1" },
    );
    agent
        .args(["--nproc-per-node", "3", "--no-python"])
        .envs([example::SWITCH]);
    agent.arg(std::env::current_exe().unwrap()).arg("env://");
    example::assert_token_went_round(&Process::spawn(&mut agent).succeed(), 3);
}

/// One rank in Rust and one in Python, of which rank 0 hosts.
fn mixed_job(python: PathBuf, rust_rank: u32) {
    let (_reserved, port) = reserve_port();
    let mut script = Torch(python).script("mixed_rank.py");
    let peer = Process::spawn(script.args([port.to_string(), (1 - rust_rank).to_string()]));
    patiently(async {
        let url = format!("tcp://127.0.0.1:{port}?rank={rust_rank}&world_size=2&prefix=job");
        let store = rankstore::open(&url).await.unwrap();
        assert_eq!(store.get("from python").await.unwrap(), &b"\0\xff"[..]);
        store.add("n", 40).await.unwrap();
        store.set("from rust", "\u{e9}".as_bytes()).await.unwrap();
        if rust_rank == 1 {
            // PyTorch's host leaves when it likes, so it is told when it may.
            assert_eq!(store.get("answer").await.unwrap(), "42");
            let _ = store.set("done", b"").await;
        }
        // As the host, this returns only once Python has read all it wants and left.
        store.close().await.unwrap();
    });
    assert_eq!(peer.succeed(), ["\u{e9} 42"]);
}

/// Our client and a stock one, which runs each line that it is told, on PyTorch's server.
fn beside_a_stock_client(
    python: PathBuf,
    test: impl AsyncFnOnce(&dyn rankstore::Store, &mut Process),
) {
    let torch = Torch(python);
    let (_server, address) = TorchServers::new(torch.clone(), true).start();
    let mut stock = Process::spawn(
        torch
            .script("stock_client.py")
            .arg(address.port().to_string()),
    );
    assert_eq!(stock.next_line(), "ready");
    patiently(async {
        let store = rankstore::open(&format!("tcp://{address}")).await.unwrap();
        test(&*store, &mut stock).await;
    });
}

fn our_misses_do_not_wake_a_stock_client(python: PathBuf) {
    beside_a_stock_client(python, async |store, stock| {
        stock.say("store.set('waiting', '') or store.get('k')");
        store.wait(&["waiting"]).await.unwrap();
        for _ in 0..200 {
            assert_eq!(store.compare_set("k", b"old", b"new").await.unwrap(), None);
            assert_eq!(store.try_get("k").await.unwrap(), None);
        }
        store.set("k", b"v").await.unwrap();
        assert_eq!(stock.next_line(), "b'v'");
    });
}

fn a_stock_clients_failed_compare_set_does_not_end_our_wait(python: PathBuf) {
    beside_a_stock_client(python, async |store, stock| {
        let mut waiting = store.wait_for(&["k"], Duration::MAX);
        for round in 0..3 {
            tokio::select! {
                ended = &mut waiting => panic!("the wait ended in round {round}: {ended:?}"),
                _ = store.wait_for(&["never"], Duration::from_millis(100)) => {}
            }
            stock.say("store.compare_set('k', 'old', 'new')");
            stock.next_line();
        }
        stock.say("store.set('k', 'v')");
        waiting.await.unwrap();
    });
}

fn barriers_and_queues_are_shared_with_stock_clients(python: PathBuf) {
    beside_a_stock_client(python, async |store, stock| {
        stock.say("store.barrier('b', 2) or store.queue_pop('q')");
        let barrier = store.extension::<dyn Barrier>().unwrap();
        barrier.barrier("b", 2, Duration::MAX).await.unwrap();
        let queues = store.capability::<dyn Queues>().unwrap();
        queues.queue_push("q", b"item").await.unwrap();
        assert_eq!(stock.next_line(), "b'item'");
    });
}

fn status_diagnoses_a_job_with_a_rank_missing(python: PathBuf) {
    let served = Served::with(rankstore!(), "--admin 127.0.0.1:0");
    let admin = served.process.next_line().replace("admin on ", "");
    let start = |rank: &str| {
        Process::spawn(
            Torch(python.clone())
                .script("gloo_job.py")
                .args([&served.port.to_string(), rank]),
        )
    };
    let present = start("1");
    eventually("the status names the key of rank 0", || {
        let status = Process::spawn(rankstore!().args(["status", &admin]))
            .succeed()
            .join("\n");
        status.contains("Awaited keys\n  0//cpu//0/0\n    1 client waiting for up to ")
    });
    for rank in [start("0"), present] {
        assert_eq!(rank.succeed().last().unwrap(), "sums 3 30");
    }
}

fn with_tls<'a>(command: &'a mut Command, files: &Certificates) -> &'a mut Command {
    let variables = [
        ("CA", &files.ca),
        ("CERT", &files.cert),
        ("KEY", &files.key),
    ];
    command.envs(variables.map(|(name, file)| (format!("TORCH_TCPSTORE_TLS_{name}"), file)))
}

#[track_caller]
fn fails_naming_tls(command: &mut Command) {
    let (status, _, stderr) = Process::spawn(command).finish();
    assert!(
        !status.success() && stderr.last().unwrap().contains("TLS"),
        "{stderr:?}"
    );
}

fn stock_clients_use_our_server_over_tls(python: PathBuf) {
    let (files, torch) = (Certificates::generate(), Torch(python));
    let Certificates { ca, cert, key, .. } = &files;
    let secure = Served::with(
        rankstore!(),
        &format!("--tls-ca {ca} --tls-cert {cert} --tls-key {key}"),
    );
    let (port, plain) = (secure.port.to_string(), Served::by(rankstore!()));
    let ranks = ["0", "1"].map(|rank| {
        Process::spawn(with_tls(
            torch.script("gloo_job.py").args([&port, rank]),
            &files,
        ))
    });
    for rank in ranks {
        assert_eq!(rank.succeed().last().unwrap(), "sums 3 30");
    }
    fails_naming_tls(torch.script("stock_client.py").arg(&port));
    secure
        .process
        .logged("it is plain, but this server requires TLS");
    fails_naming_tls(with_tls(
        torch.script("stock_client.py").arg(plain.port.to_string()),
        &files,
    ));
    plain.process.logged("this server speaks plain TCP");
}

fn our_client_uses_pytorchs_server_over_tls(python: PathBuf) {
    let (files, other) = (Certificates::generate(), Certificates::generate());
    let mut server = Process::spawn(with_tls(
        Torch(python.clone()).script("servers.py").arg("libuv"),
        &files,
    ));
    server.say("start");
    let url = format!("tcp://127.0.0.1:{}", server.next_line());
    let waiter = Process::spawn(with_tls(rankstore!().args(["get", &url, "k"]), &files));
    let flags = [
        "--tls-ca",
        &files.ca,
        "--tls-cert",
        &files.cert,
        "--tls-key",
        &files.key,
    ];
    Process::spawn(
        rankstore!()
            .args(["set", &url, "k", &"v".repeat(100_000)])
            .args(flags),
    )
    .succeed();
    assert_eq!(waiter.succeed()[0].len(), 100_000);

    fails_naming_tls(rankstore!().args(["count", &url]));
    fails_naming_tls(with_tls(rankstore!().args(["count", &url]), &other));
    let (_plain, address) = TorchServers::new(Torch(python), true).start();
    fails_naming_tls(with_tls(
        rankstore!().args(["count", &format!("tcp://{address}")]),
        &files,
    ));
}

fn conform_passes_pytorchs_own_server(python: PathBuf) {
    let (_server, address) = TorchServers::new(Torch(python), true).start();
    let url = format!("tcp://{address}");
    let report = rankstore!().args(["conform", &url]).output().unwrap();
    let text = String::from_utf8_lossy(&report.stdout);
    assert!(report.status.success(), "{text}");
    assert!(text.contains("passed  prefix_deletion::queues_go_too_and_are_not_counted"));
}

fn main() -> ExitCode {
    if let Some(status) = example::run_if_asked() {
        return status;
    }
    let mut tests = Tests::default();
    macro_rules! add {
        ($version:literal, $peer:expr, $($test:ident),+) => {
            $(tests.add_with(&format!("{}::{}", $version, stringify!($test)), $peer, $test);)+
        };
    }
    let rust_hosts_for_python = |python| mixed_job(python, 0);
    let python_hosts_for_rust = |python| mixed_job(python, 1);
    let rust_workers_use_the_agents_store = |python| rust_workers_meet_under_torchrun(python, true);
    let a_rust_worker_hosts_under_torchrun =
        |python| rust_workers_meet_under_torchrun(python, false);
    macro_rules! add_for_all_versions {
        ($($test:ident),+) => {
            add!("pytorch", Peer::Torch, $($test),+);
            add!("pytorch_2_3", Peer::OldTorch, $($test),+);
        };
    }
    add_for_all_versions!(
        a_gloo_job_runs_through_rankstore_serve,
        a_stock_client_gets_the_same_answers_as_from_its_own_server,
        torchrun_agents_meet_at_rankstore_serve,
        rust_hosts_for_python,
        python_hosts_for_rust
    );
    add!(
        "pytorch",
        Peer::Torch,
        rust_workers_use_the_agents_store,
        a_rust_worker_hosts_under_torchrun,
        our_misses_do_not_wake_a_stock_client,
        a_stock_clients_failed_compare_set_does_not_end_our_wait,
        barriers_and_queues_are_shared_with_stock_clients
    );
    add!(
        "pytorch",
        Peer::Torch,
        status_diagnoses_a_job_with_a_rank_missing,
        a_gloo_job_sets_up_groups_through_servers_on_etcd_while_the_leader_is_killed
    );
    add!(
        "pytorch_2_16",
        Peer::TlsTorch,
        stock_clients_use_our_server_over_tls,
        our_client_uses_pytorchs_server_over_tls,
        conform_passes_pytorchs_own_server
    );
    tests.main()
}
