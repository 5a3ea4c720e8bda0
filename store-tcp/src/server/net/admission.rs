//! Refuses a new connection, or counts it and gives it a task.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use store_core::backend::Deadline;
use tokio::net::TcpStream;

use super::connection::ConnectionTask;
use super::tls_handshake::accept_tls;
use crate::server::state::ServerState;
use store_proto::server::Dropped;

/// Counts a connection until it is dropped.
struct Counted(Arc<ServerState>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(super) fn admit(stream: TcpStream, peer: SocketAddr, server: &Arc<ServerState>) {
    crate::socket_hook::note_socket(&stream);
    let limit = server.settings.max_connections;
    if !server.settings.admits(peer.ip()) {
        return server.drops.note(peer, &Dropped::NotAllowed);
    }
    if server.connections.load(Ordering::Relaxed) >= limit {
        return server.drops.note(peer, &Dropped::TooMany(limit));
    }
    server.connections.fetch_add(1, Ordering::Relaxed);
    server.accepted.fetch_add(1, Ordering::Relaxed);
    let counted = Counted(Arc::clone(server));
    let handshake = Box::new(Deadline::after(server.settings.handshake_timeout));
    // This fails only if the peer is already gone, which the first read finds too.
    let _ = stream.set_nodelay(true);
    // Two kinds of task, so that a plain connection has no room set aside for TLS.
    let Some(acceptor) = server.tls.clone() else {
        let mut connection = ConnectionTask::new(stream, peer, Arc::clone(server));
        tokio::spawn(async move {
            connection.serve(handshake).await;
            drop(counted);
        });
        return;
    };
    tokio::spawn(async move {
        let server = &counted.0;
        let note = |reason| server.drops.note(peer, &reason);
        match Box::pin(handshake.run(accept_tls(stream, acceptor, note))).await {
            Some(Some(stream)) => {
                ConnectionTask::new(stream, peer, Arc::clone(server))
                    .serve(handshake)
                    .await
            }
            Some(None) => {}
            None => note(Dropped::SlowHandshake(server.settings.handshake_timeout)),
        }
    });
}
