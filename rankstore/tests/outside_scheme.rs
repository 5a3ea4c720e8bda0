//! The example's `demo://` from a command of its own, and from the blocking API. This program carries
//! the command, and runs itself.

#[path = "../examples/demo/backend/mod.rs"]
mod backend;
#[path = "../examples/demo/protocol.rs"]
mod protocol;
#[path = "../examples/demo/server.rs"]
mod server;

use std::process::{Command, ExitCode};
use std::time::Duration;

use backend::expiry::Expiry;
use rankstore::{ErrorKind, Member, StoreExt, blocking};
use test_support::{Process, Tests, assert_fails, patiently, reserve_port};

const SWITCH: &str = "RANKSTORE_TEST_RUN_EXAMPLE";

fn command(url: &str, line: &str) -> Process {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(line.replace("URL", url).split(' '));
    Process::spawn(command.env(SWITCH, "1"))
}

fn with_server(test: impl FnOnce(&str)) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (_server, address) = runtime.block_on(async { server::start() }).unwrap();
    test(&format!("demo://{address}"));
}

fn data_and_group_commands_reach_it(url: &str) {
    assert_eq!(command(url, "add URL?prefix=job n 5").succeed(), ["5"]);
    assert_eq!(command(url, "get URL job/n").succeed(), ["5"]);
    assert_eq!(command(url, "capabilities URL").succeed(), ["KeyDeletion"]);
    let gather = |rank| format!("gather URL g {rank} --rank {rank} --world-size 2");
    for rank in [0, 1].map(|rank| command(url, &gather(rank))) {
        assert_eq!(rank.succeed(), ["0", "1"]);
    }
}

fn conform_passes_it(url: &str) {
    let report = command(url, "conform URL").succeed();
    assert!(report.last().unwrap().contains(" 0 failed"), "{report:?}");
    assert!(
        report
            .iter()
            .any(|line| line.starts_with("passed  waits::"))
    );
}

fn a_blocking_group_joins_on_it(url: &str) {
    let gather = |rank: u32| {
        let member = Member::new(rank, 2)?;
        blocking::Group::join_with(&backend::registry(), url, "g", member)?
            .all_gather(&[rank as u8])
    };
    std::thread::scope(|scope| {
        scope.spawn(|| gather(1).unwrap());
        assert_eq!(gather(0).unwrap().concat(), [0, 1]);
    });
}

fn its_capability_works_under_the_urls_prefix(url: &str) {
    patiently(async {
        let registry = backend::registry();
        let whole = registry.open(url).await.unwrap();
        let job = registry.open(&format!("{url}?prefix=job")).await.unwrap();
        whole
            .multi_set(&[("a", b""), ("b", b""), ("job/a", b"")])
            .await
            .unwrap();
        let expiry = job.extension::<dyn Expiry>().unwrap();
        assert!(!expiry.expire("b", Duration::ZERO).await.unwrap());
        assert!(expiry.expire("a", Duration::ZERO).await.unwrap());
        while whole.check(&["job/a"]).await.unwrap() {}
        assert!(whole.check(&["a", "b"]).await.unwrap());
    });
}

fn opening_names_the_store_and_the_cause() {
    patiently(async {
        let (_reserved, port) = reserve_port();
        let url = format!("demo://127.0.0.1:{port}?timeout=0");
        let text = assert_fails(
            backend::registry().open(&url).await,
            ErrorKind::Unreachable,
            &url,
        );
        assert!(text.contains("refused"), "{text}");
    });
}

fn main() -> ExitCode {
    if std::env::var_os(SWITCH).is_some() {
        return rankstore::run_command(&backend::registry());
    }
    let mut tests = Tests::default();
    macro_rules! add {
        ($($test:ident),*) => { $(tests.add(stringify!($test), || with_server($test));)* };
    }
    add!(
        data_and_group_commands_reach_it,
        conform_passes_it,
        a_blocking_group_joins_on_it,
        its_capability_works_under_the_urls_prefix
    );
    tests.add(
        "opening_names_the_store_and_the_cause",
        opening_names_the_store_and_the_cause,
    );
    tests.main()
}
