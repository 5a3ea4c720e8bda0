//! What the native protocol adds. Its rarer orders of events are in the crate's simulation.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use store_core::{ErrorKind, Store, StoreExt};
use store_tcp::Server;
use store_tcp::status::Status;
use test_support::{Proxy, assert_fails, eventually, patiently};

use crate::client::watched;
use crate::raw::{Raw, field, request};
use crate::{open, server};

const SWITCH: &[u8] = b"\xf0";
const CLOSE: u8 = 2;
const PING: u8 = 3;
const ADD: u8 = 12;
const POP: u8 = 19;

pub async fn status(store: &Arc<dyn Store>) -> Status {
    Status::of(&**store).await.unwrap()
}

fn frame(header: &[u8], body: &[u8]) -> Vec<u8> {
    let (header_len, body_len) = (header.len() as u32, body.len() as u64);
    [
        &header_len.to_le_bytes()[..],
        &body_len.to_le_bytes(),
        header,
        body,
    ]
    .concat()
}

/// It adds 1, and the header is written out by hand, so that the documented bytes are what is tested.
fn add(id: u8, key: &[u8]) -> Vec<u8> {
    frame(&[0x08, id, 0x10, ADD, 0x20, 2], &field(key))
}

pub fn pop(id: u8, queue: &[u8]) -> Vec<u8> {
    frame(&[0x08, id, 0x10, POP], &field(queue))
}

pub fn close() -> Vec<u8> {
    frame(&[0x10, CLOSE], b"")
}

/// A connection in the session of this number, which outlives it by ten minutes.
pub fn attached(server: &Server, session: u64, attempt: u8, last_sent: u8) -> Raw {
    let rest = [0x10, attempt, 0x18, 0xc0, 0xcf, 0x24, 0x28, last_sent];
    let header = [
        &[0x10, 1, 0x2a, 17, 0x09][..],
        &session.to_le_bytes(),
        &rest,
    ]
    .concat();
    let mut raw = Raw::validated(server);
    raw.send(&[SWITCH, &frame(&header, b"")].concat());
    assert_eq!(reply_header(&mut raw), b"");
    raw
}

fn reply_header(raw: &mut Raw) -> Vec<u8> {
    let lengths = raw.receive(12);
    assert_eq!(lengths[4..], [0; 8]);
    raw.receive(u32::from_le_bytes(lengths[..4].try_into().unwrap()) as usize)
}

#[test]
fn a_write_that_comes_again_is_answered_from_its_receipt() {
    let server = server();
    let mut first = attached(&server, 7, 1, 0);
    first.send(&add(1, b"/n"));
    assert_eq!(reply_header(&mut first), [0x08, 1, 0x10, 2]);
    let mut second = attached(&server, 7, 2, 1);
    assert!(first.is_closed());
    second.send(&[add(1, b"/n"), add(2, b"/n")].concat());
    assert_eq!(reply_header(&mut second), [0x08, 1, 0x10, 2]);
    assert_eq!(reply_header(&mut second), [0x08, 2, 0x10, 4]);

    let mut unknown = attached(&server, 8, 2, 1);
    unknown.send(&add(1, b"/n"));
    assert!(String::from_utf8_lossy(&reply_header(&mut unknown)).contains("no longer knows"));
}

#[test]
fn a_bad_frame_closes_its_connection_and_an_unknown_operation_does_not() {
    let server = server();
    let mut bystander = attached(&server, 1, 1, 0);
    let bad = [
        vec![0xff; 12],
        frame(b"\xff", b""),
        frame(&[0x10, PING], b"short"),
    ];
    for (bytes, session) in bad.iter().zip(2..) {
        let mut raw = attached(&server, session, 1, 0);
        raw.send(bytes);
        assert!(raw.is_closed());
    }
    bystander.send(&[frame(&[0x08, 1, 0x10, 99], b""), frame(&[0x10, PING], b"")].concat());
    assert!(String::from_utf8_lossy(&reply_header(&mut bystander)).contains("operation 99"));
    assert_eq!(reply_header(&mut bystander), b"");
    let status = patiently(async { status(&open(server.url()).await).await });
    assert_eq!(status.dropped["protocol"], 3);
}

