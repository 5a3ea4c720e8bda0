//! The server. [`connection`] moves bytes, [`state`] answers requests, and neither knows the
//! other's job.

mod accept;
mod admin;
mod builder;
mod connection;
mod drops;
mod linger;
mod listener;
mod output;
mod pages;
mod state;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

use parking_lot::Mutex;
use store_core::internal::OwnedRuntime;
use tokio::sync::{Notify, oneshot, watch};
use tokio_rustls::TlsAcceptor;

pub use builder::ServerBuilder;
use builder::Settings;
use drops::Drops;
pub(crate) use linger::Linger;
use linger::until_told_to_end;
pub(crate) use listener::listen;
use state::State;

/// What the connections of one server share.
struct Shared {
    // Only the server's own thread locks this while it serves, and never across an await.
    state: Mutex<State>,
    settings: Settings,
    tls: Option<TlsAcceptor>,
    drops: Arc<Drops>,
    /// Those in a TLS handshake too, which have no session yet.
    connections: AtomicUsize,
    accepted: AtomicU64,
    started: Instant,
    on_disconnect: Notify,
}

fn start(
    settings: Settings,
    tls: Option<TlsAcceptor>,
    listener: TcpListener,
    admin: Option<TcpListener>,
) -> io::Result<Server> {
    if let Err(cause) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("cannot raise the limit on open files: {cause}");
    }
    let address = listener.local_addr()?;
    let admin_address = admin.as_ref().map(TcpListener::local_addr).transpose()?;
    // Accepted sockets inherit it.
    crate::keepalive::enable(&listener, settings.keepalive)?;
    let shared = Arc::new(Shared {
        state: Mutex::new(State::new(
            settings.limits,
            settings.max_memory,
            tls.is_none(),
        )),
        settings,
        tls,
        drops: Arc::default(),
        connections: AtomicUsize::new(0),
        accepted: AtomicU64::new(0),
        started: Instant::now(),
        on_disconnect: Notify::new(),
    });
    let runtime = OwnedRuntime::build(&mut tokio::runtime::Builder::new_current_thread())?;
    let handle = runtime.handle();
    let register = |listener: TcpListener| {
        let _context = handle.enter();
        listener.set_nonblocking(true)?;
        tokio::net::TcpListener::from_std(listener)
    };
    let listener = register(listener)?;
    if let Some(admin) = admin {
        handle.spawn(admin::serve(register(admin)?, Arc::clone(&shared)));
    }
    let (ending, ended) = oneshot::channel();
    let halt = Arc::new(Notify::new());
    let halted = Arc::clone(&halt);
    let (running, stopped) = watch::channel(());
    let thread = std::thread::Builder::new().name("rankstore-server".into());
    thread.spawn(move || {
        #[cfg(unix)]
        block_sigpipe();
        runtime.run_last(async {
            tokio::select! {
                () = accept::accept_all(&listener, &shared, admin_address.is_some()) => {}
                () = halted.notified() => {}
                () = until_told_to_end(ended, &shared, address) => {}
            }
            // Closing would not free the port while a forked child has a copy.
            let _ = socket2::SockRef::from(&listener).shutdown(std::net::Shutdown::Both);
            drop(listener);
        });
        drop(running);
    })?;
    Ok(Server {
        address,
        admin_address,
        ending: Mutex::new(Some(ending)),
        halt,
        stopped,
    })
}

/// `writev` and `sendfile` raise it when a reader has hung up, and the host may not ignore it.
#[cfg(unix)]
fn block_sigpipe() {
    use nix::sys::signal::{SigSet, Signal};
    if let Err(cause) = SigSet::from(Signal::SIGPIPE).thread_block() {
        tracing::warn!("cannot block SIGPIPE: {cause}");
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
    admin_address: Option<SocketAddr>,
    /// Dropped unused, it stops the server at once.
    ending: Mutex<Option<oneshot::Sender<Linger>>>,
    halt: Arc<Notify>,
    stopped: watch::Receiver<()>,
}

impl Server {
    /// The default settings.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::default()
    }

    /// The address that it listens on, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Where it serves HTTP, if [`ServerBuilder::admin`] was given.
    pub fn admin_addr(&self) -> Option<SocketAddr> {
        self.admin_address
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

    /// Stops it at once, even if it lingers.
    pub(crate) fn halt(&self) {
        self.halt.notify_one();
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
