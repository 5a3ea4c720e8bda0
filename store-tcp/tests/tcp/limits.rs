//! Each limit from both sides. Past it only the offender goes, and the data stays.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde_json::Value;
use store_core::{Error, ErrorKind, StoreExt};
use store_tcp::{Server, ServerBuilder};
use test_support::{assert_fails, eventually, patiently};

use crate::open;
use crate::raw::{Raw, VALIDATE, field, request};

const SET: u8 = 0x01;
const GET: u8 = 0x03;
const CHECK: u8 = 0x05;
const WAIT: u8 = 0x06;
const DELETE: u8 = 0x08;
const APPEND: u8 = 0x09;
const MULTI_GET: u8 = 0x0a;
const MULTI_SET: u8 = 0x0b;
const QUEUE_PUSH: u8 = 0x0e;
const PING: &[u8] = b"\x0dping";
const KIB: usize = 1 << 10;

fn list(opcode: u8, count: usize, fields: &[&[u8]]) -> Vec<u8> {
    [
        &[opcode][..],
        &(count as u64).to_le_bytes(),
        &request(0, fields)[1..],
    ]
    .concat()
}

/// A server with a bystander, who has stored a key.
struct Guarded {
    server: Server,
    bystander: Raw,
}

impl Guarded {
    fn by(builder: ServerBuilder) -> Self {
        let server = builder
            .admin(([127, 0, 0, 1], 0).into())
            .bind("127.0.0.1:0")
            .unwrap();
        let mut bystander = Raw::validated(&server);
        bystander.send(&request(SET, &[b"/kept", b"yes"]));
        bystander.let_server_catch_up();
        Self { server, bystander }
    }

