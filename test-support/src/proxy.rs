use tokio::net::TcpSocket;

pub use conformance_tests::Proxy;

/// A loopback port that refuses connections, and that the system gives to nobody else while the
/// socket is kept. A server that sets `SO_REUSEADDR`, as ours and PyTorch's do, can still bind it.
pub fn reserve_port() -> (TcpSocket, u16) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    (socket, port)
}
