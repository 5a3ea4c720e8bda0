//! A handle that hosts the server.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::{ErrorKind, Store, StoreExt};
use store_tcp::TcpStore;
use test_support::{patiently, reserve_port};
use tokio::net::TcpStream;

use crate::{open, server, try_open};

async fn host(options: &str) -> (Arc<dyn Store>, String) {
    let host = open(format!("tcp://127.0.0.1:0?rank=0&{options}")).await;
    let address = host.backend::<TcpStore>().unwrap().hosted_addr().unwrap();
    assert!(address.ip().is_loopback());
    assert!(host.info().url().contains(&address.to_string()));
    (host, address.to_string())
}

/// Fails if `closing` ends while a wait on `peer` times out.
async fn outlasts_a_wait(closing: impl Future, peer: &dyn Store) {
    tokio::select! {
        _ = closing => panic!("the host left too early"),
        waited = peer.wait_for(&["never"], Duration::from_millis(300)) => {
            assert_eq!(waited.unwrap_err().kind(), ErrorKind::Timeout);
        }
    }
}

#[test]
fn close_serves_until_every_rank_has_joined_and_left() {
    patiently(async {
        let (host, address) = host("world_size=3").await;
        host.set("k", b"v").await.unwrap();
        let mut closing = host.close();
        let elsewhere = open("tcp://127.0.0.1:0?serve=true").await;
        for rank in 1..3 {
            // Nobody is connected now, but a rank has yet to join.
            outlasts_a_wait(&mut closing, &*elsewhere).await;
            let peer = open(format!("tcp://{address}?rank={rank}&world_size=3")).await;
            outlasts_a_wait(&mut closing, &*peer).await;
            assert_eq!(peer.get("k").await.unwrap(), "v");
            peer.close().await.unwrap();
        }
        closing.await.unwrap();
        assert!(TcpStream::connect(&address).await.is_err());
    });
}

#[test]
fn a_lingering_host_waits_for_a_rank_that_was_cut_off_but_not_for_a_stranger() {
    patiently(async {
        let (host, address) = host("world_size=2&linger=none").await;
        let _stranger = TcpStream::connect(&address).await.unwrap();
        let peer = open(format!("tcp://{address}?rank=1&world_size=2")).await;
        let working = async {
            peer.set("text", b"abc").await?;
            for _ in 0..20 {
                // The server hangs up on the peer's only connection.
                let error = peer.add("text", 1).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::NotAnInteger, "{error}");
            }
            peer.close().await
        };
        tokio::try_join!(host.close(), working).unwrap();
    });
}

#[test]
fn a_dropped_host_lingers_in_the_background() {
    patiently(async {
        let (host, address) = host("world_size=2").await;
        host.set("k", b"v").await.unwrap();
        drop(host);
        let peer = open(format!("tcp://{address}?rank=1&world_size=2")).await;
        assert_eq!(peer.get("k").await.unwrap(), "v");
        peer.close().await.unwrap();
        while TcpStream::connect(&address).await.is_ok() {}
    });
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_host_that_gives_up_says_how_many_joined() {
    let log = Log::default();
    let writer = log.clone();
    tracing_subscriber::fmt()
        .with_writer(move || writer.clone())
        .init();
    patiently(async {
        let (host, address) = host("world_size=7&linger=100ms").await;
        let _peer = open(format!("tcp://{address}?rank=1&world_size=7")).await;
        host.close().await.unwrap();
    });
    let log = String::from_utf8(log.0.lock().clone()).unwrap();
    assert!(log.contains("2 of 7 ranks joined"), "{log}");
}

#[test]
fn a_host_that_computes_does_not_starve_its_peers() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.unwrap().block_on(async {
        let (host, address) = host("").await;
        // This blocks the only thread of the host's runtime.
        let peer =
            move || patiently(async { open(format!("tcp://{address}")).await.add("n", 1).await });
        assert_eq!(std::thread::spawn(peer).join().unwrap().unwrap(), 1);
        host.close().await.unwrap();
    });
}

#[test]
fn wait_for_workers_holds_open_until_all_have_joined() {
    patiently(async {
        let (_reserved, port) = reserve_port();
        let url =
            |rank| format!("tcp://localhost:{port}?rank={rank}&world_size=2&wait_for_workers=true");
        let alone = try_open(url(0) + "&timeout=1").await.unwrap_err();
        assert_eq!(alone.kind(), ErrorKind::Timeout);
        assert!(alone.to_string().contains("1 of 2 ranks joined"), "{alone}");
        // The open that failed stops its server without lingering.
        while TcpStream::connect(("127.0.0.1", port)).await.is_ok() {}

        let (host, peer) = tokio::join!(open(url(0)), open(url(1)));
        tokio::try_join!(host.close(), peer.close()).unwrap();
    });
}

#[test]
fn rank_0_hosts_unless_told_not_to() {
    patiently(async {
        let server = server();
        let error = try_open(format!("{}?rank=0", server.url()))
            .await
            .unwrap_err();
        assert!(error.to_string().contains("add serve=false"), "{error}");
        let client = open(format!("{}?rank=0&serve=false", server.url())).await;
        assert_eq!(client.backend::<TcpStore>().unwrap().hosted_addr(), None);
    });
}

#[test]
fn a_host_has_its_mark_for_the_first_client_and_admits_only_whom_it_allows() {
    patiently(async {
        let host = open("tcp://127.0.0.1:0?serve=true&mark=job/hosted&allow=::1,127.0.0.1").await;
        assert_eq!(host.try_get("job/hosted").await.unwrap().unwrap(), "");

        let stranger = tokio::net::TcpSocket::new_v4().unwrap();
        stranger.bind("127.0.0.2:0".parse().unwrap()).unwrap();
        let address = host.backend::<TcpStore>().unwrap().hosted_addr().unwrap();
        let mut stranger = stranger.connect(address).await.unwrap();
        let dropped = tokio::io::AsyncReadExt::read_u8(&mut stranger);
        // An admitted client that says nothing has 10 s for its handshake.
        let dropped = tokio::time::timeout(Duration::from_secs(9), dropped).await;
        assert!(dropped.unwrap().is_err());
        host.close().await.unwrap();
    });
}

#[test]
fn bind_overrides_the_host() {
    patiently(async {
        let host = open("tcp://node-0.invalid:0?serve=true&bind=127.0.0.1").await;
        let address = host.backend::<TcpStore>().unwrap().hosted_addr().unwrap();
        assert!(address.ip().is_loopback());
        host.close().await.unwrap();
    });
}
