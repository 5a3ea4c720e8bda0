use std::net::SocketAddr;

use parking_lot::Mutex;
use store_core::{Error, ErrorKind, Result, async_trait};

use crate::Faults;
use crate::proxy::Proxy;

type Start<S> = Box<dyn Fn() -> Result<(S, Vec<SocketAddr>)> + Send + Sync>;

/// A TCP server behind a proxy on loopback, which supplies every hook of [`Faults`].
///
/// Open handles on [`address`](Self::address), and give this to
/// [`Fixture::with_faults`](crate::Fixture::with_faults). Dropping it stops the proxy and the server.
pub struct ProxiedServer<S> {
    proxy: Proxy,
    start: Start<S>,
    server: Mutex<S>,
}

impl<S: Send + 'static> ProxiedServer<S> {
    /// `start` gives a new, empty server and its address. The server must stop when it is dropped.
    /// `start` is called within a tokio runtime: once here, and again for each restart.
    pub async fn start(
        start: impl Fn() -> Result<(S, SocketAddr)> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::start_replicas(move || start().map(|(server, address)| (server, vec![address]))).await
    }

    /// As [`start`](Self::start), for several servers of one store behind a load balancer. At every cut, the
    /// proxy turns to the next of their addresses.
    pub async fn start_replicas(
        start: impl Fn() -> Result<(S, Vec<SocketAddr>)> + Send + Sync + 'static,
    ) -> Result<Self> {
        let start = move || match start()? {
            (_, addresses) if addresses.is_empty() => Err(Error::new(
                ErrorKind::InvalidArgument,
                "the fault proxy needs the address of at least one server",
            )),
            started => Ok(started),
        };
        let (server, addresses) = start()?;
        let proxy = Proxy::try_start(&addresses).await.map_err(|cause| {
            Error::new(ErrorKind::Io, "cannot start the fault proxy").with_source(cause)
        })?;
        Ok(Self {
            proxy,
            start: Box::new(start),
            server: Mutex::new(server),
        })
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.proxy.address()
    }
}

impl<S> std::fmt::Debug for ProxiedServer<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.proxy.fmt(f)
    }
}

#[async_trait]
impl<S: Send + 'static> Faults for ProxiedServer<S> {
    async fn cut_connections(&self) -> Result<()> {
        self.proxy.cut().await;
        Ok(())
    }

    async fn stall(&self) -> Result<()> {
        self.proxy.set_stalled(true);
        Ok(())
    }

    async fn resume(&self) -> Result<()> {
        self.proxy.set_stalled(false);
        Ok(())
    }

    async fn restart_empty(&self) -> Result<()> {
        let (server, addresses) = (self.start)()?;
        self.proxy.redirect_to_all(&addresses);
        self.proxy.cut().await;
        *self.server.lock() = server;
        Ok(())
    }

    async fn cut_replies_after(&self, len: usize) -> Result<()> {
        self.proxy.cut_replies_after(len).await;
        Ok(())
    }

    async fn silence_connections(&self) -> Result<()> {
        self.proxy.silence();
        Ok(())
    }
}
