//! `serve --upstream`, as a process that can be killed.

use rankstore::StoreExt;
use test_support::{Served, Signal, patiently, rankstore, reserve_port};

#[test]
fn on_sqlite_a_killed_server_has_every_acknowledged_write_and_our_clients_carry_on() {
    let (folder, (_reserved, port)) = (tempfile::tempdir().unwrap(), reserve_port());
    let start = || {
        let mut serve = rankstore!();
        serve.args([
            "serve",
            "--listen",
            &format!("127.0.0.1:{port}"),
            "--upstream",
        ]);
        let server = test_support::Process::spawn(
            serve.arg(format!("sqlite://{}/store", folder.path().display())),
        );
        server.next_line();
        server
    };
    patiently(async {
        let mut server = start();
        let store = rankstore::open(&format!("tcp://127.0.0.1:{port}?reconnect=1m"))
            .await
            .unwrap();
        let mut waiting = Box::pin(store.get("done"));
        for round in 1..=3 {
            tokio::select! {
                biased;
                _ = &mut waiting => panic!("the key does not exist"),
                sum = store.add("n", 1) => assert_eq!(sum.unwrap(), round),
            }
            server.signal(Signal::KILL);
            server.finish();
            server = start();
            assert_eq!(store.get("n").await.unwrap(), round.to_string());
        }
        store.set("done", b"yes").await.unwrap();
        assert_eq!(waiting.await.unwrap(), "yes");
    });
}

#[test]
fn the_status_shows_the_upstream() {
    let served = Served::with(rankstore!(), "--upstream hash://shown");
    let status = test_support::Process::spawn(rankstore!().args(["status", &served.url])).succeed();
    assert!(
        status
            .iter()
            .any(|line| line.starts_with("upstream     hash://shown is up")),
        "{status:?}"
    );
}
