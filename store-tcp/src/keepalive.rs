use std::io;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

pub const DEFAULT_IDLE: Duration = Duration::from_secs(60);
const PROBES: u32 = 6;

/// Makes the system notice a peer whose machine lost power, which an idle connection never would.
pub fn enable<'s>(socket: impl Into<SockRef<'s>>, idle: Duration) -> io::Result<()> {
    // The system counts in seconds, up to about nine hours.
    let seconds = |time: Duration| Duration::from_secs(time.as_secs().clamp(1, 32_767));
    let keepalive = TcpKeepalive::new()
        .with_time(seconds(idle))
        .with_interval(seconds(idle / PROBES))
        .with_retries(PROBES);
    socket.into().set_tcp_keepalive(&keepalive)
}