#[test]
fn sessions_that_never_return_and_receipts_never_acknowledged_stay_within_the_memory() {
    const LIMIT: u64 = 256 << 10;
    let server = Server::builder()
        .max_memory(LIMIT as usize)
        .bind("127.0.0.1:0")
        .unwrap();
    patiently(async {
        let store = open(server.url()).await;
        for session in 0..1000 {
            let mut raw = attached(&server, session, 1, 0);
            raw.send(&add(1, b"/n"));
            reply_header(&mut raw);
        }
        store.set("large", &[0; 100 << 10]).await.unwrap();
        let mut hoarder = attached(&server, 1000, 1, 0);
        let with_long_id = |id: u16| {
            let header = [0x08, id as u8 | 0x80, (id >> 7) as u8, 0x10, ADD];
            frame(&header, &field(b"/n"))
        };
        hoarder.send(&Vec::from_iter((200..2200).flat_map(with_long_id)));
        while !hoarder.is_closed() {}
        assert_eq!(store.add("n", 0).await.unwrap(), 1000);
        let status = status(&store).await;
        assert!(
            status.memory.sessions < LIMIT && status.sessions < 500,
            "{status:?}"
        );
        assert_eq!(status.dropped["memory"], 1);
    });
}

#[test]
fn adds_and_pops_are_exact_through_a_proxy_that_cuts_every_30_ms() {
    patiently(async {
        let server = server();
        let proxy = Proxy::start(server.local_addr()).await;
        let handles = join_all((0..4).map(|_| open(format!("tcp://{}", proxy.address())))).await;
        let (cut, cuts) = tokio::sync::watch::channel(0);
        let cutting = async {
            loop {
                tokio::time::sleep(Duration::from_millis(30)).await;
                proxy.cut().await;
                cut.send_modify(|cuts| *cuts += 1);
            }
        };
        let work = async |store: &Arc<dyn Store>| {
            let (queues, mut popped) = (store.as_queues().unwrap(), Vec::new());
            while *cuts.borrow() < 30 {
                let sum = store.add("n", 1).await.unwrap().to_string();
                let (item, ()) = tokio::try_join!(
                    queues.queue_pop("q"),
                    queues.queue_push("q", sum.as_bytes())
                )
                .unwrap();
                popped.push(str::from_utf8(&item).unwrap().parse::<usize>().unwrap());
            }
            popped
        };
        let mut popped = tokio::select! {
            popped = join_all(handles.iter().cycle().take(16).map(work)) => popped.concat(),
            never = cutting => never,
        };
        popped.sort_unstable();
        assert!(popped.len() >= 16 && popped.iter().copied().eq(1..=popped.len()));
        assert_eq!(handles[0].get("n").await.unwrap(), popped.len().to_string());
    });
}

#[test]
fn ten_thousand_waits_use_one_connection_and_end_with_their_callers() {
    patiently(async {
        let server = server();
        let store = open(server.url()).await;
        let keys = Vec::from_iter((0..10_000).map(|number| number.to_string()));
        let all_wait = async |count: u64| {
            while status(&store)
                .await
                .awaited
                .first()
                .map_or(0, |group| group.key_count)
                != count
            {}
        };
        tokio::select! {
            _ = try_join_all(keys.iter().map(|key| store.get(key))) => panic!("no key exists"),
            () = all_wait(10_000) => {}
        }
        all_wait(0).await;
        let writes = async {
            all_wait(10_000).await;
            store
                .multi_set(&Vec::from_iter(
                    keys.iter().map(|key| (&**key, key.as_bytes())),
                ))
                .await
        };
        let reads = try_join_all(keys.iter().map(|key| store.get(key)));
        assert_eq!(tokio::try_join!(reads, writes).unwrap().0, keys);
        assert_eq!(status(&store).await.connections_accepted, 1);
    });
}

#[test]
fn stock_and_native_clients_wake_each_other() {
    patiently(async {
        let server = server();
        let (store, mut stock) = (open(server.url()).await, Raw::validated(&server));
        stock.send(&[&[0x06][..], &1_u64.to_le_bytes(), &field(b"/ours")].concat());
        let both_wait = async {
            while status(&store).await.waiting_clients < 2 {}
            store.set("ours", b"").await.unwrap();
            assert_eq!(stock.receive(1), [0]);
            stock.send(&request(0x01, &[b"/theirs", b"v"]));
        };
        assert_eq!(tokio::join!(store.get("theirs"), both_wait).0.unwrap(), "v");
    });
}

