//! A connection that the proxy has counted obeys every fault that comes after.

use std::net::SocketAddr;

use conformance_tests::Proxy;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

async fn listener() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Connects to a new proxy and calls `fault` before the connection's own task first runs: on one thread, a task that
/// the count wakes is ahead of it in the queue.
async fn fault_once_counted(
    server: SocketAddr,
    fault: impl FnOnce(&Proxy) + Send + 'static,
) -> (Proxy, TcpStream) {
    let proxy = Proxy::start(server).await;
    let address = proxy.address();
    let faulting = tokio::spawn(async move {
        proxy.until_connections(1).await;
        fault(&proxy);
        proxy
    });
    tokio::task::yield_now().await;
    let client = TcpStream::connect(address).await.unwrap();
    (faulting.await.unwrap(), client)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cut_closes_a_connection_that_was_just_counted() {
    for round in 0..200 {
        let (_server, address) = listener().await;
        let proxy = Proxy::start(address).await;
        let _client = std::net::TcpStream::connect(proxy.address()).unwrap();
        // Polling sees the count sooner than a wake-up would.
        while proxy.connections() == 0 {
            std::thread::yield_now();
        }
        proxy.cut().await;
        assert_eq!(proxy.connections(), 0, "round {round}");
    }
}

#[tokio::test]
async fn silence_covers_a_connection_that_was_just_counted() {
    let (server, address) = listener().await;
    let (proxy, mut silenced) = fault_once_counted(address, Proxy::silence).await;
    let (passed_on, _) = server.accept().await.unwrap();
    silenced.write_all(b"lost").await.unwrap();

    // A later connection's bytes arrive, so the earlier ones have had their turn.
    let mut later = TcpStream::connect(proxy.address()).await.unwrap();
    later.write_all(b"kept").await.unwrap();
    let (later_passed_on, _) = server.accept().await.unwrap();
    later_passed_on.readable().await.unwrap();

    let read = passed_on.try_read(&mut [0; 4]);
    assert_eq!(read.unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[tokio::test]
async fn a_redirect_leaves_a_connection_that_was_just_counted() {
    let ((first, first_address), (second, second_address)) = (listener().await, listener().await);
    let _open =
        fault_once_counted(first_address, move |proxy| proxy.redirect(second_address)).await;
    tokio::select! {
        accepted = first.accept() => drop(accepted.unwrap()),
        _ = second.accept() => panic!("an open connection went to the new server"),
    }
}