    fn status(&self) -> Value {
        let (mut stream, mut reply) = (
            TcpStream::connect(self.server.admin_addr().unwrap()).unwrap(),
            String::new(),
        );
        stream.write_all(b"GET /status HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    fn memory(&self, part: &str) -> usize {
        self.status()["memory"][part].as_u64().unwrap() as usize
    }

    /// Whether the server goes on with a connection that sends this.
    fn takes(&self, bytes: &[u8]) -> bool {
        let (mut raw, mut replies) = (Raw::validated(&self.server), Vec::new());
        let _ = raw.0.write_all(&[bytes, PING].concat());
        let _ = raw.0.shutdown(std::net::Shutdown::Write);
        let _ = raw.0.read_to_end(&mut replies);
        replies.ends_with(b"ping")
    }

    #[track_caller]
    fn has_dropped(&mut self, reason: &str, count: u64) {
        assert_eq!(self.status()["dropped"][reason], count, "{}", self.status());
        self.bystander.send(&request(GET, &[b"/kept"]));
        assert_eq!(self.bystander.receive(11), field(b"yes"));
    }
}

#[test]
fn sizes_and_counts() {
    let builder = Server::builder().max_key_len(100).max_value_len(200);
    let mut guarded = Guarded::by(builder.max_request_keys(4).max_request_len(400));
    let requests: [fn(usize) -> Vec<u8>; 7] = [
        |over| request(GET, &[&vec![b'k'; 100 + over]]),
        |over| request(SET, &[b"/k", &vec![0; 200 + over]]),
        |over| request(QUEUE_PUSH, &[b"/q", &vec![0; 200 + over]]),
        |over| {
            [
                request(SET, &[b"/a", &[0; 150]]),
                request(APPEND, &[b"/a", &vec![0; 50 + over]]),
            ]
            .concat()
        },
        |over| list(CHECK, 4 + over, &vec![&b"/k"[..]; 4 + over]),
        |over| list(MULTI_SET, 4 + over, &vec![&b"/k"[..]; 8 + 2 * over]),
        |over| {
            list(
                MULTI_SET,
                2,
                &[b"/m", &[0; 200], b"/n", &vec![0; 155 + over]],
            )
        },
    ];
    for (request, dropped) in requests.into_iter().zip(1..) {
        assert!(
            guarded.takes(&request(0)) && !guarded.takes(&request(1)),
            "request {dropped}"
        );
        guarded.has_dropped("too_large", dropped);
    }
    guarded.bystander.send(&request(GET, &[b"/a"]));
    assert_eq!(guarded.bystander.receive(158), field(&[0; 150]));
}

#[test]
fn over_c10d_our_client_keeps_within_the_limits_or_names_them() {
    let builder = Server::builder().max_value_len(200).max_request_keys(4);
    let guarded = Guarded::by(builder.max_request_len(300));
    patiently(async {
        let store = open(format!("{}?protocol=c10d", guarded.server.url())).await;
        let keys = Vec::from_iter((0..50).map(|number| number.to_string()));
        store
            .multi_set(&Vec::from_iter(
                keys.iter().map(|key| (&**key, &[7; 200][..])),
            ))
            .await
            .unwrap();
        assert_eq!(store.multi_get(&keys).await.unwrap().len(), 50);
        assert_fails(
            store.compare_set("0", &[7; 200], &[8; 200]).await,
            ErrorKind::TooLarge,
            "300",
        );
        let appended = store.as_appending().unwrap().append("0", b"!").await;
        // The same is seen if it was applied, its reply was cut, and another handle wrote since.
        assert!(appended.as_ref().is_err_and(Error::outcome_unknown));
        assert_fails(appended, ErrorKind::TooLarge, "201 bytes");
        assert_eq!(store.get("0").await.unwrap(), &[7; 200][..]);
    });
}

#[test]
fn over_c10d_a_read_whose_reply_does_not_fit_fails_alone_with_the_likely_cause() {
    let guarded = Guarded::by(Server::builder().max_memory(32 << 20));
    patiently(async {
        let store = open(format!(
            "{}?protocol=c10d&timeout=60s",
            guarded.server.url()
        ))
        .await;
        // Far more than the kernel would take off the server's hands.
        let keys = Vec::from_iter((0..3400).map(|number| format!("{number:08000}")));
        for key in &keys {
            store.set(key, b"v").await.unwrap();
        }
        let listing = store.as_key_listing().unwrap().list_keys("");
        let (before, listed, behind) =
            tokio::join!(store.try_get(&keys[0]), listing, store.try_get(&keys[1]));
        assert_fails(
            listed.map(|keys| keys.len()),
            ErrorKind::ConnectionLost,
            "--max-memory",
        );
        assert_eq!(
            [before.unwrap().unwrap(), behind.unwrap().unwrap()],
            ["v"; 2]
        );
        assert_eq!(store.add("n", 1).await.unwrap(), 1);
    });
    assert!(guarded.status()["dropped"]["memory"].as_u64() < Some(20));
}

#[test]
fn idle_connections_to_the_admin_port_make_room_for_new_ones() {
    let guarded = Guarded::by(Server::builder());
    let connect = |_| TcpStream::connect(guarded.server.admin_addr().unwrap()).unwrap();
    let mut idle = Vec::from_iter((0..300).map(connect));
    assert_eq!(guarded.status()["keys"], 1);
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);
    // Had the answer waited until the idle ones timed out, this one would be gone too.
    let (newer, mut reply) = (&mut idle[200], String::new());
    newer.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
    newer.read_to_string(&mut reply).unwrap();
    assert!(reply.ends_with("ok\n"), "{reply}");
}

#[test]
fn connections() {
    let mut guarded = Guarded::by(Server::builder().max_connections(2));
    let mut second = Raw::validated(&guarded.server);
    second.let_server_catch_up();
    assert!(Raw::connect(&guarded.server).is_closed());
    guarded.has_dropped("connections", 1);
    drop(second);
    eventually("its place is free", || guarded.status()["connections"] == 1);
    assert!(guarded.takes(b""));
}

#[test]
fn the_time_for_a_handshake() {
    let mut guarded = Guarded::by(Server::builder().handshake_timeout(Duration::from_secs(2)));
    let (mut silent, mut halting) = (Raw::connect(&guarded.server), Raw::connect(&guarded.server));
    halting.send(&VALIDATE[..4]);
    assert!(silent.is_closed() && halting.is_closed());
    // The bystander has been silent for longer, but after its handshake.
    guarded.has_dropped("handshake_timeout", 2);
}

