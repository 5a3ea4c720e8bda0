//! The store that is the upstream. It sits out one that is away, and gives up one that is lost.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use store_core::backend::{Backoff, Deadline, unique_number};
use store_core::{Error, ErrorKind, PrefixStore, Registry, Result, Store, StoreExt, StoreUrl};
use store_proto::names::{EPOCH, JOIN_KEY, name};
use store_proto::{Hello, WireLimits, parse_counter};

use super::hello::describe;
use super::quota::Quota;
use crate::client::ServerCalls;
use crate::status::UpstreamStatus;

const PROBE_INTERVAL: Duration = Duration::from_secs(2);

fn may_pass(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Timeout | ErrorKind::Unreachable | ErrorKind::ConnectionLost
    )
}

pub(in crate::server) struct Source {
    /// The handle that was opened.
    opened: Arc<dyn Store>,
    /// The part of it that has the data.
    store: Arc<dyn Store>,
    /// A tenant has one, with or without a limit.
    quota: Option<Quota>,
    /// If the store is a `tcp://` server, and this one so a relay.
    root: Option<Arc<dyn ServerCalls>>,
    epoch: u64,
    /// As of the last probe, or the last join through this server.
    ranks_joined: AtomicI64,
    health: Mutex<Health>,
}

#[derive(Clone)]
enum Health {
    Up,
    /// Requests are held.
    Away(Error),
    /// Clients are dropped.
    Lost(Error),
}

