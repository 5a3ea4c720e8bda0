use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use store_core::backend::TlsFiles;
use store_core::text::shown_address;
use store_core::{Error, ErrorKind, Registry, Result, StoreUrl};
use store_proto::handshake::Token;

use super::handle::{Server, start};
use super::net::listen;
use super::settings::Settings;
use super::tenants::Tenants;
use crate::tls::{Tls, TlsChoice};
use crate::token::{self, VARIABLE};

/// The handshake of our client needs this much of a key, a value and a request.
const LEAST_LEN: usize = 64;

/// The settings of a [`Server`] that has not started yet. Past a limit, our client's call is refused,
/// and a stock client is dropped.
#[derive(Clone, Debug, Default)]
pub struct ServerBuilder {
    settings: Settings,
    tls: TlsChoice,
    admin: Option<SocketAddr>,
    upstream: Option<(Registry, StoreUrl)>,
}

impl Server {
    /// The default settings.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::default()
    }
}

impl ServerBuilder {
    /// The longest key, with the slash that clients put before it. The default is 8 KiB, and less
    /// than 64 bytes counts as 64.
    #[must_use]
    pub fn max_key_len(mut self, bytes: usize) -> Self {
        self.settings.limits.key_len = bytes.max(LEAST_LEN);
        self
    }

    /// The largest value, also after an append. The default is 64 MiB; PyTorch's own server takes
    /// 8 MiB. Less than 64 bytes counts as 64.
    #[must_use]
    pub fn max_value_len(mut self, bytes: usize) -> Self {
        self.settings.limits.value_len = bytes.max(LEAST_LEN);
        self
    }

    /// The most keys in one request. The default is 131,072, and the least is 1.
    #[must_use]
    pub fn max_request_keys(mut self, keys: usize) -> Self {
        self.settings.limits.keys = keys.max(1);
        self
    }

    /// The longest request. The default is 256 MiB, and less than 64 bytes counts as 64.
    #[must_use]
    pub fn max_request_len(mut self, bytes: usize) -> Self {
        self.settings.limits.request_len = bytes.max(LEAST_LEN);
        self
    }

    /// The most connections at once. The default is 250,000.
    #[must_use]
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.settings.max_connections = connections;
        self
    }

    /// The memory for data, waits, buffers and sessions together. Data may take seven eighths of it. The
    /// default is 4 GiB.
    #[must_use]
    pub fn max_memory(mut self, bytes: usize) -> Self {
        self.settings.max_memory = bytes;
        self
    }

    /// How long a new connection has for TLS and its first request. The default is 10 s.
    #[must_use]
    pub fn handshake_timeout(mut self, timeout: Duration) -> Self {
        self.settings.handshake_timeout = timeout;
        self
    }

    /// How long a connection is silent before TCP probes its peer. A dead one is dropped after about
    /// twice that. The default is 60 s.
    #[must_use]
    pub fn keepalive(mut self, idle: Duration) -> Self {
        self.settings.keepalive = idle;
        self
    }

    /// Admits a network such as `10.0.0.0/8`, or one address. Once any is given, all others are
    /// refused unless they have a [`token`](Self::token), and get only `/healthz` from the admin port.
    pub fn allow(mut self, network: &str) -> Result<Self> {
        let text = network.trim();
        let parsed = (text.parse()).or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        self.settings.allowed.push(parsed.map_err(|_| {
            let message = format!(
                "{:?} is no network; write one as 10.0.0.0/8, fd00::/8 or 10.0.0.5",
                shown_address(network)
            );
            Error::new(ErrorKind::InvalidArgument, message)
        })?);
        Ok(self)
    }

    /// Demands this token of all clients but those that [`allow`](Self::allow) admits. Without this,
    /// `RANKSTORE_TOKEN` applies.
    pub fn token(self, token: &str) -> Result<Self> {
        let blank = || Error::new(ErrorKind::InvalidArgument, "the token is blank");
        Ok(self.with_token(Some(Token::new(token).ok_or_else(blank)?)))
    }

    pub(crate) fn with_token(mut self, token: Option<Token>) -> Self {
        self.settings.token = token;
        self
    }

    /// Gives each of these a store of its own. The server's own [`token`](Self::token), and the networks that
    /// it allows, lead to the tenant `default`.
    #[must_use]
    pub fn tenants(mut self, tenants: Tenants) -> Self {
        self.settings.tenants = Some(tenants);
        self
    }

    /// Makes it the server of an attempt, where a client with the token can have its machine admitted.
    #[doc(hidden)]
    #[must_use]
    pub fn admit_machines(mut self) -> Self {
        self.settings.admits_machines = true;
        self
    }

    pub(crate) fn mark(mut self, key: Option<&str>) -> Self {
        self.settings.mark = key.map(str::to_owned);
        self
    }

    /// Demands mutual TLS, with these PEM files. Without this, the `TORCH_TCPSTORE_TLS_*` variables
    /// apply.
    #[must_use]
    pub fn tls(
        mut self,
        ca: impl Into<PathBuf>,
        cert: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.tls = TlsChoice::of_files(TlsFiles::mutual(ca.into(), cert.into(), key.into()));
        self
    }

    /// Serves `/healthz`, `/metrics` and `/status` over plain HTTP at `address`. They show keys, but
    /// no values.
    #[must_use]
    pub fn admin(mut self, address: SocketAddr) -> Self {
        self.admin = Some(address);
        self
    }

    /// Answers from the store that `registry` opens at `url`, instead of from its own memory. Starting then
    /// blocks until that store is open, and fails if it cannot be.
    #[must_use]
    pub fn upstream(mut self, registry: Registry, url: StoreUrl) -> Self {
        self.upstream = Some((registry, url));
        self
    }

    /// Starts serving on the first of `address` that can be bound, and on nothing else. Port 0
    /// picks a free port.
    ///
    /// A host name is resolved on the calling thread.
    pub fn bind(self, address: impl ToSocketAddrs) -> Result<Server> {
        let mut failure = cannot_listen("a name without an address");
        let addresses = address.to_socket_addrs();
        for address in
            addresses.map_err(|cause| cannot_listen("that address").with_source(cause))?
        {
            match listen(address) {
                Ok(listener) => return self.serve(listener),
                Err(cause) => failure = cannot_listen(address).with_source(cause),
            }
        }
        Err(failure)
    }

    /// Starts serving on a listener that is already bound.
    pub fn serve(self, listener: TcpListener) -> Result<Server> {
        let tls = self.tls.clone().load()?;
        self.serve_with(listener, tls.as_ref())
    }

    pub(crate) fn serve_with(mut self, listener: TcpListener, tls: Option<&Tls>) -> Result<Server> {
        match token::of_variable().filter(|_| self.settings.token.is_none()) {
            // That is what a missing file or an empty secret leaves.
            Some(None) if self.settings.is_open_to_all() => {
                let message = format!("{VARIABLE} is set but blank; give it a token, or unset it");
                return Err(Error::new(ErrorKind::InvalidArgument, message));
            }
            Some(token) => self.settings.token = token,
            None => {}
        }
        // Such a token must open nothing once its tenant has another.
        if let Some(tenants) = &self.settings.tenants {
            self.settings.token.take_if(|token| tenants.lists(token));
        }
        let admin = (self.admin).map(|address| {
            listen(address).map_err(|cause| cannot_listen(address).with_source(cause))
        });
        let acceptor = tls.map(|tls| tls.acceptor.clone());
        start(
            self.settings,
            acceptor,
            listener,
            admin.transpose()?,
            self.upstream,
        )
    }
}

fn cannot_listen(place: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot listen on {place}"))
}
