//! Finds a way to node 0, among the names and addresses that it offers.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};
use store_core::backend::Deadline;
use store_core::{Endpoint, Error, ErrorKind, Registry, Result, Store, StoreUrl};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout_at};

use crate::hang::StallLimits;

/// The first host is tried alone for this long, since it usually works.
const HEAD_START: Duration = Duration::from_secs(1);
/// Once one host has answered, those before it get this long.
const WAIT_FOR_BETTER: Duration = Duration::from_millis(500);
pub(crate) const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// The token of an attempt's servers. Whoever can read the job's store has it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret(***)")
    }
}

/// What node 0 has set up for an attempt.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Offer {
    /// Its names and addresses, the best first.
    pub hosts: Vec<String>,
    /// Those of all its interfaces, since a script may choose its own way there.
    pub addresses: Vec<String>,
    /// Where the workers meet.
    pub port: u16,
    /// Whether the server there is ours, and so admits only the machines that have proved the secret.
    pub is_guarded: bool,
    /// The port of the agents' own server, if node 0 can host one.
    pub line: Option<u16>,
    /// A random text, which may be shown.
    pub id: String,
    /// For both servers.
    pub secret: Secret,
    /// Node 0's count for all.
    pub stall_limits: StallLimits,
}

/// A connection to the agents' server.
#[derive(Debug)]
pub struct Dialled {
    /// A handle on the server.
    pub store: Arc<dyn Store>,
    /// Where the server was found.
    pub address: SocketAddr,
}

/// Makes one try at a host and a port. It fails as `Unreachable` only if another try would not help.
pub type Dial =
    Arc<dyn Fn(&str, u16, &Secret) -> BoxFuture<'static, Result<Dialled>> + Send + Sync>;

/// Dials over TCP.
pub fn dial_tcp() -> Dial {
    Arc::new(|host, port, secret| connect(Endpoint::new(host, port), secret.clone()).boxed())
}

async fn connect(endpoint: Endpoint, secret: Secret) -> Result<Dialled> {
    let failed = |cause: io::Error| match cause.kind() {
        io::ErrorKind::ConnectionRefused => Error::new(ErrorKind::Unreachable, cause.to_string()),
        _ => Error::new(ErrorKind::Io, cause.to_string()),
    };
    // Opening a store would wait for a server to appear.
    let probe = TcpStream::connect((endpoint.host(), endpoint.port())).await;
    let address = probe.and_then(|probe| probe.peer_addr()).map_err(failed)?;
    let mut registry = Registry::new();
    store_tcp::register(&mut registry);
    let url = format!("tcp://{endpoint}").parse::<StoreUrl>()?;
    let opened = registry.open_url(url.with_password(&secret.0).into_visitor());
    let store = opened.await.map_err(|error| match error.kind() {
        // The same address may lead to another machine from here.
        ErrorKind::CredentialsRefused => {
            Error::new(ErrorKind::Unreachable, "another server answers").with_source(error)
        }
        _ => error,
    })?;
    Ok(Dialled { store, address })
}

impl Offer {
    /// Connects through the host at `index`.
    pub(crate) async fn dial(&self, dial: &Dial, index: usize) -> Result<Dialled> {
        let unoffered = || Error::new(ErrorKind::Unreachable, "node 0 offers no such line");
        let (host, port) = self.hosts.get(index).zip(self.line).ok_or_else(unoffered)?;
        let dialling = dial(host, port, &self.secret);
        let dialled = Deadline::after(DIAL_TIMEOUT).run(dialling).await;
        dialled.unwrap_or_else(|| Err(Error::new(ErrorKind::Timeout, "no answer")))
    }

    /// Connects through the best host that works, and gives its index. While that may help, it begins anew for up
    /// to `patience`. A failure is each host's, in words.
    pub(crate) async fn reach(
        &self,
        dial: &Dial,
        patience: Duration,
    ) -> Result<(usize, Dialled), String> {
        let deadline = Deadline::after(patience);
        loop {
            let failures = match self.try_all(dial).await {
                Ok(reached) => return Ok(reached),
                Err(failures) => failures,
            };
            let is_final = |(_, error): &(_, Error)| error.kind() == ErrorKind::Unreachable;
            if deadline.has_passed() || failures.iter().all(is_final) {
                let named =
                    |(index, error): &(usize, _)| format!("{}: {error}", self.hosts[*index]);
                return Err(Vec::from_iter(failures.iter().map(named)).join("; "));
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn try_all(&self, dial: &Dial) -> Result<(usize, Dialled), Vec<(usize, Error)>> {
        let attempt = |index| self.dial(dial, index).map(move |dialled| (index, dialled));
        let mut untried = (0..self.hosts.len()).map(attempt);
        let mut open = FuturesUnordered::from_iter(untried.next());
        let (mut best, mut failures) = (None::<(usize, Dialled)>, Vec::new());
        let mut due = Instant::now() + HEAD_START;
        loop {
            match timeout_at(due, open.next()).await {
                Ok(Some((index, Ok(dialled)))) => match &best {
                    Some((better, _)) if *better < index => {}
                    Some(_) => best = Some((index, dialled)),
                    None => {
                        (best, due) = (Some((index, dialled)), Instant::now() + WAIT_FOR_BETTER)
                    }
                },
                Ok(Some((index, Err(error)))) => failures.push((index, error)),
                Ok(None) => return best.ok_or(failures),
                Err(_) if best.is_some() => return best.ok_or(failures),
                Err(_) => due += DIAL_TIMEOUT,
            }
            let failed_before = |best| failures.iter().filter(|(index, _)| *index < best).count();
            match &best {
                Some((index, _)) if failed_before(*index) == *index => return best.ok_or(failures),
                Some(_) => {}
                None => open.extend(&mut untried),
            }
        }
    }
}
