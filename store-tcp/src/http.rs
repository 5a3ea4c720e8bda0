//! Read-only pages over HTTP, for a server's admin port and for `rankstore dashboard`.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt::{Display, Write};
use std::net::SocketAddr;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use store_core::Bytes;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

/// Together these keep idle clients from using up the process's descriptors. The oldest connection makes
/// room for a new one, so they cannot shut out a health check either.
const MOST_CONNECTIONS: usize = 128;
const LONGEST_CONNECTION: Duration = Duration::from_secs(10);

/// An answer to a request.
pub type Page = Response<Full<Bytes>>;

/// A page of this content type.
pub fn page(code: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Page {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = code;
    let headers = [
        (CONTENT_TYPE, kind),
        (ALLOW, "GET, HEAD"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (response.headers_mut())
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// A page of plain text.
pub fn text(code: StatusCode, body: impl Into<Bytes>) -> Page {
    page(code, "text/plain; charset=utf-8", body)
}

/// Answers GET and HEAD for ever. `respond` is also told who asks.
pub async fn serve<F: Future<Output = Page> + Send + 'static>(
    listener: TcpListener,
    respond: impl Fn(Request<Incoming>, SocketAddr) -> F + Clone + Send + Sync + 'static,
) {
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let accepted = listener.accept().await;
        connections.retain(|connection| !connection.is_finished());
        // A failure means no descriptors.
        let Ok((stream, peer)) = accepted else {
            let pause = if connections.is_empty() { 200 } else { 10 };
            tokio::time::sleep(Duration::from_millis(pause)).await;
            close_oldest(&mut connections).await;
            continue;
        };
        if connections.len() >= MOST_CONNECTIONS {
            close_oldest(&mut connections).await;
        }
        let respond = respond.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let is_read = [Method::GET, Method::HEAD].contains(request.method());
            let responding = is_read.then(|| respond(request, peer));
            async move {
                Ok::<_, Infallible>(match responding {
                    Some(responding) => responding.await,
                    None => text(StatusCode::METHOD_NOT_ALLOWED, "this port is read-only\n"),
                })
            }
        });
        connections.push_back(tokio::spawn(async move {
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

/// Figures in the text format of Prometheus.
#[derive(Debug, Default)]
pub struct Metrics {
    text: String,
    family: String,
}

impl Metrics {
    /// Begins the samples of `rankstore_NAME`, which is a counter if it ends in `_total`.
    pub fn family(&mut self, name: &str, help: &str) -> &mut Self {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        self.family = format!("rankstore_{name}");
        let _ = writeln!(
            self.text,
            "# HELP {0} {help}\n# TYPE {0} {kind}",
            self.family
        );
        self
    }

    /// Adds a sample to the latest family.
    pub fn sample(&mut self, labels: &[(&str, &str)], value: impl Display) {
        let labels = labels.iter().map(|(name, value)| {
            let value = value
                .replace('\\', r"\\")
                .replace('"', r#"\""#)
                .replace('\n', r"\n");
            format!("{name}=\"{value}\"")
        });
        let _ = match &*Vec::from_iter(labels).join(",") {
            "" => writeln!(self.text, "{} {value}", self.family),
            labels => writeln!(self.text, "{}{{{labels}}} {value}", self.family),
        };
    }

    /// As `/metrics` gives them.
    pub fn into_page(self) -> Page {
        page(
            StatusCode::OK,
            "text/plain; version=0.0.4; charset=utf-8",
            self.text,
        )
    }
}
