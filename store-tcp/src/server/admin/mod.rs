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
        let is_admitted = guard.settings.allowed.is_empty() || guard.settings.admits(peer.ip());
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
        "/healthz" => {
            // While any tenant can be served, restarting the server would only hurt that one.
            let tenants = server.tenants().into_iter();
            let losses = tenants.map(|tenant| tenant.service.lock().loss().map(str::to_owned));
            match losses.min().flatten() {
                None => text(StatusCode::OK, "ok\n"),
                Some(cause) => text(
                    StatusCode::SERVICE_UNAVAILABLE,
                    format!("the upstream is lost: {cause}\n"),
                ),
            }
        }
        "/metrics" => metrics::of(&server.status(false)).into_page(),
        "/status" => {
            // This port takes no token, so it names keys only if its clients could read them without one.
            let settings = &server.settings;
            let status = server.status(!settings.has_tokens() || !settings.allowed.is_empty());
            let json = escaped_json(&status.to_json());
            page(StatusCode::OK, "application/json", json + "\n")
        }
        _ => text(StatusCode::NOT_FOUND, "try /healthz, /metrics or /status\n"),
    }
}
