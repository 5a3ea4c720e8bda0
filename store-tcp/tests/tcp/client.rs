//! How the client uses the network: in both protocols, or in PyTorch's.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use store_core::{ErrorKind, KeyCounting, KeyDeletion, Store, StoreExt};
use store_tcp::{Barrier, Server};
use test_support::{Proxy, patiently, reserve_port};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::{open, server, try_open};

pub async fn watched(server: &Server, protocol: &str) -> (Proxy, Arc<dyn Store>) {
    let proxy = Proxy::start(server.local_addr()).await;
    let store = open(format!("tcp://{}?protocol={protocol}", proxy.address())).await;
    (proxy, store)
}

#[test]
fn a_read_is_one_round_trip_whether_or_not_the_key_exists() {
    patiently(async {
        let server = server();
        let (proxy, store) = watched(&server, "c10d").await;
        store.set("k", b"v").await.unwrap();
        let present = proxy.record(async { store.get("k").await.unwrap() }).await;
        let missing = proxy
            .record(async { store.try_get("m").await.unwrap() })
            .await;
        assert_eq!([present.len(), missing.len()], [1, 1]);
    });
}

// A request in two writes is what makes Nagle's algorithm and delayed ACKs stall for 40 ms.
#[test]
fn each_call_leaves_in_one_write() {
    patiently(async {
        let server = server();
        let (proxy, store) = watched(&server, "c10d").await;
        let deletion = store.capability::<dyn KeyDeletion>().unwrap();
        let pairs = async {
            for _ in 0..1000 {
                store.set("k", b"v").await.unwrap();
                assert!(deletion.delete_key("k").await.unwrap());
            }
        };
        assert_eq!(proxy.record(pairs).await.len(), 2000);
    });
}

#[test]
fn calls_from_many_tasks_share_one_connection_and_few_writes() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.unwrap().block_on(async {
        for protocol in ["c10d", "native"] {
            let server = server();
            let (proxy, store) = watched(&server, protocol).await;
            let adds = try_join_all((0..64).map(|_| store.add("n", 1)));
            let writes = proxy.record(async { adds.await.unwrap() }).await;
            assert!(writes.len() < 8, "{} writes", writes.len());
            assert_eq!(proxy.connections(), 1);
        }
    });
}

#[test]
fn equal_waits_share_a_connection_and_the_pool_shrinks_when_idle() {
    patiently(async {
        let server = server();
        let (proxy, store) = watched(&server, "c10d").await;
        let lists = [&["a", "b"][..], &["b", "a", "a"], &["c"]];
        let waits = try_join_all(lists.iter().cycle().take(90).map(|keys| store.wait(keys)));
        let writes = async {
            proxy.until_connections(3).await;
            store.multi_set(&[("a", b""), ("b", b""), ("c", b"")]).await
        };
        tokio::try_join!(waits, writes).unwrap();
        assert_eq!(proxy.connections(), 3);
        proxy.until_connections(1).await;
        store.close().await.unwrap();
        proxy.until_connections(0).await;
    });
}

#[test]
fn more_waits_than_the_pool_has_connections_all_end() {
    patiently(async {
        let server = server();
        let (proxy, store) = watched(&server, "c10d").await;
        let keys: Vec<_> = (0..400).map(|n| n.to_string()).collect();
        let reads = try_join_all(keys.iter().map(|key| store.get(key)));
        let writes = async {
            proxy.until_connections(1 + 256).await;
            // A barrier cannot poll, so it gets a connection all the same.
            let barrier = store.extension::<dyn Barrier>().unwrap();
            barrier.barrier("b", 1, Duration::MAX).await.unwrap();
            try_join_all(keys.iter().map(|key| store.set(key, key.as_bytes()))).await
        };
        assert_eq!(tokio::try_join!(reads, writes).unwrap().0, keys);
        assert!(proxy.connections() <= 1 + 256 + 1);
    });
}

#[test]
fn a_dropped_handle_closes_its_connections() {
    patiently(async {
        let server = server();
        let (proxy, store) = watched(&server, "c10d").await;
        tokio::select! {
            _ = store.get("never") => panic!("the key does not exist"),
            () = proxy.until_connections(2) => {}
        }
        drop(store);
        proxy.until_connections(0).await;
    });
}

#[test]
fn a_closed_port_fails_at_the_deadline_with_the_last_cause() {
    patiently(async {
        let (_reserved, port) = reserve_port();
        let started = Instant::now();
        let error = try_open(format!("tcp://127.0.0.1:{port}?timeout=2s"))
            .await
            .unwrap_err();
        assert!((2..7).contains(&started.elapsed().as_secs()));
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        let text = error.to_string();
        assert!(
            text.contains("refused") && text.contains(&port.to_string()),
            "{text}"
        );
    });
}

