use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;

use super::Shared;
use super::connection::Connection;

/// Descriptors may be freed by other parts of the process, which tells us nothing.
const RETRY_AFTER: Duration = Duration::from_millis(200);
const COMPLAIN_EVERY: Duration = Duration::from_secs(10);

/// Gives each new connection a task. It never returns.
pub(super) async fn accept_all(listener: TcpListener, shared: &Arc<Shared>) {
    let mut last_complaint = None::<Instant>;
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                // This fails only if the peer is already gone, which the first read finds too.
                let _ = stream.set_nodelay(true);
                let mut connection = Connection::new(stream, Arc::clone(shared));
                tokio::spawn(async move { connection.serve(peer).await });
            }
            Err(cause) if peer_gave_up(&cause) => {}
            Err(cause) => {
                if last_complaint.is_none_or(|at| at.elapsed() >= COMPLAIN_EVERY) {
                    last_complaint = Some(Instant::now());
                    let connections = shared.state.lock().session_count();
                    tracing::warn!(
                        "cannot accept more than {connections} connections: {cause}{}; new clients \
                         wait until others leave",
                        open_file_limit()
                    );
                }
                let _ = tokio::time::timeout(RETRY_AFTER, shared.on_disconnect.notified()).await;
            }
        }
    }
}

fn peer_gave_up(cause: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionAborted, ConnectionReset};
    matches!(cause.kind(), ConnectionAborted | ConnectionReset)
}

fn open_file_limit() -> String {
    #[cfg(unix)]
    if let Ok(limit) = rlimit::Resource::NOFILE.get_soft() {
        return format!("; the limit on open files (ulimit -n) is {limit}");
    }
    String::new()
}
