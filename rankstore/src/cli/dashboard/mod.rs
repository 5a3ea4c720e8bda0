//! Serves a page and metrics of a store's torchrun jobs. It reads the store only when someone asks.

mod metrics;
mod overview;
mod page;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{CONTENT_SECURITY_POLICY, HOST, HeaderValue};
use hyper::http::uri::Authority;
use hyper::{Request, StatusCode};
use store_job::Time;
use store_tcp::http::{self, Page, text};
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::exit::{Answer, Failure};
use super::{existing, output};
use crate::{Registry, StoreUrl};
use overview::Overview;

const DEFAULT_PORT: u16 = 29480;
/// A request gets what was read before, if the store takes longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(7);
const LEAST_PAUSE: Duration = Duration::from_millis(200);
/// Were markup ever to get into the page, it could neither run nor load anything.
const POLICY: &str =
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'";

/// What the requests share with the one task that reads the store.
struct Board {
    latest: watch::Sender<Arc<Overview>>,
    is_wanted: Notify,
    is_on_loopback: bool,
}

pub async fn run(
    registry: &Registry,
    url: StoreUrl,
    listen: Option<&str>,
    job: Option<&str>,
) -> Result<Answer, Failure> {
    let listener = bind(listen).await?;
    let address = (listener.local_addr()).map_err(|cause| Failure::io("cannot listen", cause))?;
    let first = existing::open(registry, url.clone()).await?;
    let board = Arc::new(Board {
        latest: watch::Sender::new(Arc::new(Overview::read(&first, &url, job).await?)),
        is_wanted: Notify::new(),
        is_on_loopback: address.ip().is_loopback(),
    });
    output::line(format!("listening on http://{address}"))?;

    let shared = Arc::clone(&board);
    tokio::spawn(http::serve(listener, move |request, _| {
        Arc::clone(&shared).respond(request)
    }));
    let mut open = Some(first);
    loop {
        board.is_wanted.notified().await;
        let began = Instant::now();
        // A handle that has failed is given up, since its store may come back empty.
        let reading = async {
            let store = match open.take() {
                Some(store) => store,
                None => existing::open(registry, url.clone()).await?,
            };
            let overview = Overview::read(&store, &url, job).await?;
            open = Some(store);
            Ok::<_, crate::Error>(overview)
        };
        let read = reading.await;
        board.latest.send_modify(|latest| match read {
            Ok(overview) => *latest = Arc::new(overview),
            Err(error) => Arc::make_mut(latest).trouble = Some(error.to_string()),
        });
        // However many look on, the store is left alone for much of the time.
        sleep(began.elapsed().clamp(LEAST_PAUSE, LONGEST_WAIT / 7)).await;
    }
}

async fn bind(listen: Option<&str>) -> Result<TcpListener, Failure> {
    let Some(listen) = listen else {
        let on = |port| TcpListener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
        let bound = match on(DEFAULT_PORT).await {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => on(0).await,
            bound => bound,
        };
        return bound.map_err(|cause| Failure::io("cannot listen on 127.0.0.1", cause));
    };
    let addresses = super::serve::resolve("--listen", listen, "http://")?;
    let bound = TcpListener::bind(&addresses[..]).await;
    bound.map_err(|cause| Failure::io(&format!("cannot listen on {addresses:?}"), cause))
}

/// A web site can point a name of its own at loopback, and would then read the page through a visitor's browser.
fn has_a_strangers_name(request: &Request<Incoming>) -> bool {
    let authority =
        (request.headers().get(HOST)).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        !host.eq_ignore_ascii_case("localhost") && host.parse::<IpAddr>().is_err()
    })
}

impl Board {
    async fn respond(self: Arc<Self>, request: Request<Incoming>) -> Page {
        if self.is_on_loopback && has_a_strangers_name(&request) {
            let message =
                "on loopback, this answers only to localhost or an address; see --listen\n";
            return text(StatusCode::FORBIDDEN, message);
        }
        match request.uri().path() {
            "/" => {
                let html = page::render(&*self.overview().await, Time::now());
                let mut page = http::page(StatusCode::OK, "text/html; charset=utf-8", html);
                (page.headers_mut())
                    .insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
                page
            }
            "/metrics" => metrics::of(&*self.overview().await, Time::now()).into_page(),
            "/refresh.js" => http::page(
                StatusCode::OK,
                "text/javascript",
                include_str!("refresh.js"),
            ),
            _ => text(StatusCode::NOT_FOUND, "try / or /metrics\n"),
        }
    }

    async fn overview(&self) -> Arc<Overview> {
        let mut latest = self.latest.subscribe();
        self.is_wanted.notify_one();
        let is_late = timeout(LONGEST_WAIT, latest.changed()).await.is_err();
        let mut overview = Arc::clone(&latest.borrow());
        if is_late && overview.trouble.is_none() {
            Arc::make_mut(&mut overview).trouble =
                Some(format!("no answer within {LONGEST_WAIT:?}"));
        }
        overview
    }
}
