//! Refuses a new connection, or counts it and leads it through its handshakes to a tenant.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use store_core::backend::Deadline;
use store_proto::server::Dropped;
use tokio::net::TcpStream;

use super::accept::open_file_limit;
use super::connection::{ConnectionTask, Stream};
use super::tls_handshake::accept_tls;
use super::token_handshake::{Passed, pass};
use crate::server::state::ServerState;
use crate::server::tenant::Tenant;

/// The last part in so many of the connections is for tenants that have less than an equal part of all.
const SHARE_FOR_THE_MODEST: usize = 8;

/// Counts a connection until it is dropped.
struct Counted(Arc<ServerState>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Ordering::Relaxed);
        self.0.on_disconnect.notify_waiters();
    }
}

struct Arrival {
    peer: SocketAddr,
    needs_token: bool,
    deadline: Box<Deadline>,
    counted: Counted,
}

pub(super) fn admit(stream: TcpStream, mut peer: SocketAddr, server: &Arc<ServerState>) {
    crate::socket_hook::note_socket(&stream);
    // A listener on `::` sees IPv4 peers as IPv6 ones.
    peer.set_ip(peer.ip().to_canonical());
    let (settings, needs_token) = (&server.settings, !server.admits(peer.ip()));
    if needs_token && !settings.has_tokens() {
        return server.drops.note(peer, &Dropped::NotAllowed);
    }
    if !needs_token && proved_connections(server) >= settings.max_connections {
        return (server.drops).note(peer, &Dropped::TooMany(settings.max_connections));
    }
    server.connections.fetch_add(1, Ordering::Relaxed);
    // This fails only if the peer is already gone, which the first read finds too.
    let _ = stream.set_nodelay(true);
    let arrival = Arrival {
        peer,
        needs_token,
        deadline: Box::new(Deadline::after(settings.handshake_timeout)),
        counted: Counted(Arc::clone(server)),
    };
    if needs_token {
        let oldest = server.unproved.spawn(peer, arrival.shake_hands(stream));
        (oldest.into_iter()).for_each(|oldest| server.drops.note(oldest, &Dropped::Crowded));
    } else if settings.has_tokens() || server.tls.is_some() {
        tokio::spawn(arrival.shake_hands(stream));
    } else {
        arrival.enter_default(stream);
    }
}

fn proved_connections(server: &ServerState) -> usize {
    (server.connections.load(Ordering::Relaxed)).saturating_sub(server.unproved.len())
}

/// For a connection whose tenant has just become known.
fn check_room(server: &ServerState, tenant: &Tenant) -> Result<(), Dropped> {
    let (open, limit) = (proved_connections(server), server.settings.max_connections);
    let tenants = server.directory.lock().tenants().len();
    if tenants == 1 {
        return Ok(());
    }
    let descriptors = open_file_limit().and_then(|limit| limit.try_into().ok());
    let limit = limit.min(descriptors.unwrap_or(limit));
    let is_scarce = open >= limit - limit / SHARE_FOR_THE_MODEST;
    match is_scarce && tenant.service.lock().connections() >= limit / tenants {
        true => Err(Dropped::TooMany(limit)),
        false => Ok(()),
    }
}

impl Arrival {
    /// Serving gets a task of its own, which has no room set aside for these handshakes.
    async fn shake_hands(self, stream: TcpStream) {
        let server = &self.counted.0;
        let Some(acceptor) = server.tls.clone() else {
            return self.find_tenant(stream).await;
        };
        let note = |reason| server.drops.note(self.peer, &reason);
        match Box::pin(self.deadline.run(accept_tls(stream, acceptor, note))).await {
            Some(Some(stream)) => self.find_tenant(stream).await,
            Some(None) => {}
            None => note(Dropped::SlowHandshake(server.settings.handshake_timeout)),
        }
    }

    async fn find_tenant(self, mut stream: impl Stream + Send + 'static) {
        let (server, peer) = (Arc::clone(&self.counted.0), self.peer);
        if !server.settings.has_tokens() {
            return self.enter_default(stream);
        }
        let limit = server.settings.max_connections;
        match pass(
            &mut stream,
            (peer.ip(), self.needs_token),
            &server,
            &self.deadline,
        )
        .await
        {
            Ok(passed) if self.needs_token && proved_connections(&server) >= limit => {
                passed.tenant.drops.note(peer, &Dropped::TooMany(limit));
            }
            Ok(passed) => match check_room(&server, &passed.tenant) {
                Ok(()) => self.enter(stream, passed),
                Err(reason) => passed.tenant.drops.note(peer, &reason),
            },
            Err(reason) => server.drops.note(peer, &reason),
        }
    }

    fn enter_default(self, stream: impl Stream + Send + 'static) {
        let default = self.counted.0.directory.lock().default.clone();
        if let Some(tenant) = default {
            let (requests, output) = Default::default();
            self.enter(
                stream,
                Passed {
                    tenant,
                    requests,
                    output,
                },
            );
        }
    }

    fn enter(self, stream: impl Stream + Send + 'static, passed: Passed) {
        let mut connection = ConnectionTask::new(stream, self.peer, passed.tenant);
        connection.go_on_from(passed.requests, &passed.output);
        let (deadline, counted) = (self.deadline, self.counted);
        // The pair is dropped in this order, so whoever is told of the end finds the connection gone.
        let mut task = (connection, counted);
        tokio::spawn(async move {
            let (connection, _) = &mut task;
            connection.serve(deadline).await;
            drop(task);
        });
    }
}
