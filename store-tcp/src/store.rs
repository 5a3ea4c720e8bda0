use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use store_core::{Bytes, Queues, Result, Store, StoreExt};

use crate::client::{Barrier, Client, FullStore, ServerCalls};
use crate::host::Host;

/// A handle on a TCPStore server, ours or PyTorch's, which `tcp://` and `env://` open.
///
/// Its capabilities and limits are those of the server that it reached. Its connections live on the
/// runtime that opened it, and a server that it hosts has a thread of its own.
pub struct TcpStore {
    driven: Box<dyn FullStore>,
    pub(crate) server: Arc<dyn ServerCalls>,
    pub(crate) speaks_c10d: bool,
    pub(crate) host: Option<Host>,
}

impl TcpStore {
    pub(crate) fn new(client: Client) -> Self {
        Self {
            driven: client.store,
            server: client.server,
            speaks_c10d: client.speaks_c10d,
            host: None,
        }
    }

    /// Where the server that this handle hosts is listening, if it hosts one.
    pub fn hosted_addr(&self) -> Option<SocketAddr> {
        self.host.as_ref().map(Host::local_addr)
    }

    /// As [`Barrier::barrier`], outside any prefix. A server that has none gives
    /// [`Unsupported`](store_core::ErrorKind::Unsupported).
    pub async fn barrier(&self, key: &str, world_size: u32, timeout: Duration) -> Result<()> {
        self.extension::<dyn Barrier>()?
            .barrier(key, world_size, timeout)
            .await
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

store_core::forward_store!(TcpStore {
    async fn close(&self) -> Result<()> {
        self.host.iter().for_each(Host::begin_lingering);
        let left = self.driven.close().await;
        if let Some(host) = &self.host {
            host.stopped().await;
        }
        left
    }

    fn as_queues(&self) -> Option<&dyn Queues> {
        self.driven.as_queues().and(Some(self))
    }
});

impl Queues for TcpStore {
    store_core::forward_calls! {
        fn queue_push<'a, 'b>(queue: &'a str, item: &'b [u8]) -> ();
        fn queue_pop_for<'a>(queue: &'a str, timeout: Duration) -> Bytes;
        fn queue_try_pop<'a>(queue: &'a str) -> Option<Bytes>;
        fn queue_len<'a>(queue: &'a str) -> u64;
    }
}
