//! `rankstore serve` under the faults that only a real process can have.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rankstore::{ErrorKind, StoreExt};
use test_support::{Process, Served, Signal, patiently, rankstore};

const VALIDATE: &[u8] = b"\x00\xce\xf7\x85\x3c";

fn connect(served: &Served, request: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", served.port)).unwrap();
    stream.write_all(request).unwrap();
    stream
}

fn served_under(limits: &str) -> Served {
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        &format!("{limits}; exec \"$0\" \"$@\""),
        env!("CARGO_BIN_EXE_rankstore"),
    ]);
    Served::by(shell)
}

fn proc_file(served: &Served, name: &str) -> String {
    std::fs::read_to_string(format!("/proc/{}/{name}", served.process.id())).unwrap()
}

fn words_after(text: &str, label: &str) -> Vec<String> {
    let line = text
        .lines()
        .find_map(|line| line.strip_prefix(label))
        .unwrap();
    line.split_whitespace().map(str::to_owned).collect()
}

#[test]
fn it_ends_cleanly_on_sigint_and_sigterm() {
    for signal in [Signal::INT, Signal::TERM] {
        let served = Served::by(rankstore!());
        let _client = connect(&served, VALIDATE);
        served.process.signal(signal);
        let (status, stdout, stderr) = served.process.finish();
        assert_eq!((status.code(), stdout, stderr), (Some(0), vec![], vec![]));
    }
}

#[test]
fn it_outlasts_a_sigterm_that_its_parent_ignores() {
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", r#"trap '' TERM; exec "$@""#, "sh"]);
    shell.arg(rankstore!().get_program());
    let served = Served::by(shell);
    served.process.signal(Signal::TERM);
    let added = rankstore!()
        .args(["--timeout=20s", "add", &served.url, "n", "1"])
        .output();
    assert_eq!(added.unwrap().stdout, b"1\n");
    served.process.signal(Signal::INT);
    assert_eq!(served.process.finish().0.code(), Some(0));
}

#[test]
fn run_says_that_it_needs_the_python_package() {
    let output = rankstore!()
        .args(["run", "--nnodes", "2", "train.py"])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("`pip install`"));
}

#[test]
fn a_stopped_server_times_every_call_out_and_then_goes_on() {
    let served = Served::by(rankstore!());
    patiently(async {
        let store = rankstore::open(&format!("{}?timeout=2s", served.url))
            .await
            .unwrap();
        served.process.signal(Signal::STOP);
        // The signal takes a moment to reach the server's thread.
        let started = loop {
            let started = Instant::now();
            if store.try_get("k").await.is_err() {
                break started;
            }
        };
        assert!((2..7).contains(&started.elapsed().as_secs()));
        let errors = tokio::join!(
            async { store.set("k", b"v").await.unwrap_err() },
            async { store.add("n", 1).await.unwrap_err() },
            async { store.compare_set("c", b"", b"v").await.unwrap_err() },
            async { store.check(&["k"]).await.unwrap_err() },
            async { store.get("k").await.unwrap_err() },
            async { store.wait(&["k"]).await.unwrap_err() },
            async { rankstore::open(store.info().url()).await.unwrap_err() },
        );
        for error in <[_; 7]>::from(errors) {
            assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
        }
        served.process.signal(Signal::CONT);
        assert_eq!(store.add("other", 5).await.unwrap(), 5);
    });
}

#[test]
fn waiters_on_a_killed_server_learn_that_the_connection_is_lost() {
    let served = Served::by(rankstore!());
    patiently(async {
        let url = format!("{}?timeout=none&reconnect=1s", served.url);
        let stores = join_all((0..4).map(|_| rankstore::open(&url))).await;
        let stores: Vec<_> = stores.into_iter().map(Result::unwrap).collect();
        let killing = async {
            stores[0]
                .get_for("k", Duration::from_millis(200))
                .await
                .unwrap_err();
            served.process.signal(Signal::KILL);
        };
        let (reads, ()) =
            tokio::join!(join_all(stores.iter().map(|store| store.get("k"))), killing);
        for read in reads {
            assert_eq!(read.unwrap_err().kind(), ErrorKind::ConnectionLost);
        }
    });
}

