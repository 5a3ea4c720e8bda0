use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use store_core::Error;
use store_core::backend::Deadline;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;

use super::drops::Drops;
use super::service::Service;
use super::settings::Settings;
use super::upstream::Upstream;
use crate::protocol::Hello;
use crate::status::Status;

const DRAIN_PAUSE: Duration = Duration::from_millis(10);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// What the connections of one server share.
pub(crate) struct Shared {
    // Only the server's own thread locks this while it serves, and never across an await.
    pub(super) service: Mutex<Service>,
    pub(super) settings: Settings,
    pub(super) tls: Option<TlsAcceptor>,
    pub(super) drops: Arc<Drops>,
    /// Those in a TLS handshake too, which the service does not know yet.
    pub(super) connections: AtomicUsize,
    pub(super) accepted: AtomicU64,
    pub(super) has_upstream: bool,
    started: Instant,
    pub(super) on_disconnect: Notify,
}

impl Shared {
    pub(crate) fn new(settings: Settings, tls: Option<TlsAcceptor>) -> Self {
        Self::with_hello(&Hello::ours(settings.limits), settings, tls)
    }

    /// It must be called within the server's runtime.
    pub(super) fn in_front_of(
        upstream: Upstream,
        mut settings: Settings,
        tls: Option<TlsAcceptor>,
    ) -> Arc<Self> {
        settings.limits = upstream.hello.limits;
        let shared = Arc::new(Self {
            has_upstream: true,
            ..Self::with_hello(&upstream.hello, settings, tls)
        });
        let (upstream, this) = (Arc::new(upstream), Arc::clone(&shared));
        let mut progress = shared.service.lock().forward_to(Arc::clone(&upstream));
        tokio::spawn(async move {
            let reporting = async {
                while let Some(progress) = progress.recv().await {
                    this.service.lock().take_progress(progress, this.now());
                }
            };
            let on_change = |loss: Option<&Error>| {
                this.service
                    .lock()
                    .set_upstream_loss(loss.map(Error::to_string))
            };
            tokio::join!(reporting, upstream.monitor(on_change));
        });
        shared
    }

    fn with_hello(hello: &Hello, settings: Settings, tls: Option<TlsAcceptor>) -> Self {
        let service = Service::new(hello, &settings, tls.is_none());
        Self {
            has_upstream: false,
            service: Mutex::new(service),
            settings,
            tls,
            drops: Arc::default(),
            connections: AtomicUsize::new(0),
            accepted: AtomicU64::new(0),
            started: Instant::now(),
            on_disconnect: Notify::new(),
        }
    }

    /// The time, as the service is told it.
    pub(super) fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Tells the service when one of its deadlines has come. It never returns.
    pub(crate) async fn keep_time(self: Arc<Self>) {
        let on_earlier = self.service.lock().on_earlier_deadline();
        loop {
            let now = self.now();
            let next = self.service.lock().tick(now);
            (Deadline::after(next.saturating_sub(now)).run(on_earlier.notified())).await;
        }
    }

    /// Passes on to the upstream what clients have sent, since stock ones take a set for done.
    pub(super) async fn drain(&self) {
        let draining = async {
            let mut last = None;
            loop {
                let now = self.service.lock().requests_if_settled();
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

    /// The figures that take little time to find.
    pub(super) fn figures(&self, service: &mut Service) -> Status {
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.now().as_secs(),
            connections: self.connections.load(Ordering::Relaxed) as u64,
            connections_accepted: self.accepted.load(Ordering::Relaxed),
            dropped: self.drops.totals(),
            ..service.figures(self.now())
        }
    }

    /// The whole status, as JSON.
    pub(super) fn status(&self, service: &mut Service) -> String {
        let mut status = self.figures(service);
        service.add_details(&mut status, self.now());
        // Only a map whose keys are no strings could fail.
        serde_json::to_string(&status).unwrap_or_default()
    }
}
