//! The read-only HTTP port. It runs on the server's own thread, so an answer shows that that works.

mod metrics;

use std::net::SocketAddr;
use std::sync::Arc;

use hyper::StatusCode;
use store_core::text::escaped_json;
use store_proto::server::Dropped;
use tokio::net::TcpListener;

use super::state::ServerState;
use crate::http::{self, Page, page, text};

pub(super) async fn serve(listener: TcpListener, server: Arc<ServerState>) {
    let guard = Arc::clone(&server);
    let admits = move |peer: SocketAddr| {
        let is_admitted = guard.settings.admits(peer.ip());
        if !is_admitted {
            guard.drops.note(peer, &Dropped::NotAllowed);
        }
        is_admitted
    };
    http::serve(listener, admits, move |request| {
        std::future::ready(respond(request.uri().path(), &server))
    })
    .await;
}

fn respond(path: &str, server: &ServerState) -> Page {
    match path {
        "/healthz" => match server.service.lock().loss() {
            None => text(StatusCode::OK, "ok\n"),
            Some(cause) => text(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("the upstream is lost: {cause}\n"),
            ),
        },
        "/metrics" => metrics::of(&server.figures(&mut server.service.lock())).into_page(),
        "/status" => {
            let json = escaped_json(&server.status(&mut server.service.lock()));
            page(StatusCode::OK, "application/json", json + "\n")
        }
        _ => text(StatusCode::NOT_FOUND, "try /healthz, /metrics or /status\n"),
    }
}
