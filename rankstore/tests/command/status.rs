//! The admin port, `rankstore status` and the server's log.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use test_support::{Certificates, Process, Served, Signal, eventually, rankstore};

const VALIDATE: &[u8] = b"\x00\xce\xf7\x85\x3c";

fn served(flags: &str) -> (Served, String) {
    let served = Served::with(rankstore!(), &format!("--admin 127.0.0.1:0 {flags}"));
    let admin = served
        .process
        .next_line()
        .strip_prefix("admin on http://")
        .unwrap()
        .to_owned();
    (served, admin)
}

pub fn http(admin: &str, request: &str) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(admin).unwrap(), String::new());
    write!(stream, "{request} HTTP/1.1\r\nhost: a\r\n\r\n").unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

fn status(admin: &str, flags: &[&str]) -> String {
    Process::spawn(rankstore!().args(["status", admin]).args(flags))
        .succeed()
        .join("\n")
}

fn field(key: &str) -> Vec<u8> {
    [
        &(key.len() as u64 + 1).to_le_bytes()[..],
        b"/",
        key.as_bytes(),
    ]
    .concat()
}

fn client(served: &Served, request: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", served.port)).unwrap();
    stream.write_all(&[VALIDATE, request].concat()).unwrap();
    stream
}

fn wait(keys: &[String]) -> Vec<u8> {
    let head = [&[0x06][..], &(keys.len() as u64).to_le_bytes()].concat();
    [head, keys.iter().flat_map(|key| field(key)).collect()].concat()
}

fn until_waiting(admin: &str, count: usize) {
    let metric = format!("\nrankstore_waiting_clients {count}\n");
    eventually("they wait", || {
        http(admin, "GET /metrics").contains(&metric)
    });
}

#[test]
fn it_shows_waits_and_barriers_but_no_value_and_no_control_character() {
    let (served, admin) = served("");
    assert!(status(&format!("http://{admin}/"), &[]).ends_with("Nobody is waiting."));
    Process::spawn(rankstore!().args(["set", &served.url, "rank/1", "hunter2"])).succeed();
    let ranks = [0, 1, 2, 5].map(|rank| format!("rank/{rank}"));
    let barrier = [&[0x12][..], &field("step"), &8_i64.to_le_bytes()].concat();
    let requests = [
        wait(&ranks),
        wait(&ranks[3..]),
        wait(&["a\x1b[2J\n\u{9b}\u{202e}".into()]),
        barrier.clone(),
        barrier,
    ];
    let _clients = requests.map(|request| client(&served, &request));
    until_waiting(&admin, 5);

    let text = status(&admin, &[]);
    for part in [
        ", of which 5 wait",
        "keys         2, and 0 queues",
        "step: 2 of 8 arrived\n    2 clients waiting for up to ",
        "rank/{0,2,5}: 3 keys\n    2 clients waiting",
        "from 127.0.0.1 (2)\n    most wanted: rank/5 (2), rank/0 (1), rank/2 (1)",
        "a\\u{1b}[2J\\n\\u{9b}\\u{202e}\n    1 client waiting",
    ] {
        assert!(text.contains(part), "{part:?} is not in\n{text}");
    }
    let printed = status(&admin, &["--json"]);
    assert!(printed.is_ascii() && http(&admin, "GET /status").is_ascii());
    let parsed: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(
        parsed["awaited"][0]["keys"][0],
        json!({"key": "rank/5", "clients": 2})
    );

    let pages =
        ["GET /status", "GET /metrics", "GET /healthz"].map(|request| http(&admin, request));
    assert!(
        pages
            .iter()
            .all(|page| page.starts_with("HTTP/1.1 200") && !page.contains("hunter2"))
    );
    assert!(pages[1].contains("# TYPE rankstore_keys gauge\nrankstore_keys 2\n"));
    assert!(pages[1].contains("rankstore_dropped_connections_total{reason=\"memory\"} 0\n"));
    assert!(http(&admin, "DELETE /status").starts_with("HTTP/1.1 405"));
    assert!(http(&admin, "GET /keys").starts_with("HTTP/1.1 404"));
}

#[test]
fn on_the_stores_own_port_it_names_ranks_hosts_prefixes_and_refusals() {
    let files = Certificates::generate();
    let [ca, cert, key] = [&files.ca, &files.cert, &files.key];
    let tls = format!("--tls-ca {ca} --tls-cert {cert} --tls-key {key}");
    let served = Served::with(rankstore!(), &format!("--max-memory 64KiB {tls}"));
    let run = |line: &str, rank: &str| {
        let mut command = rankstore!();
        Process::spawn(
            command
                .args(line.replace("URL", &served.url).split(' '))
                .args(tls.split(' '))
                .env("RANK", rank),
        )
    };
    run(&format!("set URL job/large {}", "v".repeat(30_000)), "").succeed();
    let (code, _, complaint) = run(&format!("set URL more {}", "v".repeat(30_000)), "").finish();
    assert!(
        !code.success() && complaint.concat().contains("--max-memory"),
        "{complaint:?}"
    );
    let ranks = ["1", "2", "4"].map(|rank| {
        run(
            &format!("barrier URL step --world-size 5 --rank {rank}"),
            "",
        )
    });

    let mut text = String::new();
    eventually("they wait", || {
        text = run("status URL", "").succeed().join("\n");
        text.contains("of which 3 wait") && text.contains("\n    ranks 1-2,4")
    });
    let host = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned();
    for part in [
        &*format!("Connected ranks\n  {host} at 127.0.0.1: ranks 1-2,4\n"),
        "Memory by prefix\n  job/: 29.",
        "refused      1 write for lack of memory",
    ] {
        assert!(text.contains(part), "{part:?} is not in\n{text}");
    }
    let json: Value =
        serde_json::from_str(&run("status URL --json", "").succeed().concat()).unwrap();
    assert_eq!(json["ranks"]["ranks"], "1-2,4");
    let (code, _, complaint) = Process::spawn(rankstore!().args(["status", &served.url])).finish();
    assert!(
        !code.success() && complaint.concat().contains("requires TLS"),
        "{complaint:?}"
    );
    drop(ranks);
}

