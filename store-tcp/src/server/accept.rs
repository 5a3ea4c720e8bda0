use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use store_core::backend::Deadline;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::Shared;
use super::connection::Connection;
use super::drops::Dropped;
use crate::wire::{TLS_HANDSHAKE, TLS_REQUIRED};

/// Descriptors may be freed by other parts of the process, which tells us nothing.
const RETRY_AFTER: Duration = Duration::from_millis(200);
const COMPLAIN_EVERY: Duration = Duration::from_secs(10);
/// Running out of descriptors hangs a job, which is when its status is wanted.
const KEPT_FOR_ADMIN: u64 = 32;
/// How long a client that TLS refuses has to read why.
const LAST_WORD: Duration = Duration::from_secs(1);

/// Gives each new connection a task. It never returns.
pub(super) async fn accept_all(listener: &TcpListener, shared: &Arc<Shared>, has_admin: bool) {
    let room = open_file_limit()
        .filter(|_| has_admin)
        .map(|limit| limit.saturating_sub(KEPT_FOR_ADMIN).max(1));
    let mut last_complaint = None::<Instant>;
    loop {
        let accepted = match room {
            Some(room) if shared.connections.load(Ordering::Relaxed) as u64 >= room => Err(
                io::Error::other("the last descriptors are kept for the admin port"),
            ),
            _ => listener.accept().await,
        };
        match accepted {
            Ok((stream, peer)) => admit(stream, peer, shared),
            Err(cause) if peer_gave_up(&cause) => {}
            Err(cause) => {
                if last_complaint.is_none_or(|at| at.elapsed() >= COMPLAIN_EVERY) {
                    last_complaint = Some(Instant::now());
                    let connections = shared.connections.load(Ordering::Relaxed);
                    tracing::warn!(
                        "cannot accept more than {connections} connections: {cause}{}; new clients \
                         wait until others leave",
                        open_file_limit().map_or(String::new(), |limit| format!(
                            "; the limit on open files (ulimit -n) is {limit}"
                        ))
                    );
                }
                let _ = tokio::time::timeout(RETRY_AFTER, shared.on_disconnect.notified()).await;
            }
        }
    }
}

/// Counts a connection until it is dropped.
struct Counted(Arc<Shared>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

fn admit(stream: TcpStream, peer: SocketAddr, shared: &Arc<Shared>) {
    let limit = shared.settings.max_connections;
    if !shared.settings.admits(peer.ip()) {
        return shared.drops.note(peer, &Dropped::NotAllowed);
    }
    if shared.connections.load(Ordering::Relaxed) >= limit {
        return shared.drops.note(peer, &Dropped::TooMany(limit));
    }
    shared.connections.fetch_add(1, Ordering::Relaxed);
    shared.accepted.fetch_add(1, Ordering::Relaxed);
    let counted = Counted(Arc::clone(shared));
    let handshake = Deadline::after(shared.settings.handshake_timeout);
    // This fails only if the peer is already gone, which the first read finds too.
    let _ = stream.set_nodelay(true);
    // Two kinds of task, so that a plain connection has no room set aside for TLS.
    let Some(acceptor) = shared.tls.clone() else {
        let mut connection = Connection::new(stream, peer, Arc::clone(shared));
        tokio::spawn(async move {
            connection.serve(handshake).await;
            drop(counted);
        });
        return;
    };
    tokio::spawn(async move {
        let shared = &counted.0;
        let note = |reason| shared.drops.note(peer, &reason);
        match Box::pin(handshake.run(secure(stream, acceptor, note))).await {
            Some(Some(stream)) => {
                Connection::new(stream, peer, Arc::clone(shared))
                    .serve(handshake)
                    .await
            }
            Some(None) => {}
            None => note(Dropped::SlowHandshake(shared.settings.handshake_timeout)),
        }
    });
}

async fn secure(
    mut stream: TcpStream,
    acceptor: TlsAcceptor,
    note: impl Fn(Dropped),
) -> Option<Box<TlsStream<TcpStream>>> {
    let mut first = [0];
    // A health check that only connects is nothing to log.
    stream.peek(&mut first).await.ok().filter(|len| *len > 0)?;
    if first == [TLS_HANDSHAKE] {
        let (cause, refused) = match acceptor.accept(stream).into_fallible().await {
            Ok(stream) => return Some(Box::new(stream)),
            Err(failed) => failed,
        };
        let why = crate::tls::explain(&cause).map(|(_, why)| why);
        note(Dropped::Tls(why.unwrap_or_else(|| {
            format!("its TLS handshake broke off: {cause}")
        })));
        stream = refused;
    } else {
        note(Dropped::Plain);
        stream.write_u32_le(TLS_REQUIRED).await.ok()?;
    }
    // Closing with bytes unread would reset the connection, and could lose the answer.
    stream.shutdown().await.ok()?;
    let _ = tokio::time::timeout(
        LAST_WORD,
        tokio::io::copy(&mut stream, &mut tokio::io::sink()),
    )
    .await;
    None
}

fn peer_gave_up(cause: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionAborted, ConnectionReset};
    matches!(cause.kind(), ConnectionAborted | ConnectionReset)
}

fn open_file_limit() -> Option<u64> {
    rlimit::Resource::NOFILE.get_soft().ok()
}
