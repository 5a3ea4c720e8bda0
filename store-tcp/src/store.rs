use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use store_core::backend::{AsDriven, Driven, Driver};
use store_core::{Result, Store, async_trait};

use crate::client::{Client, ServerCalls};
use crate::host::Host;

/// A handle on a TCPStore server, ours or PyTorch's, which `tcp://` and `env://` open.
///
/// Its capabilities and limits are those of the server that it reached. Its connections live on the
/// runtime that opened it, and a server that it hosts has a thread of its own.
pub struct TcpStore {
    driven: Driven<dyn Driver>,
    server: Arc<dyn ServerCalls>,
    host: Option<Host>,
}

impl TcpStore {
    pub(crate) fn new(client: Client, host: Option<Host>) -> Self {
        Self {
            driven: client.driven,
            server: client.server,
            host,
        }
    }

    /// Where the server that this handle hosts is listening, if it hosts one.
    pub fn hosted_addr(&self) -> Option<SocketAddr> {
        self.host.as_ref().map(Host::local_addr)
    }

    /// Whether the handle speaks PyTorch's protocol, and not the native one.
    #[doc(hidden)]
    pub fn speaks_c10d(&self) -> bool {
        self.server.speaks_c10d()
    }

    /// Counts so many more ranks as joined, as opening with a `world_size` counts one, and gives the sum.
    /// The call has no deadline.
    #[doc(hidden)]
    pub async fn join_ranks(&self, ranks: i64) -> Result<i64> {
        self.server.join(ranks).await
    }

    /// Makes a host's `close` wait only for the clients that are connected, and not for the rest of
    /// `world_size`. It is for a job that has failed.
    #[doc(hidden)]
    pub fn expect_no_more_ranks(&self) {
        self.host.iter().for_each(Host::expect_no_more_ranks);
    }

    /// As [`expect_no_more_ranks`](Self::expect_no_more_ranks), and a host also refuses new connections,
    /// which are meant for the next server on its port.
    #[doc(hidden)]
    pub fn stop_accepting(&self) {
        self.host.iter().for_each(Host::stop_accepting);
    }

    /// Stops the server that this handle hosts at once, whoever is connected.
    #[doc(hidden)]
    pub fn stop_serving(&self) {
        self.host.iter().for_each(Host::halt);
    }
}

#[async_trait]
impl AsDriven for TcpStore {
    type Driver = dyn Driver;

    fn as_driven(&self) -> &Driven<dyn Driver> {
        &self.driven
    }

    async fn after_close(&self) {
        if let Some(host) = &self.host {
            host.begin_lingering();
            host.stopped().await;
        }
    }
}

impl Drop for TcpStore {
    fn drop(&mut self) {
        self.host.iter().for_each(Host::begin_lingering);
    }
}

impl fmt::Debug for TcpStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TcpStore({})", self.info().url())
    }
}