#[test]
fn ten_thousand_waiters_fit_a_screen() {
    let (served, admin) = served("");
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    let own_shape =
        |rank: u32| String::from_iter(rank.to_string().bytes().map(|digit| char::from(digit + 17)));
    let keys = |rank| ["id".into(), format!("address/{rank}"), own_shape(rank)];
    let _clients = Vec::from_iter((0..10_000).map(|rank| client(&served, &wait(&keys(rank)))));
    until_waiting(&admin, 10_000);
    let text = status(&admin, &[]);
    assert!(
        text.contains("id\n    10000 clients") && text.contains("address/{0-9999}: 10000 keys"),
        "{text}"
    );
    assert!(
        text.lines().count() < 45 && text.ends_with("and 9987 more"),
        "{text}"
    );
}

#[test]
fn it_answers_when_the_store_is_out_of_descriptors() {
    let mut shell = std::process::Command::new("sh");
    shell.args([
        "-c",
        r#"ulimit -n 64; exec "$0" "$@""#,
        env!("CARGO_BIN_EXE_rankstore"),
    ]);
    let served = Served::with(shell, "--admin 127.0.0.1:0");
    let admin = served.process.next_line().replace("admin on ", "");
    let _clients = Vec::from_iter((0..80).map(|_| client(&served, b"")));
    served.process.logged("(ulimit -n) is 64");
    assert!(status(&admin, &[]).contains("connections  32,"));
}

#[test]
fn each_flag_takes_effect() {
    let (served, admin) = served(
        "--max-key-size 100 --max-value-size 1KiB --max-request-keys 7 --max-request-size 2k \
         --max-memory 1MiB --max-connections 2 --handshake-timeout 3s --keepalive 5 --allow ::1,127.0.0.0/8",
    );
    let hello = [&[0x03][..], &15_u64.to_le_bytes(), b"rankstore/hello"].concat();
    let (mut first, mut reply) = (client(&served, &hello), [0; 200]);
    let len = first.read(&mut reply).unwrap();
    let hello = String::from_utf8_lossy(&reply[..len]);
    assert!(hello.contains("key_len=100 value_len=1024 keys=7 request_len=2048 "));
    assert!(status(&admin, &[]).contains("of 1.0 MiB"));
    let _silent = [(); 2].map(|()| TcpStream::connect(("127.0.0.1", served.port)).unwrap());
    served.process.logged("the limit of 2 connections");
    served.process.logged("its handshake in 3s");

    let (closed, _) = self::served("--allow 127.0.0.2");
    let _refused = TcpStream::connect(("127.0.0.1", closed.port)).unwrap();
    closed.process.logged("its address is not allowed");
}

#[test]
fn a_flood_of_bad_clients_is_logged_briefly_and_hides_no_other_reason() {
    let served = Served::by(rankstore!());
    let dropped =
        |request: &[u8]| assert_eq!(client(&served, request).read(&mut [0]).unwrap_or(0), 0);
    (0..200).for_each(|_| dropped(b"\xff"));
    dropped(&[&[0x03][..], &u64::MAX.to_le_bytes()].concat());
    let log = Vec::from_iter(std::iter::from_fn(|| {
        Some(served.process.logged("")).filter(|line| !line.contains("more connections"))
    }));
    served.process.signal(Signal::TERM);
    assert_eq!(
        log.iter()
            .filter(|line| line.contains("unknown opcode"))
            .count(),
        10
    );
    assert!(
        log.iter()
            .any(|line| line.contains("past the limit of 8192")),
        "{log:?}"
    );
}

#[test]
fn mistakes_are_named() {
    let served = Served::by(rankstore!());
    let store_port = served.url.replace("tcp://", "");
    for (line, variable, code, complaint) in [
        (&*format!("status {store_port}"), "UNUSED", 4, "--admin"),
        ("status hash://", "UNUSED", 4, "only a tcp:// server"),
        ("status 127.0.0.1:1 --tls-ca ca.pem", "UNUSED", 2, "no TLS"),
        ("status 29501", "UNUSED", 2, "HOST:PORT"),
        (
            "serve --listen 127.0.0.1:0 --allow 10.0.0/8",
            "UNUSED",
            2,
            "no network",
        ),
        (
            "serve --listen 127.0.0.1:0 --tls-ca ca.pem",
            "UNUSED",
            2,
            "all three",
        ),
        (
            "serve --listen 127.0.0.1:0 --max-memory 512",
            "UNUSED",
            2,
            "512MiB",
        ),
        (
            &format!("serve --listen 127.0.0.1:0 --admin {store_port}"),
            "UNUSED",
            4,
            "in use",
        ),
        (
            "serve --listen 127.0.0.1:0",
            "TORCH_TCPSTORE_TLS_PSK",
            4,
            "pre-shared key",
        ),
        (
            &format!("count {}", served.url),
            "TORCH_TCPSTORE_TLS_PSK_FILE",
            4,
            "pre-shared key",
        ),
    ] {
        let (status, stdout, stderr) =
            Process::spawn(rankstore!().args(line.split(' ')).env(variable, "x")).finish();
        assert_eq!((status.code(), stdout), (Some(code), vec![]), "{line}");
        assert!(stderr.concat().contains(complaint), "{line}: {stderr:?}");
    }
}
