//! Starts the server's thread, and stops it.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use store_core::backend::Deadline;
use store_core::internal::OwnedRuntime;
use store_core::{Error, ErrorKind, Registry, Result, StoreUrl};
use store_hash::machine::token_floor;
use tokio::sync::{Notify, oneshot, watch};
use tokio_rustls::TlsAcceptor;

use super::linger::{Linger, until_told_to_end};
use super::settings::Settings;
use super::shared::Shared;
use super::upstream::connect;
use super::{admin, net};

pub(super) fn start(
    mut settings: Settings,
    tls: Option<TlsAcceptor>,
    listener: TcpListener,
    admin: Option<TcpListener>,
    upstream: Option<(Registry, StoreUrl)>,
) -> Result<Server> {
    let failed =
        |cause: io::Error| Error::new(ErrorKind::Io, "cannot start the server").with_source(cause);
    if let Err(cause) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("cannot raise the limit on open files: {cause}");
    }
    settings.token_floor = token_floor(SystemTime::now());
    let address = listener.local_addr().map_err(failed)?;
    let admin_address = admin
        .as_ref()
        .map(TcpListener::local_addr)
        .transpose()
        .map_err(failed)?;
    // Accepted sockets inherit it.
    crate::keepalive::enable(&listener, settings.keepalive).map_err(failed)?;
    let runtime =
        OwnedRuntime::build(&mut tokio::runtime::Builder::new_current_thread()).map_err(failed)?;
    let register = |listener: TcpListener| {
        let _context = runtime.handle().enter();
        listener.set_nonblocking(true)?;
        tokio::net::TcpListener::from_std(listener)
    };
    let (listener, admin) = (
        register(listener).map_err(failed)?,
        admin.map(register).transpose().map_err(failed)?,
    );
    let (report_start, started) = std::sync::mpsc::channel();
    let must_wait = upstream.is_some();
    let (ending, ended) = oneshot::channel();
    let halt = Arc::new(Notify::new());
    let halted = Arc::clone(&halt);
    let refuse = Arc::new(Notify::new());
    let refusing = Arc::clone(&refuse);
    let (running, stopped) = watch::channel(());
    let thread = std::thread::Builder::new().name("rankstore-server".into());
    thread
        .spawn(move || {
            #[cfg(unix)]
            block_sigpipe();
            runtime.run_last(async {
                // Its connections must live on this thread.
                let (shared, upstream) = match upstream {
                    None => (Arc::new(Shared::new(settings, tls)), None),
                    Some((registry, url)) => {
                        match connect(&registry, url, &settings, address).await {
                            Ok(upstream) => {
                                let store = upstream.handle();
                                (Shared::in_front_of(upstream, settings, tls), Some(store))
                            }
                            Err(error) => return drop(report_start.send(Err(error))),
                        }
                    }
                };
                let _ = report_start.send(Ok(()));
                if let Some(admin) = admin {
                    tokio::spawn(admin::serve(admin, Arc::clone(&shared)));
                }
                tokio::spawn(Arc::clone(&shared).keep_time());
                // Closing would not free the port while a forked child has a copy.
                let free_port =
                    || socket2::SockRef::from(&listener).shutdown(std::net::Shutdown::Both);
                let accepting = async {
                    tokio::select! {
                        () = net::accept_all(&listener, &shared, admin_address.is_some()) => {}
                        () = refusing.notified() => {}
                    }
                    let _ = free_port();
                    std::future::pending().await
                };
                tokio::select! {
                    () = accepting => {}
                    () = halted.notified() => {}
                    () = until_told_to_end(ended, &shared, address) => {}
                }
                let _ = free_port();
                drop(listener);
                if let Some(store) = upstream {
                    shared.drain().await;
                    Deadline::grace().run(store.close()).await;
                }
            });
            drop(running);
        })
        .map_err(failed)?;
    if must_wait {
        started
            .recv()
            .map_err(|cause| failed(io::Error::other(cause)))??;
    }
    Ok(Server {
        address,
        admin_address,
        ending: Mutex::new(Some(ending)),
        halt,
        refuse,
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
    refuse: Arc<Notify>,
    stopped: watch::Receiver<()>,
}

impl Server {
    /// The address that it listens on, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Where it serves HTTP, if [`ServerBuilder::admin`](crate::ServerBuilder::admin) was given.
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

    /// Frees the port, and goes on serving the connections that it has.
    pub(crate) fn stop_accepting(&self) {
        self.refuse.notify_one();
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
