//! What is particular to a server in front of another store. The suite runs through it in the crate `rankstore`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use store_core::backend::{Driven, Driver, borrowed};
use store_core::{Bytes, ErrorKind, Registry, Result, StoreExt, StoreUrl};
use store_tcp::{Server, ServerBuilder};
use test_support::{Proxy, assert_fails, eventually, patiently, reserve_port};

use crate::native::status;
use crate::raw::{Raw, field, request};
use crate::{open, server};

pub fn before(builder: ServerBuilder, upstream: &str) -> ServerBuilder {
    builder.upstream(
        test_support::registry(&[store_tcp::register, store_hash::register]),
        upstream.parse().unwrap(),
    )
}

fn relay(upstream: &str) -> Result<Server> {
    before(Server::builder(), upstream)
        .admin(([127, 0, 0, 1], 0).into())
        .bind("127.0.0.1:0")
}

fn add(key: &[u8], delta: i64) -> Vec<u8> {
    [request(0x04, &[key]), delta.to_le_bytes().into()].concat()
}

async fn has_all(server: &Server, keys: &[String]) -> bool {
    let store = open(server.url()).await;
    store.check(&borrowed(keys)).await.unwrap()
}

fn health(server: &Server) -> String {
    let (mut stream, mut reply) = (
        TcpStream::connect(server.admin_addr().unwrap()).unwrap(),
        String::new(),
    );
    stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

#[test]
fn keys_are_the_upstreams_own_and_those_that_are_not_text_survive() {
    let (first, second) = (
        relay("hash://shared").unwrap(),
        relay("hash://shared").unwrap(),
    );
    let (mut writer, mut reader) = (Raw::validated(&first), Raw::validated(&second));
    writer.send(
        &[
            request(0x01, &[b"/\xff", b"odd"]),
            request(0x01, &[b"/k", b"12abc"]),
            add(b"/k", 1),
        ]
        .concat(),
    );
    assert_eq!(writer.receive(8), 13_i64.to_le_bytes());
    reader.send(&[request(0x03, &[b"/\xff"]), vec![0x11]].concat());
    let listed = [
        field(b"odd"),
        2_u64.to_le_bytes().into(),
        field(b"/\xff"),
        field(b"/k"),
    ]
    .concat();
    assert_eq!(reader.receive(listed.len()), listed);
    let direct = test_support::registry(&[store_hash::register]);
    assert_eq!(
        patiently(async { direct.open("hash://shared").await?.get("k").await }).unwrap(),
        "13"
    );
}

#[test]
fn a_relay_has_one_connection_merges_what_is_equal_and_counts_its_ranks() {
    let root = server();
    patiently(async {
        let (proxy, watcher) = (
            Proxy::start(root.local_addr()).await,
            open(root.url()).await,
        );
        let relay = relay(&format!("tcp://{}", proxy.address())).unwrap();
        let ranks =
            try_join_all((0..8).map(|_| crate::try_open(format!("{}?world_size=8", relay.url()))))
                .await
                .unwrap();
        let (before, local) = (status(&watcher).await, &ranks[0]);
        assert_eq!(
            (
                before.ranks_joined,
                before.relays[0].ranks,
                proxy.connections()
            ),
            (8, 8, 1)
        );

        // While the first is held up, the others gather behind it.
        proxy.set_stalled(true);
        let adding = try_join_all(ranks.iter().map(|rank| rank.add("n", 10)));
        let waiting = try_join_all(ranks.iter().map(|rank| rank.wait(&["n"])));
        let releasing = async {
            while status(local).await.waiting_clients < 8 {}
            proxy.set_stalled(false);
            Ok(())
        };
        let (mut sums, ..) = tokio::try_join!(adding, waiting, releasing).unwrap();
        sums.sort_unstable();
        assert_eq!(sums, [10, 20, 30, 40, 50, 60, 70, 80]);
        // Two adds, a wait, and the request for the status.
        assert!(status(&watcher).await.requests <= before.requests + 4);
    });
}

#[test]
fn a_relay_merges_the_checks_that_nccl_makes_each_second_on_each_rank() {
    const ROUNDS: u64 = 8;
    let root = server();
    patiently(async {
        let (relay, watcher) = (
            relay(&root.url().to_string()).unwrap(),
            open(root.url()).await,
        );
        let rank = async |rank: u32| {
            let store = open(relay.url()).await;
            // The ranks' timers are what is tested.
            tokio::time::sleep(Duration::from_millis(125) * rank).await;
            for _ in 0..ROUNDS {
                assert!(!store.check(&["job-7/exception_dump"]).await.unwrap());
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            store
        };
        let ranks = futures_util::future::join_all((0..8).map(rank)).await;
        let requests = status(&watcher).await.requests;
        assert!(requests < 8 * ROUNDS * 3 / 4, "{requests} requests");
        watcher.set("job-7/exception_dump", b"0").await.unwrap();
        assert!(ranks[0].check(&["job-7/exception_dump"]).await.unwrap());
    });
}

#[test]
fn a_server_that_is_no_relay_merges_the_checks_that_come_while_one_is_unanswered() {
    let root = server();
    patiently(async {
        let (proxy, watcher) = (
            Proxy::start(root.local_addr()).await,
            open(root.url()).await,
        );
        let front = relay(&format!("tcp://{}?prefix=job-7", proxy.address())).unwrap();
        let store = open(front.url()).await;
        for keys in [["exception_dump"], ["other"]] {
            let before = status(&watcher).await.requests;
            proxy.set_stalled(true);
            let mut checks = Vec::from_iter((0..16).map(|_| store.check(&keys)));
            for check in &mut checks {
                assert!(check.now_or_never().is_none());
                // This round trip keeps the checks from arriving together.
                status(&store).await;
            }
            proxy.set_stalled(false);
            assert_eq!(try_join_all(checks).await.unwrap(), [false; 16]);
            let requests = status(&watcher).await.requests - before;
            assert!(requests <= 4, "{requests} requests for {keys:?}");
        }
    });
}

#[test]
fn a_stalled_upstream_pushes_back_and_nothing_is_lost() {
    const LIMIT: u64 = 4 << 20;
    let root = server();
    patiently(async {
        let proxy = Proxy::start(root.local_addr()).await;
        let builder = before(Server::builder(), &format!("tcp://{}", proxy.address()));
        let relay = builder
            .max_memory(LIMIT as usize)
            .bind("127.0.0.1:0")
            .unwrap();
        let (store, value) = (open(relay.url()).await, vec![7; 32 << 10]);
        let keys = Vec::from_iter((0..1000).map(|number| number.to_string()));
        proxy.set_stalled(true);
        let releasing = async {
            // A newcomer is served, though the others are held back.
            let upstream = async || status(&open(relay.url()).await).await.upstream.unwrap();
            while upstream().await.state != "away" {}
            assert!(upstream().await.requests < LIMIT / value.len() as u64);
            proxy.set_stalled(false);
            Ok(())
        };
        tokio::try_join!(
            try_join_all(keys.iter().map(|key| store.set(key, &value))),
            releasing
        )
        .unwrap();
        assert!(has_all(&root, &keys).await);
    });
}

#[test]
fn an_upstream_that_comes_back_empty_drops_the_clients_and_fails_the_health_check() {
    let (_reserved, port) = reserve_port();
    let root = Server::builder().bind(("127.0.0.1", port)).unwrap();
    let relay = relay(&root.url()).unwrap();
    let mut client = Raw::validated(&relay);
    client.let_server_catch_up();
    assert!(health(&relay).contains("200 OK"));
    patiently(root.shutdown());
    let _empty = Server::builder().bind(("127.0.0.1", port)).unwrap();
    assert!(client.is_closed());
    eventually("it says so", || {
        health(&relay).contains("503") && health(&relay).contains("its data is gone")
    });
    patiently(async {
        let newcomer = open(relay.url()).await;
        assert_eq!(status(&newcomer).await.upstream.unwrap().state, "lost");
        assert_fails(
            newcomer.add("n", 1).await,
            ErrorKind::Io,
            "its data is gone",
        );
    });
}

#[test]
fn an_upstream_that_cannot_be_opened_or_is_the_server_itself_is_an_error_at_the_start() {
    let (_reserved, port) = reserve_port();
    assert_fails(
        relay(&format!("tcp://127.0.0.1:{port}?timeout=0")),
        ErrorKind::Unreachable,
        "refused",
    );
    assert_fails(relay("nothing://"), ErrorKind::BadUrl, "unknown scheme");
    for host in ["localhost", "0.0.0.0", "[::ffff:127.0.0.1]"] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let own = format!("tcp://{host}:{}", listener.local_addr().unwrap().port());
        let refused = before(Server::builder(), &own).serve(listener);
        assert_fails(refused, ErrorKind::InvalidArgument, "its own upstream");
    }
}

fn wait(name: &[u8]) -> Vec<u8> {
    [vec![0x06], 1_u64.to_le_bytes().into(), field(name)].concat()
}

#[test]
fn each_of_several_stock_takers_is_woken_for_an_item_of_its_own() {
    let root = server();
    for upstream in [root.url(), "hash://takers".into()] {
        let front = relay(&upstream).unwrap();
        let mut pusher = Raw::validated(&front);
        let mut takers = Vec::from_iter((0..4).map(|_| Raw::validated(&front)));
        takers.iter_mut().for_each(|taker| taker.send(&wait(b"/q")));
        pusher.let_server_catch_up();
        for item in 0..4 {
            pusher.send(&request(0x0e, &[b"/q", &[item]]));
            eventually("one is woken", || {
                !takers.iter_mut().all(Raw::is_open_and_silent)
            });
            let woken = takers
                .iter_mut()
                .position(|taker| !taker.is_open_and_silent());
            let mut taker = takers.remove(woken.unwrap());
            taker.send(&request(0x0f, &[b"/q"]));
            let reply = [&[0][..], &1_u64.to_le_bytes(), &field(&[item])].concat();
            assert_eq!(taker.receive(reply.len()), reply);
            assert!(takers.iter_mut().all(Raw::is_open_and_silent));
        }
    }
}

#[test]
fn stock_clients_that_wait_for_a_full_queue_and_never_pop_do_not_hold_each_other_up() {
    let front = relay("hash://onlookers").unwrap();
    let mut pusher = Raw::validated(&front);
    let mut waiters = Vec::from_iter((0..64).map(|_| Raw::validated(&front)));
    waiters.iter_mut().for_each(|each| each.send(&wait(b"/q")));
    pusher.let_server_catch_up();
    pusher.send(&request(0x0e, &[b"/q", b"item"]).repeat(waiters.len()));
    eventually("all are woken", || {
        !waiters.iter_mut().any(Raw::is_open_and_silent)
    });
}

#[test]
fn a_set_that_the_upstream_refuses_fails_no_other_of_its_batch() {
    let root = Server::builder()
        .max_memory(1 << 20)
        .bind("127.0.0.1:0")
        .unwrap();
    let front = relay(&root.url()).unwrap();
    patiently(async {
        let (store, large) = (open(front.url()).await, vec![0; 2 << 20]);
        let (first, refused, last) = tokio::join!(
            store.set("a", b"1"),
            store.set("b", &large),
            store.set("c", b"1")
        );
        assert_fails(refused, ErrorKind::Io, "full");
        first.and(last).unwrap();
        assert!(open(root.url()).await.check(&["a", "c"]).await.unwrap());
    });
}

#[test]
fn a_server_that_is_told_to_stop_first_passes_on_the_sets_of_a_client_that_has_gone() {
    let root = server();
    let front = relay(&root.url()).unwrap();
    let (mut client, keys) = (
        Raw::validated(&front),
        Vec::from_iter((0..100).map(|key| key.to_string())),
    );
    client.let_server_catch_up();
    let sets = keys
        .iter()
        .flat_map(|key| request(0x01, &[format!("/{key}").as_bytes(), b"v"]));
    client.send(&Vec::from_iter(sets));
    drop(client);
    patiently(async {
        front.shutdown().await;
        assert!(has_all(&root, &keys).await);
    });
}

#[test]
fn the_root_lists_a_relay_that_has_no_rank_yet_and_no_plain_rank() {
    let root = server();
    let _front = relay(&root.url()).unwrap();
    patiently(async {
        let rank = open(format!("{}?world_size=8", root.url())).await;
        let relays = status(&rank).await.relays;
        assert_eq!(Vec::from_iter(relays.iter().map(|relay| relay.ranks)), [0]);
    });
}

#[test]
fn servers_that_poll_wake_one_stock_taker_among_them_for_each_item() {
    let fronts = ["hash://rivals"; 2].map(|upstream| relay(upstream).unwrap());
    let mut pusher = Raw::validated(&fronts[0]);
    for round in 0..3 {
        let queue = [b'/', b'a' + round];
        let mut takers = Vec::from_iter(fronts.iter().map(Raw::validated));
        takers
            .iter_mut()
            .for_each(|taker| taker.send(&wait(&queue)));
        for item in 0..2 {
            let pushed = Instant::now();
            pusher.send(&request(0x0e, &[&queue, &[item]]));
            eventually("one is woken", || {
                !takers.iter_mut().all(Raw::is_open_and_silent)
            });
            // No event says that the other stays asleep. A slow machine makes this weaker, never wrong.
            std::thread::sleep(Duration::from_millis(150));
            let is_woken = |taker: &mut Raw| !taker.is_open_and_silent();
            let woken = Vec::from_iter(takers.extract_if(.., is_woken));
            let has_promise_lapsed = pushed.elapsed() >= Duration::from_secs(2);
            assert!(woken.len() == 1 || has_promise_lapsed, "both were woken");
            let mut taker = woken.into_iter().next().unwrap();
            taker.send(&request(0x0f, &[&queue]));
            let reply = [&[0][..], &1_u64.to_le_bytes(), &field(&[item])].concat();
            assert_eq!(taker.receive(reply.len()), reply);
            if takers.is_empty() {
                break;
            }
        }
    }
}

#[test]
fn a_relay_and_its_root_share_keys_that_are_not_text() {
    for protocol in ["native", "c10d"] {
        let root = server();
        let front = relay(&format!("{}?protocol={protocol}", root.url())).unwrap();
        let mut clients = [Raw::validated(&root), Raw::validated(&front)];
        for (client, key) in clients.iter_mut().zip([b"/\xfe", b"/\xff"]) {
            client.send(&add(key, 7));
            assert_eq!(client.receive(8), 7_i64.to_le_bytes());
        }
        for client in &mut clients {
            client.send(&[request(0x03, &[b"/\xfe"]), request(0x03, &[b"/\xff"])].concat());
            assert_eq!([client.receive_field(), client.receive_field()], [b"7"; 2]);
            client.send(&[0x11]);
            let count = u64::from_le_bytes(client.receive(8).try_into().unwrap());
            let mut listed = Vec::from_iter((0..count).map(|_| client.receive_field()));
            listed.retain(|key| key.starts_with(b"/"));
            assert_eq!(listed, [b"/\xfe", b"/\xff"]);
        }
    }
}

/// Its keys are there whenever they are checked and gone whenever they are read, as a racing writer can arrange.
struct Flickering;

#[store_core::async_trait]
impl Driver for Flickering {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        Ok(vec![None; keys.len()])
    }

    async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
        Ok(vec![true; keys.len()])
    }

    async fn until_present(&self, _: &[&str]) -> Result<()> {
        Ok(())
    }

    async fn write(&self, _: &[(&str, &[u8])]) -> Result<()> {
        Ok(())
    }

    async fn add(&self, _: &str, delta: i64) -> Result<i64> {
        Ok(delta)
    }

    async fn compare_set(&self, _: &str, expected: &[u8], new: &[u8]) -> Result<Option<Bytes>> {
        Ok(expected.is_empty().then(|| Bytes::copy_from_slice(new)))
    }

    async fn leave(&self) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_key_that_is_deleted_between_two_checks_does_not_read_as_empty_over_c10d() {
    let mut registry = Registry::new();
    registry.register("flickering", async |url: StoreUrl| {
        Ok(Driven::new(Flickering, url.finish()?))
    });
    let server = Server::builder().upstream(registry, "flickering://".parse().unwrap());
    let server = server.bind("127.0.0.1:0").unwrap();
    patiently(async {
        let store = open(format!("{}?protocol=c10d", server.url())).await;
        assert_eq!(store.try_get("key").await.unwrap(), None);
    });
}