#[test]
fn clients_may_start_before_their_server() {
    patiently(async {
        let (_reserved, port) = reserve_port();
        let url = format!("tcp://localhost:{port}");
        let early = join_all((0..20).map(|_| open(&url)));
        let late = async {
            try_open(format!("{url}?timeout=3s")).await.unwrap_err();
            Server::builder().bind(("127.0.0.1", port)).unwrap()
        };
        let (clients, _server) = tokio::join!(early, late);
        try_join_all(clients.iter().map(|client| client.add("n", 1)))
            .await
            .unwrap();
        assert_eq!(clients[0].get("n").await.unwrap(), "20");
    });
}

// Any lookup blocks, so it needs a thread from the runtime's pool.
#[test]
fn an_ip_address_is_not_looked_up() {
    let server = server();
    let threads_started = |host: &str| {
        let threads = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&threads);
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.on_thread_start(move || {
            counter.fetch_add(1, Ordering::SeqCst);
        });
        let url = format!("tcp://{host}:{}", server.local_addr().port());
        builder.enable_all().build().unwrap().block_on(async {
            let wait = Duration::from_millis(50);
            open(url).await.get_for("k", wait).await.unwrap_err();
        });
        threads.load(Ordering::SeqCst)
    };
    assert_eq!(threads_started("127.0.0.1"), 0);
    assert_eq!(threads_started("localhost"), 1);
}

#[test]
fn something_else_on_the_port_is_named_at_once() {
    patiently(async {
        for (reply, complaint) in [
            (
                &b"HTTP/1.1 400 Bad Request\r\n\r\n"[..],
                "not a TCPStore server",
            ),
            (b"\x52\x53\x4c\x7f", "requires TLS"),
        ] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("tcp://{}?timeout=none", listener.local_addr().unwrap());
            let impostor = async {
                let (mut stream, _) = listener.accept().await.unwrap();
                stream.read_u8().await.unwrap();
                stream.write_all(reply).await.unwrap();
                stream
            };
            let error = tokio::join!(try_open(url), impostor).0.unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
        }
    });
}

#[test]
fn the_join_counter_is_not_a_callers_key() {
    patiently(async {
        let server = server();
        let store = open(format!("{}?world_size=2", server.url())).await;
        let counting = store.capability::<dyn KeyCounting>().unwrap();
        assert_eq!(counting.num_keys().await.unwrap(), 0);
    });
}

#[test]
fn the_servers_barrier_holds_until_all_arrive() {
    patiently(async {
        let server = server();
        let store = open(server.url()).await;
        let barrier = store.extension::<dyn Barrier>().unwrap();
        let alone = barrier.barrier("b", 3, Duration::ZERO).await.unwrap_err();
        assert_eq!(alone.kind(), ErrorKind::Timeout);
        store.wait(&["b"]).await.unwrap();
        try_join_all([(); 2].map(|()| barrier.barrier("b", 3, Duration::MAX)))
            .await
            .unwrap();
        store.set("text", b"abc").await.unwrap();
        let on_text = barrier.barrier("text", 1, Duration::MAX).await.unwrap_err();
        assert_eq!(on_text.kind(), ErrorKind::NotAnInteger);
    });
}

#[test]
fn a_barrier_is_passed_although_its_connection_went_silent() {
    let passing = |protocol| async move {
        let server = server();
        let (proxy, store) = watched(&server, protocol).await;
        let peer = open(server.url()).await;
        let [first, last] = [&store, &peer].map(|store| store.extension::<dyn Barrier>().unwrap());
        let releasing = async {
            peer.wait(&["b"]).await?;
            proxy.silence();
            last.barrier("b", 2, Duration::MAX).await
        };
        tokio::try_join!(first.barrier("b", 2, Duration::from_secs(60)), releasing).unwrap();
        assert_eq!(peer.get("b").await.unwrap(), "2");
    };
    patiently(join_all(["c10d", "native"].map(passing)));
}

#[test]
fn mistakes_in_the_url_fail_before_any_connection() {
    for (url, complaint) in [
        (
            "tcp://127.0.0.1:1?timout=1",
            "allow, bind, ca, cert, key, linger, mark, prefix, protocol, rank",
        ),
        ("tcp://127.0.0.1:1,127.0.0.1:2", "one host"),
        ("tcp://127.0.0.1:1/job", "?prefix=job"),
        ("tcp://me:secret@127.0.0.1:1", "takes no user"),
        ("tcp://127.0.0.1:0", "port 0"),
        (
            "tcp://127.0.0.1:1?wait_for_workers=true",
            "needs world_size",
        ),
        ("tcp://127.0.0.1:1?serve=maybe", "true or false"),
        ("tcp://127.0.0.1:1?protocol=grpc", "c10d or native"),
        ("tcp://127.0.0.1:1?bind=eth0", "an IP address"),
        (
            "tcp://127.0.0.1:1?allow=10.0.0.0/8,lan",
            "\"lan\" is no network",
        ),
    ] {
        let error = patiently(try_open(url)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BadUrl);
        assert!(error.to_string().contains(complaint), "{error}");
    }
}
