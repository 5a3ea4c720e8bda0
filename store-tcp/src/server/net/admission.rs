//! Refuses a new connection, or counts it and gives it a task.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use store_core::backend::Deadline;
use tokio::net::TcpStream;

use super::connection::Connection;
use super::tls_handshake::accept_tls;
use crate::server::drops::Dropped;
use crate::server::shared::Shared;

/// Counts a connection until it is dropped.
struct Counted(Arc<Shared>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(super) fn admit(stream: TcpStream, peer: SocketAddr, shared: &Arc<Shared>) {
    crate::socket_hook::note_socket(&stream);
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
    let handshake = Box::new(Deadline::after(shared.settings.handshake_timeout));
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
        match Box::pin(handshake.run(accept_tls(stream, acceptor, note))).await {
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
