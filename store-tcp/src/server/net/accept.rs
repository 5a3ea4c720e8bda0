//! The accept loop, which pauses while the process is out of file descriptors.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;

use super::admission::admit;
use crate::server::state::ServerState;

/// Descriptors may be freed by other parts of the process, which tells us nothing.
const RETRY_AFTER: Duration = Duration::from_millis(200);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// Running out of descriptors hangs a job, which is when its status is wanted.
const KEPT_FOR_ADMIN: u64 = 32;

/// Gives each new connection a task. It never returns.
pub(in crate::server) async fn accept_all(
    listener: &TcpListener,
    server: &Arc<ServerState>,
    has_admin: bool,
) {
    let room = open_file_limit()
        .filter(|_| has_admin)
        .map(|limit| limit.saturating_sub(KEPT_FOR_ADMIN).max(1));
    let mut last_warning = None::<Instant>;
    loop {
        let accepted = match room {
            Some(room) if server.connections.load(Ordering::Relaxed) as u64 >= room => Err(
                io::Error::other("the last descriptors are kept for the admin port"),
            ),
            _ => listener.accept().await,
        };
        match accepted {
            Ok((stream, peer)) => admit(stream, peer, server),
            Err(cause) if peer_gave_up(&cause) => {}
            Err(cause) => {
                if last_warning.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
                    last_warning = Some(Instant::now());
                    let connections = server.connections.load(Ordering::Relaxed);
                    tracing::warn!(
                        "cannot accept more than {connections} connections: {cause}{}; new clients \
                         wait until others leave",
                        open_file_limit().map_or(String::new(), |limit| format!(
                            "; the limit on open files (ulimit -n) is {limit}"
                        ))
                    );
                }
                let _ = tokio::time::timeout(RETRY_AFTER, server.on_disconnect.notified()).await;
            }
        }
    }
}

fn peer_gave_up(cause: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionAborted, ConnectionReset};
    matches!(cause.kind(), ConnectionAborted | ConnectionReset)
}

pub(super) fn open_file_limit() -> Option<u64> {
    rlimit::Resource::NOFILE.get_soft().ok()
}