#[test]
fn a_full_store_refuses_growth_only() {
    let mut guarded = Guarded::by(Server::builder().max_memory(800 * KIB));
    let value = vec![7; 100 * KIB];
    for name in [b"/1", b"/2", b"/3"] {
        assert!(
            guarded.takes(
                &[
                    request(SET, &[name, &value]),
                    request(QUEUE_PUSH, &[b"/q", &value])
                ]
                .concat()
            )
        );
    }
    // The share of data, and half of a reserve.
    let most = 700 * KIB + 700 * KIB / 128;
    let room = most - guarded.memory("data");
    assert!(!guarded.takes(&request(APPEND, &[b"/1", &vec![0; room + 1]])));
    assert!(guarded.takes(&request(APPEND, &[b"/1", &vec![0; room]])));
    let add = [request(0x04, &[b"/n"]), 1_i64.to_le_bytes().into()].concat();
    let growths = [
        request(SET, &[b"/new", b""]),
        request(QUEUE_PUSH, &[b"/q", b""]),
        list(MULTI_SET, 2, &[b"/kept", b"no", b"/new", b""]),
        add,
    ];
    assert!(!growths.iter().any(|growth| guarded.takes(growth)));
    guarded.has_dropped("memory", 5);
    assert_eq!(guarded.memory("data"), most);

    assert!(
        guarded.takes(
            &[
                request(GET, &[b"/1"]),
                request(SET, &[b"/2", &[8; 50 * KIB]])
            ]
            .concat()
        )
    );
    assert!(guarded.takes(&[request(DELETE, &[b"/1"]), growths.concat()].concat()));
}

#[test]
fn past_the_memory_limit_the_one_that_holds_the_most_goes() {
    let half_sent = |len: usize| request(SET, &[b"/k", &vec![0; 60 << 20]])[..len].to_vec();
    let names = Vec::from_iter((0..6000).map(|number| format!("/{number:04}")));
    let long_wait = list(
        WAIT,
        names.len(),
        &Vec::from_iter(names.iter().map(String::as_bytes)),
    );
    for (hoard, part) in [(half_sent(800 * KIB), "buffers"), (long_wait, "waits")] {
        let mut guarded = Guarded::by(Server::builder().max_memory(1024 * KIB));
        let (mut hoarder, mut modest) = (
            Raw::validated(&guarded.server),
            Raw::validated(&guarded.server),
        );
        hoarder.send(&hoard);
        modest.send(&half_sent(100 * KIB));
        let used = || guarded.memory("buffers") + guarded.memory("waits");
        eventually("both are in", || {
            used() >= 900 * KIB && guarded.memory(part) >= 800 * KIB
        });
        assert!(used() < 1024 * KIB, "a declared length takes no memory");
        guarded.has_dropped("memory", 0);

        assert!(guarded.takes(&request(SET, &[b"/k", &[0; 200 * KIB]])));
        assert!(hoarder.is_closed() && modest.is_open_and_silent());
        guarded.has_dropped("memory", 1);
        drop(modest);
        eventually("all is freed", || {
            guarded.memory("buffers") + guarded.memory("waits") == 0
        });
    }
}

#[test]
fn unread_replies_count_and_so_do_the_old_values_that_they_keep_alive() {
    let mut guarded = Guarded::by(Server::builder().max_memory(56 << 20));
    assert!(guarded.takes(&request(SET, &[b"/s", &[0; 500]])));
    let mut greedy = Raw::validated(&guarded.server);
    greedy.send(&list(MULTI_GET, 130_000, &vec![&b"/s"[..]; 130_000]));
    eventually("it is dropped", || {
        guarded.status()["dropped"]["memory"] == 1
    });

    let mut readers = Vec::new();
    for round in 0..6 {
        assert!(guarded.takes(&request(SET, &[b"/big", &vec![round; 16 << 20]])));
        let mut reader = Raw::validated(&guarded.server);
        reader.send(&request(GET, &[b"/big"]));
        reader.receive(8);
        readers.push(reader);
        assert!(guarded.memory("data") + guarded.memory("buffers") <= 56 << 20);
    }
    drop(readers);
    eventually("all is freed", || guarded.memory("buffers") == 0);
    let dropped = guarded.status()["dropped"]["memory"].as_u64().unwrap();
    assert!(dropped >= 4, "{dropped}");
    guarded.has_dropped("memory", dropped);
}