#[test]
fn an_http_health_check_is_closed_with_one_log_line() {
    let served = Served::by(rankstore!());
    let mut check = connect(&served, b"GET /healthz HTTP/1.1\r\n\r\n");
    assert_eq!(check.read(&mut [0]).unwrap_or(0), 0);
    served.process.signal(Signal::TERM);
    let (_, _, log) = served.process.finish();
    assert_eq!(log.len(), 1, "{log:?}");
    assert!(log[0].contains("HTTP") && log[0].contains(&check.local_addr().unwrap().to_string()));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
fn asked_for_loopback_it_binds_nothing_else() {
    let served = Served::by(rankstore!());
    let links = std::fs::read_dir(format!("/proc/{}/fd", served.process.id())).unwrap();
    let own: Vec<_> = links
        .map(|link| link.unwrap().path().read_link().unwrap())
        .collect();
    let tables = ["net/tcp", "net/tcp6", "net/udp", "net/udp6"]
        .map(|name| std::fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default());
    let tables = tables.concat();
    let sockets = tables
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()));
    let bound = sockets.filter(|socket| own.contains(&format!("socket:[{}]", socket[9]).into()));
    // The table is no snapshot, and may give a line twice.
    let addresses = std::collections::BTreeSet::from_iter(bound.map(|socket| socket[1]));
    assert_eq!(
        Vec::from_iter(addresses),
        [format!("0100007F:{:04X}", served.port)]
    );
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
fn a_client_that_never_reads_costs_no_memory_and_holds_up_nobody() {
    let served = Served::by(rankstore!());
    let peak_kib = || {
        words_after(&proc_file(&served, "status"), "VmHWM:")[0]
            .parse::<u64>()
            .unwrap()
    };
    patiently(async {
        let store = rankstore::open(&served.url).await.unwrap();
        store.set("k", &vec![7; 1 << 20]).await.unwrap();
        let before = peak_kib();
        let gets = b"\x03\x02\0\0\0\0\0\0\0/k".repeat(1000);
        let set_behind = b"\x01\x02\0\0\0\0\0\0\0/b\0\0\0\0\0\0\0\0";
        let greedy = connect(&served, &[VALIDATE, &gets, set_behind].concat());
        greedy.peek(&mut [0]).unwrap();
        for _ in 0..20 {
            assert_eq!(store.get("k").await.unwrap().len(), 1 << 20);
        }
        assert_eq!(store.try_get("b").await.unwrap(), None);
        assert!(
            peak_kib() - before < 8 << 10,
            "{before} KiB, then {}",
            peak_kib()
        );
    });
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
fn it_raises_its_limit_on_open_files() {
    let served = served_under("ulimit -n 900; ulimit -Sn 256");
    let limits = words_after(&proc_file(&served, "limits"), "Max open files");
    assert_eq!(limits[..2], ["900", "900"]);
}

#[test]
fn a_limit_on_file_size_does_not_stop_it_serving_a_much_read_value() {
    let served = served_under("ulimit -f 512");
    patiently(async {
        let (store, value) = (
            rankstore::open(&served.url).await.unwrap(),
            vec![7; 1 << 20],
        );
        store.set("k", &value).await.unwrap();
        for _ in 0..10 {
            assert!(store.get("k").await.unwrap() == value);
        }
    });
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
fn out_of_descriptors_it_says_so_idles_and_resumes() {
    let served = served_under("ulimit -n 256");
    let cpu_ticks = || -> u64 {
        let stat = proc_file(&served, "stat");
        let user_and_system = stat.split_whitespace().skip(13).take(2);
        user_and_system
            .map(|ticks| ticks.parse::<u64>().unwrap())
            .sum()
    };
    patiently(async {
        let early = rankstore::open(&served.url).await.unwrap();
        let crowd: Vec<_> = (0..300).map(|_| connect(&served, VALIDATE)).collect();
        served
            .process
            .logged("the limit on open files (ulimit -n) is 256");
        let before = cpu_ticks();
        early
            .get_for("k", Duration::from_secs(1))
            .await
            .unwrap_err();
        assert!(cpu_ticks() - before < 20, "it spins");
        drop(crowd);
        let late = rankstore::open(&served.url).await.unwrap();
        late.set("k", b"v").await.unwrap();
        assert_eq!(early.get("k").await.unwrap(), "v");
    });
}

#[test]
fn it_takes_from_variables_the_flags_that_it_is_not_given() {
    let mut command = rankstore!();
    command.envs([
        ("RANKSTORE_LISTEN", "the flag wins"),
        ("RANKSTORE_MAX_VALUE_SIZE", " 1Ki\r\n"),
        ("RANKSTORE_UPSTREAM", ""),
    ]);
    let served = Served::by(command);
    patiently(async {
        let store = rankstore::open(&served.url).await.unwrap();
        store.set("k", &[0; 1024]).await.unwrap();
        let refusal = store.set("k", &[0; 1025]).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::TooLarge);
    });
}

#[test]
fn a_size_may_have_a_fraction() {
    let served = Served::with(rankstore!(), "--max-memory 1.5GiB --max-value-size .5MiB");
    let status = Process::spawn(rankstore!().args(["status", &served.url])).succeed();
    assert!(status.concat().contains("of 1.5 GiB"), "{status:?}");
    let store = patiently(rankstore::open(&served.url)).unwrap();
    assert_eq!(store.info().limits().max_value_len, Some(512 << 10));
}

#[test]
fn a_bad_variable_is_named_and_quoted() {
    for (name, value) in [
        ("RANKSTORE_MAX_MEMORY", "much"),
        ("RANKSTORE_MAX_CONNECTIONS", "1,000"),
    ] {
        let mut command = rankstore!();
        command.args(["serve", "--listen", "127.0.0.1:0"]);
        let output = command.env(name, value).output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{complaint}");
        assert!(
            complaint.contains(name) && complaint.contains(&format!("'{value}'")),
            "{complaint}"
        );
    }
}
