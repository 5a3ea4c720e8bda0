use std::io;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

/// Makes the system notice a peer whose machine lost power, which an idle connection never would.
pub(crate) fn enable<'s>(socket: impl Into<SockRef<'s>>) -> io::Result<()> {
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(60))
        .with_interval(Duration::from_secs(10));
    socket.into().set_tcp_keepalive(&keepalive)
}
