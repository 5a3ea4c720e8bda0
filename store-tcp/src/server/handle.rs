//! Starts the server's thread, and stops it.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::{Error, ErrorKind, Registry, Result, StoreUrl};
use tokio::sync::{mpsc, oneshot};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::linger::{Linger, until_told_to_end};
use super::settings::Settings;
use super::state::ServerState;
use super::tenants::Tenants;
use super::{admin, net};

/// How a server's handle and its thread tell each other of its end.
#[derive(Clone, Debug, Default)]
struct Signals {
    halt: CancellationToken,
    refuse: CancellationToken,
    stopped: CancellationToken,
}

const REBALANCE_INTERVAL: Duration = Duration::from_secs(1);

/// New tenants, and where to say whether they have been taken.
type Change = (Tenants, oneshot::Sender<Result<()>>);

async fn make_changes(mut changes: mpsc::UnboundedReceiver<Change>, server: Arc<ServerState>) {
    // The tenants in force, while one of them may hold memory that is due to others.
    let mut unbalanced = None;
    loop {
        tokio::select! {
            change = changes.recv() => {
                let Some((tenants, outcome)) = change else { return };
                let made = server.set_tenants(&tenants).await;
                let _ = outcome.send(made.inspect(|()| unbalanced = Some(tenants)));
            }
            () = tokio::time::sleep(REBALANCE_INTERVAL), if unbalanced.is_some() => {
                unbalanced.take_if(|tenants| server.rebalance(tenants));
            }
        }
    }
}

/// It returns once the thread serves, or has failed to.
pub(super) fn start(
    settings: Settings,
    tls: Option<TlsAcceptor>,
    listener: TcpListener,
    admin: Option<TcpListener>,
    upstream: Option<(Registry, StoreUrl)>,
) -> Result<Server> {
    if let Err(cause) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("cannot raise the limit on open files: {cause}");
    }
    let address = listener.local_addr().map_err(cannot_start)?;
    let admin_address = admin.as_ref().map(TcpListener::local_addr).transpose();
    let admin_address = admin_address.map_err(cannot_start)?;
    // Accepted sockets inherit it.
    crate::keepalive::enable(&listener, settings.keepalive).map_err(cannot_start)?;
    let ((report_start, started), (ending, ended)) =
        (std::sync::mpsc::channel(), oneshot::channel());
    let (changes, changes_to_make) = mpsc::unbounded_channel();
    let changes = settings.tenants.is_some().then_some(changes);
    let salt = crate::token::nonce().map_err(cannot_start)?;
    let (signals, report_failure) = (Signals::default(), report_start.clone());
    let (halt, refuse, stopping) = (
        signals.halt.clone(),
        signals.refuse.clone(),
        signals.stopped.clone().drop_guard(),
    );
    let serving = async move {
        let (listener, admin) = (register(listener)?, admin.map(register).transpose()?);
        let server = ServerState::start(settings, tls, (address, salt), upstream).await?;
        let _ = report_start.send(Ok(()));
        if let Some(admin) = admin {
            tokio::spawn(admin::serve(admin, Arc::clone(&server)));
        }
        tokio::spawn(make_changes(changes_to_make, Arc::clone(&server)));
        // Closing would not free the port while a forked child has a copy.
        let free_port = || socket2::SockRef::from(&listener).shutdown(std::net::Shutdown::Both);
        let accepting = async {
            let accepting = net::accept_all(&listener, &server, admin_address.is_some());
            refuse.run_until_cancelled(accepting).await;
            let _ = free_port();
            std::future::pending().await
        };
        tokio::select! {
            () = accepting => {}
            () = halt.cancelled() => {}
            () = until_told_to_end(ended, &server) => {}
        }
        let _ = free_port();
        drop(listener);
        server.close().await;
        Ok(())
    };
    let thread = std::thread::Builder::new().name("rankstore-server".into());
    let spawned = thread.spawn(move || {
        #[cfg(unix)]
        block_sigpipe();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        if let Err(error) = runtime
            .map_err(cannot_start)
            .and_then(|runtime| runtime.block_on(serving))
        {
            let _ = report_failure.send(Err(error));
        }
        drop(stopping);
    });
    spawned.map_err(cannot_start)?;
    (started.recv()).map_err(|cause| cannot_start(io::Error::other(cause)))??;
    Ok(Server {
        address,
        admin_address,
        ending: Mutex::new(Some(ending)),
        changes,
        signals,
    })
}

fn cannot_start(cause: io::Error) -> Error {
    Error::new(ErrorKind::Io, "cannot start the server").with_source(cause)
}

fn register(listener: TcpListener) -> Result<tokio::net::TcpListener> {
    let registered =
        (listener.set_nonblocking(true)).and_then(|()| tokio::net::TcpListener::from_std(listener));
    registered.map_err(cannot_start)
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
    /// `None` if it has no tenants.
    changes: Option<mpsc::UnboundedSender<Change>>,
    signals: Signals,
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

    /// [`local_addr`](Self::local_addr) as a `tcp://` URL. It has no token.
    pub fn url(&self) -> String {
        format!("tcp://{}", self.address)
    }

    /// Replaces the [tenants](crate::ServerBuilder::tenants) that it was started with. If that fails, the old
    /// ones stay.
    ///
    /// A tenant keeps its data for as long as it keeps its name. Its clients are dropped if its token changes.
    pub async fn set_tenants(&self, tenants: Tenants) -> Result<()> {
        let Some(changes) = &self.changes else {
            let message = "the server was started without tenants";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        };
        let (report, outcome) = oneshot::channel();
        let _ = changes.send((tenants, report));
        let stopped = |_| Err(Error::new(ErrorKind::Closed, "the server has stopped"));
        outcome.await.unwrap_or_else(stopped)
    }

    /// Closes every connection and frees the port.
    pub async fn shutdown(self) {
        self.ending.lock().take();
        self.stopped().await;
    }

    /// Stops it at once, even if it lingers.
    pub(crate) fn halt(&self) {
        self.signals.halt.cancel();
    }

    /// Frees the port, and goes on serving the connections that it has.
    pub(crate) fn stop_accepting(&self) {
        self.signals.refuse.cancel();
    }

    /// Ends once the server has stopped.
    pub(crate) async fn stopped(&self) {
        self.signals.stopped.cancelled().await;
    }

    /// Lets the server go on, even if this is dropped, until its clients are done.
    pub(crate) fn linger(&self, linger: Linger) {
        if let Some(ending) = self.ending.lock().take() {
            let _ = ending.send(linger);
        }
    }
}
