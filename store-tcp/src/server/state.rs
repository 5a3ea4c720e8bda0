use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use store_core::Error;
use store_core::backend::{Deadline, unique_number};
use store_proto::names::JOIN_KEY;
use store_proto::server::{Backend, Local, Service};
use store_proto::{Hello, parse_counter, token_floor};
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;

use super::drops::Drops;
use super::sendfile::copy_to_file;
use super::settings::Settings;
use super::status;
use super::upstream::{Source, Upstream};
use crate::status::Status;

const DRAIN_PAUSE: Duration = Duration::from_millis(10);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// What the connections of one server share.
pub(crate) struct ServerState {
    // Only the server's own thread locks this while it serves, and never across an await.
    pub(super) service: Mutex<Service>,
    pub(super) settings: Settings,
    pub(super) tls: Option<TlsAcceptor>,
    pub(super) drops: Arc<Drops>,
    /// Those in a TLS handshake too, which the service does not know yet.
    pub(super) connections: AtomicUsize,
    pub(super) accepted: AtomicU64,
    upstream: Option<Arc<Source>>,
    started: Instant,
    pub(super) on_disconnect: Notify,
}

impl ServerState {
    /// A server that has its data in its own memory.
    pub(crate) fn local(settings: Settings, tls: Option<TlsAcceptor>) -> Arc<Self> {
        let (hello, floor) = (
            Hello::ours(unique_number(), settings.limits),
            token_floor(SystemTime::now()),
        );
        let mut backend = Local::new(settings.max_memory, settings.limits.value_len, floor);
        if let Some(key) = &settings.mark {
            // Clients put a slash before each key.
            backend.mark(format!("/{key}").as_bytes());
        }
        Self::above(backend, None, &hello, settings, tls)
    }

    /// It must be called within the server's runtime.
    pub(super) fn in_front_of(
        source: Arc<Source>,
        settings: Settings,
        tls: Option<TlsAcceptor>,
    ) -> Arc<Self> {
        let hello = source.hello(settings.limits);
        let (backend, mut progress) =
            Upstream::new(Arc::clone(&source), settings.max_memory, &hello);
        let server = Self::above(backend, Some(Arc::clone(&source)), &hello, settings, tls);
        let this = Arc::clone(&server);
        tokio::spawn(async move {
            let reporting = async {
                while let Some(progress) = progress.recv().await {
                    this.service.lock().complete(progress, this.now());
                }
            };
            let on_change =
                |loss: Option<&Error>| this.service.lock().set_loss(loss.map(Error::to_string));
            tokio::join!(reporting, source.monitor(on_change));
        });
        server
    }

    fn above(
        backend: impl Backend + 'static,
        upstream: Option<Arc<Source>>,
        hello: &Hello,
        settings: Settings,
        tls: Option<TlsAcceptor>,
    ) -> Arc<Self> {
        // TLS must copy each value anyway.
        let copy_to_file = tls.is_none().then_some(copy_to_file as _);
        let service = Service::new(Box::new(backend), hello, settings.max_memory, copy_to_file);
        Arc::new(Self {
            service: Mutex::new(service),
            settings,
            tls,
            drops: Arc::default(),
            connections: AtomicUsize::new(0),
            accepted: AtomicU64::new(0),
            upstream,
            started: Instant::now(),
            on_disconnect: Notify::new(),
        })
    }

    /// The time, as the service is told it.
    pub(super) fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Tells the service when one of its deadlines has come. It never returns.
    pub(crate) async fn keep_time(self: Arc<Self>) {
        loop {
            let now = self.now();
            let next = self.service.lock().tick(now);
            let earlier = poll_fn(|cx| self.service.lock().poll_due_before(next, cx));
            Deadline::after(next.saturating_sub(now)).run(earlier).await;
        }
    }

    /// Passes on to the upstream what clients have sent, since stock ones take a set for done.
    pub(super) async fn drain(&self) {
        let draining = async {
            let mut last = None;
            loop {
                let figures = self.service.lock().figures();
                let now = (figures.calls_in_flight == 0).then_some(figures.requests);
                if now.is_some() && std::mem::replace(&mut last, now) == now {
                    return;
                }
                tokio::time::sleep(DRAIN_PAUSE).await;
            }
        };
        if Deadline::after(DRAIN_TIMEOUT).run(draining).await.is_none() {
            tracing::warn!("stopping with requests that the upstream has not carried out");
        }
    }

    pub(super) fn ranks_joined(&self, service: &Service) -> i64 {
        let stored = || parse_counter(service.table()?.get(JOIN_KEY)?);
        let joined = self.upstream.as_ref().map(|source| source.ranks_joined());
        joined.or_else(stored).unwrap_or(0)
    }

    /// The figures that take little time to find.
    pub(super) fn figures(&self, service: &mut Service) -> Status {
        let figures = service.figures();
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.now().as_secs(),
            connections: self.connections.load(Ordering::Relaxed) as u64,
            connections_accepted: self.accepted.load(Ordering::Relaxed),
            dropped: self.drops.totals(),
            ranks_joined: self.ranks_joined(service),
            upstream: (self.upstream.as_ref()).map(|source| source.status(figures.calls_in_flight)),
            ..status::of_figures(service, figures, self.now())
        }
    }

    /// The whole status, as JSON.
    pub(super) fn status(&self, service: &mut Service) -> String {
        let mut status = self.figures(service);
        status::add_details(&mut status, service, self.now());
        // Only a map whose keys are no strings could fail.
        serde_json::to_string(&status).unwrap_or_default()
    }
}
