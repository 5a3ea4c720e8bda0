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
    http::serve(listener, move |request, peer| {
        std::future::ready(respond(request.uri().path(), peer, &server))
    })
    .await;
}

fn respond(path: &str, peer: SocketAddr, server: &ServerState) -> Page {
    let settings = &server.settings;
    let is_allowed = settings.allowed.is_empty() || settings.admits(peer.ip());
    match path {
        // A probe comes from its node's address, which is seldom among those of the clients.
        "/healthz" => {
            // While any tenant can be served, restarting the server would only hurt that one.
            let tenants = server.tenants().into_iter();
            let losses = tenants.map(|tenant| tenant.service.lock().loss().map(str::to_owned));
            match losses.min().flatten() {
                None => text(StatusCode::OK, "ok\n"),
                Some(_) if !is_allowed => {
                    text(StatusCode::SERVICE_UNAVAILABLE, "the upstream is lost\n")
                }
                Some(cause) => text(
                    StatusCode::SERVICE_UNAVAILABLE,
                    format!("the upstream is lost: {cause}\n"),
                ),
            }
        }
        _ if !is_allowed => {
            server.drops.note(peer, &Dropped::NotAllowed);
            text(StatusCode::FORBIDDEN, "this address is not allowed\n")
        }
        "/metrics" => metrics::of(&server.status(false)).into_page(),
        "/status" => {
            // This port takes no token, so it names keys only if its clients could read them without one.
            let status = server.status(!settings.has_tokens() || !settings.allowed.is_empty());
            let json = escaped_json(&status.to_json());
            page(StatusCode::OK, "application/json", json + "\n")
        }
        _ => text(StatusCode::NOT_FOUND, "try /healthz, /metrics or /status\n"),
    }
}
