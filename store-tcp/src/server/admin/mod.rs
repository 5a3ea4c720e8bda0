//! The read-only HTTP port. It runs on the server's own thread, so an answer shows that that works.

mod metrics;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use store_core::Bytes;
use store_core::text::escaped_json;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::state::ServerState;
use store_proto::server::Dropped;

/// Together these keep idle clients from using up the store's descriptors. The oldest connection makes
/// room for a new one, so they cannot shut out a health check either.
const MOST_CONNECTIONS: usize = 128;
const LONGEST_CONNECTION: Duration = Duration::from_secs(10);

const TEXT: &str = "text/plain; charset=utf-8";

pub(super) async fn serve(listener: TcpListener, server: Arc<ServerState>) {
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let accepted = listener.accept().await;
        connections.retain(|connection| !connection.is_finished());
        // A failure means no descriptors, which the store's own listener logs.
        let Ok((stream, peer)) = accepted else {
            let pause = if connections.is_empty() { 200 } else { 10 };
            tokio::time::sleep(Duration::from_millis(pause)).await;
            close_oldest(&mut connections).await;
            continue;
        };
        if !server.settings.admits(peer.ip()) {
            server.drops.note(peer, &Dropped::NotAllowed);
            continue;
        }
        if connections.len() >= MOST_CONNECTIONS {
            close_oldest(&mut connections).await;
        }
        let server = Arc::clone(&server);
        connections.push_back(tokio::spawn(async move {
            let service = service_fn(|request| {
                std::future::ready(Ok::<_, Infallible>(respond(&request, &server)))
            });
            let serving = http1::Builder::new()
                .keep_alive(false)
                .half_close(true)
                .serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(LONGEST_CONNECTION, serving).await;
        }));
    }
}

async fn close_oldest(connections: &mut VecDeque<JoinHandle<()>>) {
    if let Some(oldest) = connections.pop_front() {
        oldest.abort();
        let _ = oldest.await;
    }
}

fn respond(request: &Request<Incoming>, server: &ServerState) -> Response<Full<Bytes>> {
    let is_read = [Method::GET, Method::HEAD].contains(request.method());
    let (code, kind, body) = match request.uri().path() {
        _ if !is_read => (
            StatusCode::METHOD_NOT_ALLOWED,
            TEXT,
            "this port is read-only\n".into(),
        ),
        "/healthz" => match server.service.lock().loss() {
            None => (StatusCode::OK, TEXT, "ok\n".into()),
            Some(cause) => (
                StatusCode::SERVICE_UNAVAILABLE,
                TEXT,
                format!("the upstream is lost: {cause}\n"),
            ),
        },
        "/metrics" => (
            StatusCode::OK,
            "text/plain; version=0.0.4",
            metrics::render(&server.figures(&mut server.service.lock())),
        ),
        "/status" => {
            let json = escaped_json(&server.status(&mut server.service.lock()));
            (StatusCode::OK, "application/json", json + "\n")
        }
        _ => (
            StatusCode::NOT_FOUND,
            TEXT,
            "try /healthz, /metrics or /status\n".into(),
        ),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = code;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
        .headers_mut()
        .insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}