#[test]
fn a_refusal_has_a_cause_and_a_known_outcome_and_ends_no_connection() {
    let builder = Server::builder()
        .max_value_len(300 << 10)
        .max_request_len(500 << 10);
    let server = builder.max_memory(1 << 20).bind("127.0.0.1:0").unwrap();
    patiently(async {
        let (store, value) = (open(server.url()).await, vec![b'v'; 300 << 10]);
        store
            .multi_set(&[("a", &value), ("b", &value)])
            .await
            .unwrap();
        let refusals = [
            (
                store.as_appending().unwrap().append("a", b"!").await,
                ErrorKind::TooLarge,
                "307201 bytes",
            ),
            (
                store.compare_set("a", &value, &value).await.map(drop),
                ErrorKind::TooLarge,
                "512000",
            ),
            (
                store.add("a", 1).await.map(drop),
                ErrorKind::NotAnInteger,
                "\"a\"",
            ),
            (
                store
                    .multi_set(&[("c", &value), ("d", &value[..50 << 10])])
                    .await,
                ErrorKind::Io,
                "--max-memory",
            ),
        ];
        for (outcome, kind, cause) in refusals {
            assert!(
                outcome
                    .as_ref()
                    .is_err_and(|error| !error.outcome_unknown()),
                "{cause}"
            );
            assert_fails(outcome, kind, cause);
        }
        let status = status(&store).await;
        assert_eq!((status.connections_accepted, status.refused_writes), (1, 1));
    });
}

#[test]
fn room_that_is_promised_to_one_write_is_refused_to_the_next() {
    let server = Server::builder()
        .max_memory(1 << 20)
        .bind("127.0.0.1:0")
        .unwrap();
    let write = frame(
        &[0x08, 1, 0x10, 9],
        &[field(b"/first"), field(&[0; 600 << 10])].concat(),
    );
    let mut slow = attached(&server, 1, 1, 0);
    slow.send(&write[..100]);
    patiently(async {
        let store = open(server.url()).await;
        while status(&store).await.memory.buffers == 0 {}
        assert_fails(
            store.set("second", &[0; 600 << 10]).await,
            ErrorKind::Io,
            "no room",
        );
    });
    slow.send(&write[100..]);
    assert_eq!(reply_header(&mut slow), [0x08, 1]);
}

#[test]
fn work_on_a_prefix_takes_one_short_request_whatever_else_is_stored() {
    patiently(async {
        let server = server();
        let (proxy, store) = watched(&server, "native").await;
        let others = Vec::from_iter((0..20_000).map(|number| format!("other/{number}")));
        let keys = others.iter().map(String::as_str).chain(["job/a", "job/b"]);
        store
            .multi_set(&Vec::from_iter(keys.map(|key| (key, &b""[..]))))
            .await
            .unwrap();
        let (listing, deletion) = (
            store.as_key_listing().unwrap(),
            store.as_prefix_deletion().unwrap(),
        );
        tokio::select! {
            biased;
            () = proxy.cut_replies_after(200) => panic!("the replies were long"),
            () = async {
                assert_eq!(listing.list_keys("job/").await.unwrap(), ["job/a", "job/b"]);
                assert_eq!(listing.count_keys("job/").await.unwrap(), 2);
                assert_eq!(deletion.delete_prefix("job/").await.unwrap(), 2);
            } => {}
        }
    });
}

#[test]
fn closing_or_dropping_a_handle_ends_its_session_at_once() {
    let server = server();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let [closed, dropped, watcher] =
        [(); 3].map(|()| runtime.block_on(open(format!("{}?reconnect=1h", server.url()))));
    for store in [&closed, &dropped] {
        runtime.block_on(store.add("n", 1)).unwrap();
    }
    assert_eq!(runtime.block_on(status(&watcher)).sessions, 3);
    runtime.block_on(closed.close()).unwrap();
    drop(dropped);
    eventually("they end", || {
        runtime.block_on(status(&watcher)).sessions == 1
    });
}