impl Source {
    /// `own` is this server's address.
    pub(in crate::server) async fn connect(
        registry: &Registry,
        url: StoreUrl,
        own: SocketAddr,
        tenant: Option<&str>,
    ) -> Result<Arc<Self>> {
        let url = registry.resolve(url)?;
        if url.scheme() == "tcp" && is_own_address(&url, own).await {
            let message = format!("a server cannot be its own upstream, as {url} is");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let url =
            (tenant.iter()).fold(url, |url, name| url.with_prefix(&format!("tenants/{name}")));
        let opened = registry.open_url(url.into_visitor()).await?;
        let part =
            |prefix| Arc::new(PrefixStore::new(prefix, Arc::clone(&opened))) as Arc<dyn Store>;
        let (store, quota) = match tenant {
            Some(_) => (part("data"), Some(Quota::new(part("queues")))),
            None => (Arc::clone(&opened), None),
        };
        // Beneath a prefix, another server is a store like any other.
        let root = (store.extension::<dyn ServerCalls>().ok()).filter(|_| store.inner().is_none());
        let (epoch, ranks_joined) = match &root {
            Some(root) => {
                // Joining with no rank is how a relay makes itself known.
                let joining = Deadline::for_call(store.info().timeout()).run(root.join(0));
                (root.epoch(), joining.await.transpose()?.unwrap_or(0))
            }
            None => (stored_epoch(&*store, unique_number()).await?, 0),
        };
        Ok(Arc::new(Self {
            opened,
            store,
            quota,
            root,
            epoch,
            ranks_joined: ranks_joined.into(),
            health: Mutex::new(Health::Up),
        }))
    }

    pub(in crate::server) fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub(in crate::server) async fn close(&self) -> Result<()> {
        self.opened.close().await
    }

    pub(super) fn quota(&self) -> Option<&Quota> {
        self.quota.as_ref()
    }

    pub(in crate::server) fn set_quota(self: &Arc<Self>, limit: Option<usize>) {
        if self.quota().is_some_and(|quota| quota.set_limit(limit)) {
            let source = Arc::clone(self);
            // For the status. If this fails, the first write tries again, and says why.
            tokio::spawn(async move { source.quota()?.count(&source).await.ok() });
        }
    }

    /// The bytes of a tenant's data, and its quota, if it has one.
    pub(in crate::server) fn usage(&self) -> Option<(u64, u64)> {
        self.quota()?.figures()
    }

    pub(super) fn root(&self) -> Option<&dyn ServerCalls> {
        self.root.as_deref()
    }

    /// What a server with these `limits` can do in front of the store.
    pub(in crate::server) fn hello(&self, limits: WireLimits) -> Hello {
        describe(self.store(), self.epoch, limits)
    }

    pub(in crate::server) fn ranks_joined(&self) -> i64 {
        self.ranks_joined.load(Ordering::Relaxed)
    }

    pub(super) fn note_ranks_joined(&self, ranks: i64) {
        self.ranks_joined.store(ranks, Ordering::Relaxed);
    }

    /// Writes the epoch again, after its key was deleted.
    pub(super) async fn restore_epoch(&self) -> Result<u64> {
        stored_epoch(self.store(), self.epoch).await
    }

    /// Repeats a request that has not been applied, until the upstream is back or lost. A stock client
    /// never reconnects, but sits through a stall.
    pub(super) async fn held<T, Attempt>(&self, mut attempt: impl FnMut() -> Attempt) -> Result<T>
    where
        Attempt: Future<Output = Result<T>>,
    {
        let mut pauses = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
        loop {
            match attempt().await {
                Err(error)
                    if may_pass(&error) && !error.outcome_unknown() && self.loss().is_none() =>
                {
                    pauses.pause().await
                }
                outcome => return outcome,
            }
        }
    }

    fn loss(&self) -> Option<Error> {
        match &*self.health.lock() {
            Health::Lost(cause) => Some(cause.clone()),
            Health::Up | Health::Away(_) => None,
        }
    }

    /// Also catches up with what other servers and direct handles have done to this server's own keys.
    async fn probe(&self) -> Result<()> {
        let joined = match &self.root {
            Some(root) => root.ranks_joined().await?,
            None => {
                let join_key = name(JOIN_KEY);
                let (has_epoch, joined) =
                    tokio::try_join!(self.store.check(&[EPOCH]), self.store.try_get(&join_key))?;
                if !has_epoch {
                    // Otherwise a replica that starts would choose another. If this fails, the next probe tries.
                    let _ = self.restore_epoch().await;
                }
                joined.and_then(|count| parse_counter(&count)).unwrap_or(0)
            }
        };
        self.note_ranks_joined(joined);
        Ok(())
    }

    /// Probes it for ever. `on_change` is called when it is lost, or is back after that.
    pub(in crate::server) async fn monitor(&self, on_change: impl Fn(Option<&Error>)) {
        let timeout = self.store.info().timeout();
        let mut patience = Deadline::for_call(timeout);
        loop {
            tokio::time::sleep(PROBE_INTERVAL).await;
            let probed = Deadline::after(PROBE_INTERVAL).run(self.probe()).await;
            let silence = || {
                Err(Error::new(ErrorKind::Timeout, "it does not answer")
                    .with_store(self.store.info().url()))
            };
            let health = match probed.unwrap_or_else(silence) {
                Ok(()) => {
                    patience = Deadline::for_call(timeout);
                    Health::Up
                }
                Err(cause) if cause.kind() == ErrorKind::StoreReset || patience.has_passed() => {
                    Health::Lost(cause)
                }
                Err(cause) => Health::Away(cause),
            };
            match (
                std::mem::replace(&mut *self.health.lock(), health.clone()),
                &health,
            ) {
                (Health::Up, Health::Away(cause)) => {
                    tracing::warn!("the upstream is away, so requests are held: {cause}")
                }
                (Health::Up | Health::Away(_), Health::Lost(cause)) => {
                    tracing::error!("the upstream is lost, so all clients are dropped: {cause}")
                }
                (Health::Away(_) | Health::Lost(_), Health::Up) => {
                    tracing::info!("the upstream is back")
                }
                _ => continue,
            }
            on_change(self.loss().as_ref());
        }
    }

    pub(in crate::server) fn status(&self, requests: usize) -> UpstreamStatus {
        let (state, cause) = match &*self.health.lock() {
            Health::Up => ("up", None),
            Health::Away(cause) => ("away", Some(cause.to_string())),
            Health::Lost(cause) => ("lost", Some(cause.to_string())),
        };
        UpstreamStatus {
            url: self.store.info().url().into(),
            state: state.into(),
            cause,
            requests: requests as u64,
        }
    }
}

async fn is_own_address(url: &StoreUrl, own: SocketAddr) -> bool {
    // Only an address of this machine can be bound.
    let is_here = |address: SocketAddr| {
        let (address, own) = (address.ip().to_canonical(), own.ip().to_canonical());
        address == own
            || (address.is_unspecified() && own.is_loopback())
            || (own.is_unspecified() && UdpSocket::bind((address, 0)).is_ok())
    };
    for endpoint in url
        .endpoints(None)
        .unwrap_or_default()
        .iter()
        .filter(|endpoint| endpoint.port() == own.port())
    {
        if tokio::net::lookup_host((endpoint.host(), endpoint.port()))
            .await
            .is_ok_and(|mut found| found.any(is_here))
        {
            return true;
        }
    }
    false
}

/// The first server on a store gives it an epoch, which then lasts as long as the data.
async fn stored_epoch(store: &dyn Store, proposed: u64) -> Result<u64> {
    let stored = store
        .compare_set(EPOCH, b"", format!("{proposed:016x}").as_bytes())
        .await?;
    let epoch = stored.and_then(|hex| u64::from_str_radix(str::from_utf8(&hex).ok()?, 16).ok());
    epoch.ok_or_else(|| {
        Error::new(
            ErrorKind::CorruptData,
            "the upstream's epoch is not one that a server wrote",
        )
        .with_store(store.info().url())
    })
}
