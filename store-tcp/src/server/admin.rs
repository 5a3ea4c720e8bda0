//! The read-only HTTP port. It runs on the server's own thread, so an answer shows that that works.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use store_core::Bytes;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::Shared;
use super::drops::Dropped;

/// Together these keep idle clients from using up the store's descriptors.
const MOST_CONNECTIONS: usize = 128;
const LONGEST_CONNECTION: Duration = Duration::from_secs(10);

const TEXT: &str = "text/plain; charset=utf-8";

/// A metric's name, type and meaning, and where the status has it.
const METRICS: [(&str, &str, &str, &str); 9] = [
    ("connections", "gauge", "Open connections", "/connections"),
    (
        "connections_total",
        "counter",
        "Connections accepted",
        "/connections_accepted",
    ),
    (
        "requests_total",
        "counter",
        "Requests received",
        "/requests",
    ),
    ("keys", "gauge", "Keys stored", "/keys"),
    ("queues", "gauge", "Queues that have an item", "/queues"),
    (
        "waiting_clients",
        "gauge",
        "Connections in a wait or at a barrier",
        "/waiting_clients",
    ),
    (
        "open_barriers",
        "gauge",
        "Barriers at which a client waits",
        "/barrier_count",
    ),
    (
        "memory_limit_bytes",
        "gauge",
        "The limit on memory",
        "/memory/limit",
    ),
    (
        "uptime_seconds",
        "gauge",
        "Time since the start",
        "/uptime_seconds",
    ),
];

pub(super) async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors, which the store's own listener logs.
            tokio::time::sleep(Duration::from_millis(200)).await;
            continue;
        };
        if !shared.settings.admits(peer.ip()) {
            shared.drops.note(peer, &Dropped::NotAllowed);
            continue;
        }
        let shared = Arc::clone(&shared);
        tokio::spawn(async move {
            let service = service_fn(|request| {
                std::future::ready(Ok::<_, Infallible>(respond(&request, &shared)))
            });
            let serving = http1::Builder::new()
                .keep_alive(false)
                .half_close(true)
                .serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(LONGEST_CONNECTION, serving).await;
            drop(place);
        });
    }
}

fn respond(request: &Request<Incoming>, shared: &Shared) -> Response<Full<Bytes>> {
    let is_read = [Method::GET, Method::HEAD].contains(request.method());
    let (code, kind, body) = match request.uri().path() {
        _ if !is_read => (
            StatusCode::METHOD_NOT_ALLOWED,
            TEXT,
            "this port is read-only\n".into(),
        ),
        "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
        "/metrics" => (
            StatusCode::OK,
            "text/plain; version=0.0.4",
            metrics(&figures(shared)),
        ),
        "/status" => {
            let mut status = figures(shared);
            shared.state.lock().add_waits(&mut status);
            (StatusCode::OK, "application/json", format!("{status}\n"))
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

fn figures(shared: &Shared) -> Value {
    let mut figures = shared.state.lock().figures();
    figures["version"] = json!(env!("CARGO_PKG_VERSION"));
    figures["uptime_seconds"] = json!(shared.started.elapsed().as_secs());
    figures["connections"] = json!(shared.connections.load(Ordering::Relaxed));
    figures["connections_accepted"] = json!(shared.accepted.load(Ordering::Relaxed));
    figures["dropped"] = shared.drops.totals().into_iter().collect();
    figures
}

fn metrics(figures: &Value) -> String {
    let mut text = String::new();
    let mut family = |name: &str, kind: &str, help: &str, samples: Vec<(String, &Value)>| {
        let _ = writeln!(
            text,
            "# HELP rankstore_{name} {help}\n# TYPE rankstore_{name} {kind}"
        );
        for (labels, value) in samples {
            let _ = writeln!(text, "rankstore_{name}{labels} {value}");
        }
    };
    for (name, kind, help, path) in METRICS {
        family(
            name,
            kind,
            help,
            Vec::from_iter(figures.pointer(path).map(|value| (String::new(), value))),
        );
    }
    let labelled = |label: &str, field: &str| {
        let entries = figures[field]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| *name != "limit");
        entries
            .map(|(name, value)| (format!("{{{label}=\"{name}\"}}"), value))
            .collect()
    };
    family(
        "memory_bytes",
        "gauge",
        "Memory in use",
        labelled("use", "memory"),
    );
    family(
        "dropped_connections_total",
        "counter",
        "Connections that did not end in order",
        labelled("reason", "dropped"),
    );
    text
}
