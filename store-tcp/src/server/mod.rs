//! The server. [`connection`] moves bytes, [`state`] answers requests, and neither knows the
//! other's job.

mod accept;
mod connection;
mod linger;
mod listener;
mod output;
mod state;

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;

use parking_lot::Mutex;
use store_core::{Error, ErrorKind, Result};
use tokio::sync::{Notify, oneshot, watch};

pub(crate) use linger::Linger;
use linger::until_told_to_end;
pub(crate) use listener::listen;
use state::State;

use crate::wire::WireLimits;

/// What the connections of one server share.
struct Shared {
    // Only the server's own thread locks this while it serves, and never across an await.
    state: Mutex<State>,
    limits: WireLimits,
    on_disconnect: Notify,
}

/// The settings of a [`Server`] that has not started yet.
#[derive(Clone, Debug)]
pub struct ServerBuilder {
    limits: WireLimits,
}

impl ServerBuilder {
    /// The largest value, in bytes, that a request may carry. The default is 64 MiB; PyTorch's own
    /// server takes 8 MiB. Less than 64 bytes counts as 64.
    #[must_use]
    pub fn max_value_len(mut self, bytes: usize) -> Self {
        // The handshake of our client carries two short values.
        self.limits.value_len = bytes.max(64);
        self
    }

    /// Starts serving on the first of `address` that can be bound, and on nothing else. Port 0
    /// picks a free port.
    ///
    /// A host name is resolved on the calling thread.
    pub fn bind(self, address: impl ToSocketAddrs) -> Result<Server> {
        let cannot = |what: String| Error::new(ErrorKind::Io, format!("cannot listen on {what}"));
        let mut failure = cannot("a name without an address".into());
        let addresses = address.to_socket_addrs();
        for address in
            addresses.map_err(|cause| cannot("that address".into()).with_source(cause))?
        {
            match listen(address) {
                Ok(listener) => return self.serve(listener),
                Err(cause) => failure = cannot(address.to_string()).with_source(cause),
            }
        }
        Err(failure)
    }

    /// Starts serving on a listener that is already bound.
    pub fn serve(self, listener: TcpListener) -> Result<Server> {
        self.start(listener).map_err(|cause| {
            Error::new(ErrorKind::Io, "cannot start the server").with_source(cause)
        })
    }

    fn start(self, listener: TcpListener) -> std::io::Result<Server> {
        if let Err(cause) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!("cannot raise the limit on open files: {cause}");
        }
        let address = listener.local_addr()?;
        listener.set_nonblocking(true)?;
        // Accepted sockets inherit it.
        crate::keepalive::enable(&listener)?;
        let shared = Arc::new(Shared {
            state: Mutex::new(State::new(self.limits)),
            limits: self.limits,
            on_disconnect: Notify::new(),
        });
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let listener = {
            let _context = runtime.enter();
            tokio::net::TcpListener::from_std(listener)
        };
        let runtime = OwnedRuntime(Some(runtime));
        let listener = listener?;
        let (ending, ended) = oneshot::channel();
        let (running, stopped) = watch::channel(());
        let thread = std::thread::Builder::new().name("rankstore-server".into());
        thread.spawn(move || {
            runtime.run(async {
                tokio::select! {
                    () = accept::accept_all(listener, &shared) => {}
                    () = until_told_to_end(ended, &shared, address) => {}
                }
            });
            drop(running);
        })?;
        Ok(Server {
            address,
            ending: Mutex::new(Some(ending)),
            stopped,
        })
    }
}

/// A runtime that may be dropped from within another, as it is when the server fails to start.
struct OwnedRuntime(Option<tokio::runtime::Runtime>);

impl OwnedRuntime {
    /// Runs `future`, then ends every task and so closes every connection.
    fn run(mut self, future: impl Future<Output = ()>) {
        if let Some(runtime) = self.0.take() {
            runtime.block_on(future);
        }
    }
}

impl Drop for OwnedRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

/// A running TCPStore server, for stock PyTorch clients and for ours.
///
/// It has a thread of its own, so it needs no runtime and is not held up by the caller's. Starting
/// one raises the process's limit on open files as far as it may. Dropping it stops it, without
/// blocking.
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    /// Dropped unused, it stops the server at once.
    ending: Mutex<Option<oneshot::Sender<Linger>>>,
    stopped: watch::Receiver<()>,
}

impl Server {
    /// The default settings.
    pub fn builder() -> ServerBuilder {
        ServerBuilder {
            limits: WireLimits {
                value_len: 64 << 20,
                ..WireLimits::PYTORCH
            },
        }
    }

    /// The address that it listens on, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// [`local_addr`](Self::local_addr) as a `tcp://` URL.
    pub fn url(&self) -> String {
        format!("tcp://{}", self.address)
    }

    /// Closes every connection and frees the port.
    pub async fn shutdown(self) {
        self.ending.lock().take();
        self.stopped().await;
    }

    /// Ends once the server has stopped.
    pub(crate) async fn stopped(&self) {
        // Nothing is ever sent, so this returns when the server's thread lets go.
        let _ = self.stopped.clone().changed().await;
    }

    /// Lets the server go on, even if this is dropped, until its clients are done.
    pub(crate) fn linger(&self, linger: Linger) {
        if let Some(ending) = self.ending.lock().take() {
            let _ = ending.send(linger);
        }
    }
}
