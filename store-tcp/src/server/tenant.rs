//! One store of a server. A server without tenants has a single one.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use store_core::Error;
use store_core::backend::{Deadline, unique_number};
use store_proto::names::JOIN_KEY;
use store_proto::server::{Backend, Local, Progress, Service};
use store_proto::{Hello, parse_counter, token_floor};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::drops::Drops;
use super::sendfile::copy_to_file;
use super::settings::Settings;
use super::status;
use super::tenants::Allotment;
use super::upstream::{Source, Upstream};
use crate::status::{Status, TenantUsage};

const DRAIN_PAUSE: Duration = Duration::from_millis(10);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// What the connections to one store share.
pub(crate) struct Tenant {
    // Only the server's own thread locks this while it serves, and never across an await.
    pub(super) service: Mutex<Service>,
    pub(super) drops: Arc<Drops>,
    pub(super) handshake_timeout: Duration,
    name: Option<String>,
    upstream: Option<Arc<Source>>,
    started: Instant,
    /// What brings the upstream's news, until the tenant is in a directory.
    progress: Mutex<Option<mpsc::UnboundedReceiver<Progress>>>,
    tasks: Mutex<JoinSet<()>>,
}

impl Tenant {
    /// Without a `source`, its data are in its own memory.
    pub(super) fn new(
        allotment: &Allotment,
        settings: &Settings,
        source: Option<Arc<Source>>,
        drops: Arc<Drops>,
        has_tls: bool,
    ) -> Arc<Self> {
        let (memory, limits) = (allotment.memory, settings.limits);
        let (backend, hello, progress): (Box<dyn Backend>, _, _) = match &source {
            Some(source) => {
                let hello = source.hello(limits);
                let (backend, progress) = Upstream::new(Arc::clone(source), memory, &hello);
                (Box::new(backend), hello, Some(progress))
            }
            None => {
                let mut local =
                    Local::new(memory, limits.value_len, token_floor(SystemTime::now()));
                if let Some(key) = &settings.mark {
                    // Clients put a slash before each key.
                    local.mark(format!("/{key}").as_bytes());
                }
                (Box::new(local), Hello::ours(unique_number(), limits), None)
            }
        };
        // TLS must copy each value anyway.
        let copy_to_file = (!has_tls).then_some(copy_to_file as _);
        let service = Service::new(backend, &hello, memory, copy_to_file);
        Arc::new(Self {
            service: Mutex::new(service.of_tenant(allotment.name.clone())),
            drops,
            handshake_timeout: settings.handshake_timeout,
            name: allotment.name.clone(),
            upstream: source,
            started: Instant::now(),
            progress: Mutex::new(progress),
            tasks: Mutex::default(),
        })
    }

    #[cfg(test)]
    pub(crate) fn simulated() -> Arc<Self> {
        let settings = &Settings::default();
        Self::new(
            &Allotment::of_all(settings),
            settings,
            None,
            Arc::default(),
            false,
        )
    }

    pub(super) fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Gives it these limits. The first call starts its tasks, which keep it alive until it is closed.
    pub(super) fn allot(self: &Arc<Self>, allotment: &Allotment) {
        self.service.lock().set_max_memory(allotment.memory);
        let mut tasks = self.tasks.lock();
        if tasks.is_empty() {
            tasks.spawn(Arc::clone(self).keep_time());
            tasks.spawn(Arc::clone(self).follow_upstream());
        }
        if let Some(source) = &self.upstream {
            source.set_quota(allotment.quota);
        }
    }

    /// Drops its clients.
    pub(super) fn revoke(&self) {
        self.service.lock().revoke();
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

    async fn follow_upstream(self: Arc<Self>) {
        let Some((source, mut progress)) = self.upstream.as_ref().zip(self.progress.lock().take())
        else {
            return;
        };
        let reporting = async {
            while let Some(progress) = progress.recv().await {
                self.service.lock().complete(progress, self.now());
            }
        };
        let on_change =
            |loss: Option<&Error>| self.service.lock().set_loss(loss.map(Error::to_string));
        tokio::join!(reporting, source.monitor(on_change));
    }

    pub(super) async fn close(&self) {
        if let Some(source) = &self.upstream {
            self.drain().await;
            Deadline::grace().run(source.close()).await;
        }
        self.tasks.lock().abort_all();
    }

    /// Passes on to the upstream what clients have sent, since stock ones take a set for done.
    async fn drain(&self) {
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

    /// The details take a look at every key.
    pub(super) fn status(&self, service: &mut Service, has_details: bool) -> Status {
        let figures = service.figures();
        let mut status = Status {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.now().as_secs(),
            dropped: self.drops.totals(),
            ranks_joined: self.ranks_joined(service),
            upstream: (self.upstream.as_ref()).map(|source| source.status(figures.calls_in_flight)),
            ..status::of_figures(service, figures, self.now())
        };
        let (used_bytes, limit_bytes) = (self.upstream.as_ref())
            .and_then(|source| source.usage())
            .unwrap_or((status.memory.used(), status.memory.limit));
        status
            .tenants
            .extend(self.name.clone().map(|name| TenantUsage {
                name,
                connections: status.connections,
                requests: status.requests,
                refused_writes: status.refused_writes,
                used_bytes,
                limit_bytes,
            }));
        if has_details {
            status::add_details(&mut status, service, self.now());
        }
        status
    }
}
