//! Where our server does better than PyTorch's, and its limits.

use futures_util::future::join_all;
use store_core::{ErrorKind, StoreExt};
use store_tcp::Server;
use test_support::patiently;

use crate::raw::{Raw, VALIDATE, field, request};
use crate::{open, server};

const SET: u8 = 0x01;
const COMPARE_SET: u8 = 0x02;
const GET: u8 = 0x03;
const QUEUE_PUSH: u8 = 0x0e;
const QUEUE_POP: u8 = 0x0f;
const CANCEL_WAIT: &[u8] = &[0x0c];

fn wait(key: &[u8]) -> Vec<u8> {
    [&[0x06][..], &1_u64.to_le_bytes(), &field(key)].concat()
}

fn barrier(key: &[u8], world_size: i64) -> Vec<u8> {
    [&request(0x12, &[key])[..], &world_size.to_le_bytes()].concat()
}

/// A connection whose request the server has seen and not answered.
fn blocked(server: &Server, request: &[u8]) -> Raw {
    let mut connection = Raw::validated(server);
    connection.send(request);
    Raw::validated(server).let_server_catch_up();
    assert!(connection.is_open_and_silent());
    connection
}

#[test]
fn a_wrong_or_missing_handshake_is_closed_at_once() {
    let server = server();
    for opening in [&b"\x00\x01\x00\x00\x00"[..], b"\x07", b"GET / HTTP/1.1\r\n"] {
        let mut connection = Raw::connect(&server);
        connection.send(opening);
        assert!(connection.is_closed());
    }
}

#[test]
fn replies_before_a_bad_request_still_arrive() {
    let server = server();
    let mut connection = Raw::connect(&server);
    connection.send(&[VALIDATE, b"\x0dping", b"\xff"].concat());
    assert_eq!(connection.receive(4), b"ping");
    assert!(connection.is_closed());
}

#[test]
fn a_multi_set_shows_only_once_it_is_whole() {
    let server = server();
    let pairs = [b"/a", &b"1"[..], b"/b", b"2"].map(field).concat();
    let multi_set = [&[0x0b][..], &2_u64.to_le_bytes(), &pairs].concat();
    let (most, last) = multi_set.split_at(multi_set.len() - 1);
    let mut writer = blocked(&server, most);
    let mut waiter = blocked(&server, &wait(b"/a"));
    writer.send(last);
    assert_eq!(waiter.receive(1), [0]);
}

#[test]
fn a_failed_compare_set_wakes_nobody() {
    let server = server();
    let mut waiter = blocked(&server, &wait(b"/k"));
    let mut writer = Raw::validated(&server);
    writer.send(&request(COMPARE_SET, &[b"/k", b"old", b"new"]));
    assert_eq!(writer.receive(11), field(b"old"));
    writer.let_server_catch_up();
    assert!(waiter.is_open_and_silent());
}

#[test]
fn only_the_last_arrival_releases_a_barrier() {
    let server = server();
    let mut waiter = blocked(&server, &wait(b"/b"));
    let mut first = blocked(&server, &barrier(b"/b", 2));
    assert_eq!(waiter.receive(1), [0]);
    waiter.send(&request(SET, &[b"/b", b"1"]));
    waiter.let_server_catch_up();
    assert!(first.is_open_and_silent());
    waiter.send(&barrier(b"/b", 2));
    assert_eq!([first.receive(1), waiter.receive(1)], [[0], [0]]);
}

#[test]
fn a_queues_wake_up_passes_on_unless_it_is_used() {
    let server = server();
    let [mut cancels, mut leaves, mut pops, mut last] =
        [(); 4].map(|()| blocked(&server, &wait(b"/q")));
    let mut pusher = Raw::validated(&server);
    pusher.send(&request(QUEUE_PUSH, &[b"/q", b"1"]));
    assert_eq!(cancels.receive(1), [0]);
    cancels.send(CANCEL_WAIT);
    assert_eq!(leaves.receive(1), [0]);
    drop(leaves);
    assert_eq!(pops.receive(1), [0]);
    pops.send(&request(QUEUE_POP, &[b"/q"]));
    assert_eq!(pops.receive(17)[8..], field(b"1"));
    drop(pops);
    pusher.let_server_catch_up();
    assert!(last.is_open_and_silent());
}

