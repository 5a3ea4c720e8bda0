use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use store_core::{Registry, Result, StoreUrl};
use store_proto::handshake::{Nonce, Token};
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;

use super::directory::Directory;
use super::drops::Drops;
use super::net::Unproved;
use super::settings::Settings;
use super::tenant::Tenant;
use super::tenants::{Allotment, Tenants};
use super::upstream::Source;
use crate::status::Status;

/// What all connections of one server share, whichever tenant they are for.
pub(super) struct ServerState {
    pub(super) settings: Settings,
    pub(super) tls: Option<TlsAcceptor>,
    pub(super) directory: Mutex<Directory>,
    /// Of the connections that have no tenant yet.
    pub(super) drops: Arc<Drops>,
    /// Those in a handshake too.
    pub(super) connections: AtomicUsize,
    pub(super) unproved: Unproved,
    pub(super) on_disconnect: Notify,
    pub(super) address: SocketAddr,
    upstream: Option<(Registry, StoreUrl)>,
    started: Instant,
}

impl ServerState {
    /// It must be called within the server's runtime, on which the upstream's connections then live.
    pub(super) async fn start(
        settings: Settings,
        tls: Option<TlsAcceptor>,
        (address, salt): (SocketAddr, Nonce),
        upstream: Option<(Registry, StoreUrl)>,
    ) -> Result<Arc<Self>> {
        let server = Self {
            tls,
            directory: Mutex::new(Directory::new(salt)),
            drops: Arc::default(),
            connections: AtomicUsize::new(0),
            unproved: Unproved::default(),
            on_disconnect: Notify::new(),
            address,
            upstream,
            started: Instant::now(),
            settings,
        };
        match &server.settings.tenants {
            Some(tenants) => server.set_tenants(tenants).await?,
            None => (server.install(vec![Allotment::of_all(&server.settings)])).await?,
        }
        Ok(Arc::new(server))
    }

    /// If this fails, nothing has changed.
    pub(super) async fn set_tenants(&self, tenants: &Tenants) -> Result<()> {
        self.install(self.allot(tenants)?).await
    }

    /// Gives the `tenants` in force the memory that those with too much data have freed since. Says whether
    /// all now have their full parts.
    pub(super) fn rebalance(&self, tenants: &Tenants) -> bool {
        let Ok(all) = self.allot(tenants) else {
            return false;
        };
        for one in &all {
            let tenant = self.directory.lock().find(&one.name);
            tenant.inspect(|tenant| tenant.allot(one));
        }
        all.iter().all(|one| self.stored(one) <= one.memory)
    }

    fn allot(&self, tenants: &Tenants) -> Result<Vec<Allotment>> {
        tenants.allot(&self.settings, self.upstream.is_some(), |one| {
            self.stored(one)
        })
    }

    fn stored(&self, allotment: &Allotment) -> usize {
        let tenant = self.directory.lock().find(&allotment.name);
        tenant.map_or(0, |tenant| tenant.service.lock().figures().data_bytes)
    }

    async fn install(&self, all: Vec<Allotment>) -> Result<()> {
        let opening = all.into_iter().map(async |allotment| {
            if allotment.tokens.iter().any(Token::is_short) {
                let whose = allotment.name.as_deref().unwrap_or("this server");
                tracing::warn!(
                    "the token of {whose} is short enough to be guessed; `openssl rand -hex 16` makes a safe one"
                );
            }
            let known = self.directory.lock().find(&allotment.name);
            match known {
                Some(tenant) => Result::Ok((tenant, allotment)),
                None => Ok((self.open(&allotment).await?, allotment)),
            }
        });
        let all = try_join_all(opening).await?;
        for tenant in self.directory.lock().replace(all) {
            let name = tenant.name().unwrap_or_default();
            tracing::warn!("{name} is no longer a tenant, and its clients are dropped");
            tokio::spawn(async move { tenant.close().await });
        }
        Ok(())
    }

    async fn open(&self, allotment: &Allotment) -> Result<Arc<Tenant>> {
        let source = match &self.upstream {
            Some((registry, url)) => {
                let name = allotment.name.as_deref();
                Some(Source::connect(registry, url.clone(), self.address, name).await?)
            }
            None => None,
        };
        // A tenant's status must not count the connections of others.
        let drops = match allotment.name {
            Some(_) => Arc::default(),
            None => Arc::clone(&self.drops),
        };
        let has_tls = self.tls.is_some();
        Ok(Tenant::new(
            allotment,
            &self.settings,
            source,
            drops,
            has_tls,
        ))
    }

    pub(super) fn tenants(&self) -> Vec<Arc<Tenant>> {
        self.directory.lock().tenants().cloned().collect()
    }

    /// Whether a client at this address gets in without a token.
    pub(super) fn admits(&self, peer: IpAddr) -> bool {
        self.settings.admits(peer)
            || (self.directory.lock().machines).contains(&peer.to_canonical())
    }

    pub(super) async fn close(&self) {
        join_all(self.tenants().iter().map(|tenant| tenant.close())).await;
    }

    /// Of the whole server. Only one that has no tenants gives `details`, which name keys and hosts.
    pub(super) fn status(&self, has_details: bool) -> Status {
        let tenants = self.tenants();
        if let ([only], None) = (&tenants[..], &self.settings.tenants) {
            return only.status(&mut only.service.lock(), has_details);
        }
        let mut all = Status {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.started.elapsed().as_secs(),
            dropped: self.drops.totals(),
            ..Status::default()
        };
        for tenant in tenants {
            super::status::add_figures(&mut all, tenant.status(&mut tenant.service.lock(), false));
        }
        all
    }
}