#[test]
fn a_slow_reader_of_a_stored_value_is_not_the_offender() {
    let mut guarded = Guarded::by(Server::builder().max_memory(64 << 20));
    let [mut reader, mut pinner] = [(b"/a", 30), (b"/b", 12)].map(|(key, mib)| {
        assert!(guarded.takes(&request(SET, &[key, &vec![0; mib << 20]])));
        let mut reader = Raw::validated(&guarded.server);
        reader.send(&request(GET, &[key]));
        reader.receive(8);
        reader
    });
    assert!(guarded.takes(&request(SET, &[b"/b", b""])));
    assert!(!guarded.takes(&request(SET, &[b"/c", &vec![0; 40 << 20]])));
    reader.receive(30 << 20);
    pinner.receive(12 << 20);
    guarded.has_dropped("memory", 1);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs a second loopback address")]
fn only_allowed_addresses_are_admitted() {
    let builder = Server::builder()
        .allow("127.0.0.0/31")
        .unwrap()
        .allow(" 127.0.0.3")
        .unwrap();
    let mut guarded = Guarded::by(builder);
    let connect = |from: u8, to: SocketAddr| {
        let socket =
            socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket
            .bind(&SocketAddr::from(([127, 0, 0, from], 0)).into())
            .unwrap();
        socket.connect(&to.into()).unwrap();
        Raw(socket.into())
    };
    let mut admitted = connect(3, guarded.server.local_addr());
    admitted.send(VALIDATE);
    admitted.let_server_catch_up();
    assert!(connect(2, guarded.server.local_addr()).is_closed());
    for (path, code) in [("healthz", 200), ("status", 403), ("metrics", 403)] {
        let mut probe = connect(2, guarded.server.admin_addr().unwrap());
        probe.send(format!("GET /{path} HTTP/1.1\r\n\r\n").as_bytes());
        assert_eq!(probe.receive(12), format!("HTTP/1.1 {code}").as_bytes());
    }
    guarded.has_dropped("not_allowed", 3);
    assert_fails(
        Server::builder().allow("10.0.0.0/33"),
        ErrorKind::InvalidArgument,
        "10.0.0.0/8",
    );
}

#[test]
#[cfg(target_os = "linux")]
fn keepalive_clears_a_dead_peer_and_keeps_a_live_one() {
    let mut guarded = Guarded::by(Server::builder().keepalive(Duration::from_secs(1)));
    let mut dead = Raw::validated(&guarded.server);
    dead.send(&list(WAIT, 1, &[b"/never"]));
    eventually("it waits", || guarded.status()["waiting_clients"] == 1);
    // A filter of one instruction, "return 0": this socket hears nothing, as if its machine were off.
    socket2::SockRef::from(&dead.0)
        .attach_filter(&[socket2::SockFilter::new(0x06, 0, 0, 0)])
        .unwrap();
    eventually("it is cleared", || guarded.status()["waiting_clients"] == 0);
    guarded.has_dropped("dead_peer", 1);
}

#[test]
fn one_clients_waits_or_leases_leave_room_for_those_of_another() {
    let server = (Server::builder().max_memory(4 << 20).bind("127.0.0.1:0")).unwrap();
    patiently(async {
        let (busy, quiet) = (open(server.url()).await, open(server.url()).await);
        let names = Vec::from_iter((0..4000).map(|number| format!("busy/{number:01000}")));
        let (ttl, mut held) = (Duration::from_secs(600), Vec::new());
        let leasing = busy.as_leasing().unwrap();
        while let Ok(lease) = leasing.acquire_lease(&names[held.len()], b"", ttl).await {
            held.push(lease);
        }
        let mut waits = FuturesUnordered::from_iter(names.iter().map(|name| busy.get(name)));
        assert_fails(waits.next().await.unwrap(), ErrorKind::Io, "another wait");

        let name = format!("quiet/{:01000}", 0);
        let leasing = quiet.as_leasing().unwrap();
        assert!(
            leasing
                .acquire_lease(&name, b"", ttl)
                .await
                .unwrap()
                .is_some()
        );
        let keys = [&*name];
        let waited = quiet.wait_for(&keys, Duration::from_millis(100)).await;
        assert_fails(waited, ErrorKind::Timeout, "quiet/");
    });
}
