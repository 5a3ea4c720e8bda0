use std::net::Shutdown;

use socket2::SockRef;
use tokio::net::TcpStream;

/// Ends its connection when dropped. Closing would not, while a forked child has a copy, and a host
/// would wait for that child.
pub(super) struct Socket(pub(super) TcpStream);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.0).shutdown(Shutdown::Write);
    }
}