#[test]
fn the_hello_cannot_be_overwritten() {
    let server = server();
    let mut connection = Raw::validated(&server);
    connection.send(&request(SET, &[b"rankstore/hello", b"mine"]));
    assert!(connection.is_closed());
    let mut connection = Raw::validated(&server);
    connection.send(&request(GET, &[b"rankstore/hello"]));
    assert_eq!(&connection.receive(20)[8..], b"rankstore/1 ");
}

#[test]
fn a_client_that_reads_late_gets_every_reply() {
    let server = server();
    let value = vec![7; 100_000];
    let mut connection = Raw::validated(&server);
    connection.send(&request(SET, &[b"/k", &value]));
    connection.send(&request(GET, &[b"/k"]).repeat(500));
    Raw::validated(&server).let_server_catch_up();
    assert!(connection.receive(500 * 100_008) == field(&value).repeat(500));
}

// Such a value goes out from a copy in a file.
#[test]
fn a_value_that_many_read_is_always_the_one_of_the_moment() {
    const APPEND: u8 = 0x09;
    let server = server();
    let mut value = Vec::from_iter((0..=250).cycle().take(3 << 20));
    let mut writer = Raw::validated(&server);
    writer.send(
        &[
            request(SET, &[b"/k", &value]),
            request(SET, &[b"/small", b"s"]),
        ]
        .concat(),
    );
    let mut readers = Vec::new();
    for round in 0..12 {
        writer.let_server_catch_up();
        for _ in 0..3 {
            // More than the socket takes, so that the change comes while replies are under way.
            let mut reader = Raw::validated(&server);
            let keys = [field(b"/k"), field(b"/small")].concat().repeat(3);
            reader.send(&[&[0x0a][..], &6_u64.to_le_bytes(), &keys].concat());
            let expected = [field(&value), field(b"s")].concat().repeat(3);
            assert_eq!(reader.receive(1), expected[..1]);
            readers.extend((round % 4 == 0).then_some((reader, expected)));
        }
        if round % 2 == 0 {
            value.push(round);
            writer.send(&request(APPEND, &[b"/k", &[round]]));
        } else {
            value[usize::from(round)] ^= 0xff;
            writer.send(&request(SET, &[b"/k", &value]));
        }
    }
    for (mut reader, expected) in readers {
        assert!(reader.receive(expected.len() - 1) == expected[1..]);
    }
}

#[test]
fn values_go_up_to_64_mib_by_default() {
    let server = server();
    patiently(async {
        let store = open(server.url()).await;
        let value = vec![7; (64 << 20) + 1];
        store.set("k", &value[1..]).await.unwrap();
        assert!(store.get("k").await.unwrap() == value[1..]);
        let error = store.set("k", &value).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TooLarge);
    });
    let mut connection = Raw::validated(&server);
    connection.send(&request(SET, &[b"/k"]));
    connection.send(&((64_u64 << 20) + 1).to_le_bytes());
    assert!(connection.is_closed());
}

#[test]
fn two_thousand_ranks_join_through_a_backlog_of_16_and_each_counts_once() {
    patiently(async {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(16).unwrap().into_std().unwrap();
        let server = Server::builder().serve(listener).unwrap();
        let url = format!("{}?world_size=2000", server.url());
        let ranks = join_all((0..2000).map(|_| tokio::spawn(open(url.clone())))).await;
        assert!(ranks.iter().all(Result::is_ok));
        let mut connection = Raw::validated(&server);
        connection.send(&request(GET, &[b"init/"]));
        assert_eq!(connection.receive(12), field(b"2000"));
    });
}

#[test]
fn shutdown_closes_connections_and_frees_the_port() {
    let server = server();
    let address = server.local_addr();
    let mut waiter = blocked(&server, &wait(b"/k"));
    let taken = Server::builder().bind(address).unwrap_err().to_string();
    assert!(taken.contains(&address.to_string()) && taken.contains("in use"));
    patiently(server.shutdown());
    assert!(waiter.is_closed());
    Server::builder().bind(address).unwrap();
}
