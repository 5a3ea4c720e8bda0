//! A TCP proxy on loopback that can break what passes through it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::task::{AbortHandle, JoinSet};

/// Stands between clients and a server on loopback, to watch and to break their connections.
///
/// [`ProxiedServer`](crate::ProxiedServer) is enough for the suite. Use a `Proxy` to write [`Faults`](crate::Faults)
/// for a store that has several addresses, or in a test of your own. It knows no protocol: a "reply" is whatever one
/// read from the server gives. It runs on the runtime that started it, and dropping it closes every connection.
///
/// ```
/// use tokio::io::AsyncReadExt;
/// use tokio::net::{TcpListener, TcpStream};
///
/// # #[tokio::main]
/// # async fn main() -> std::io::Result<()> {
/// let server = TcpListener::bind("127.0.0.1:0").await?;
/// let proxy = conformance_tests::Proxy::start(server.local_addr()?).await;
/// let mut client = TcpStream::connect(proxy.address()).await?;
/// proxy.until_connections(1).await;
///
/// proxy.cut().await;
/// assert_eq!(client.read(&mut [0]).await?, 0);
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Proxy {
    address: SocketAddr,
    controls: Arc<Controls>,
    accepting: AbortHandle,
}

/// What the proxy's methods set, and what its relays obey.
#[derive(Debug)]
struct Controls {
    /// New connections go to the first.
    servers: Mutex<Vec<SocketAddr>>,
    relays: Mutex<JoinSet<()>>,
    open_count: watch::Sender<usize>,
    is_stalled: watch::Sender<bool>,
    /// Each change silences the connections that are open.
    silencings: watch::Sender<()>,
    gate: watch::Sender<Gate>,
    fuse: Mutex<Option<Fuse>>,
    roughness: Mutex<Option<fastrand::Rng>>,
    rough_cuts: Mutex<usize>,
    recording: Mutex<Option<Vec<Vec<u8>>>>,
}

/// For letting the replies on one connection through a read at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Gate {
    Open,
    Armed,
    Holding,
}

/// For cutting a connection at a chosen byte of the replies.
#[derive(Debug)]
struct Fuse {
    left: usize,
    blown: oneshot::Sender<()>,
}

impl Controls {
    fn switch_server(&self) {
        self.servers.lock().rotate_left(1);
    }

    fn choose_server(&self) -> SocketAddr {
        let servers = self.servers.lock();
        let mut roughness = self.roughness.lock();
        servers[roughness
            .as_mut()
            .map_or(0, |rng| rng.usize(..servers.len()))]
    }

    /// If the fuse blows within the next `len` bytes of replies, how many of them still pass.
    fn burn_fuse(&self, len: usize) -> Option<usize> {
        let mut slot = self.fuse.lock();
        let Fuse { left, blown } = slot.take()?;
        if left < len {
            return blown.send(()).is_ok().then_some(left);
        }
        let left = left - len;
        *slot = Some(Fuse { left, blown });
        None
    }
}

impl Proxy {
    /// Starts a proxy for `upstream` on a free port of loopback.
    ///
    /// # Panics
    ///
    /// If no port is free, or outside a tokio runtime.
    pub async fn start(upstream: SocketAddr) -> Self {
        Self::balancing(&[upstream]).await
    }

    /// As [`start`](Self::start), for a load balancer. The proxy turns to the next server at every cut, and once
    /// it is [rough](Self::roughen) it picks one at random for each connection.
    ///
    /// # Panics
    ///
    /// As `start` does, and if `servers` is empty.
    #[doc(hidden)]
    pub async fn balancing(servers: &[SocketAddr]) -> Self {
        assert!(!servers.is_empty(), "a proxy needs at least one server");
        Self::try_start(servers).await.expect("a loopback port")
    }

    pub(crate) async fn try_start(servers: &[SocketAddr]) -> std::io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let controls = Arc::new(Controls {
            servers: Mutex::new(servers.to_vec()),
            relays: Mutex::default(),
            open_count: watch::Sender::new(0),
            is_stalled: watch::Sender::new(false),
            silencings: watch::Sender::new(()),
            gate: watch::Sender::new(Gate::Open),
            fuse: Mutex::default(),
            roughness: Mutex::default(),
            rough_cuts: Mutex::default(),
            recording: Mutex::default(),
        });
        let accepting = tokio::spawn(accept(listener, Arc::clone(&controls))).abort_handle();
        Ok(Self {
            address,
            controls,
            accepting,
        })
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes every connection, and loses what was in transit. New connections are accepted as before.
    pub async fn cut(&self) {
        self.controls.switch_server();
        let mut relays = std::mem::take(&mut *self.controls.relays.lock());
        relays.shutdown().await;
    }

    /// Passes on `len` more bytes of replies, and closes the connection that has the next. A later
    /// call replaces this one, which then never ends.
    pub async fn cut_replies_after(&self, len: usize) {
        let (blown, has_blown) = oneshot::channel();
        *self.controls.fuse.lock() = Some(Fuse { left: len, blown });
        if has_blown.await.is_err() {
            std::future::pending().await
        }
    }

    /// Passes on any reply that is held, and holds the next. The future ends once a reply is held.
    pub fn hold_next_reply(&self) -> impl Future<Output = ()> + use<> {
        self.controls.gate.send_replace(Gate::Armed);
        let mut gate = self.controls.gate.subscribe();
        async move { drop(gate.wait_for(|gate| *gate == Gate::Holding).await) }
    }

    /// Passes on the reply that is held, and holds no more.
    pub fn pass_held_reply(&self) {
        self.controls.gate.send_replace(Gate::Open);
    }

    /// Closes every connection with the reply that is held, and holds no more.
    pub async fn lose_held_reply(&self) {
        // In this order, or a relay that is running just now could pass the reply on.
        self.cut().await;
        self.controls.gate.send_replace(Gate::Open);
    }

    /// From now on the proxy splits every read in two, delays about one in ten by a millisecond, and cuts the
    /// connection inside one in a hundred. `seed` seeds those choices.
    #[doc(hidden)]
    pub fn roughen(&self, seed: u64) {
        *self.controls.roughness.lock() = Some(fastrand::Rng::with_seed(seed));
    }

    /// How many connections [`roughen`](Self::roughen) has cut.
    #[doc(hidden)]
    pub fn rough_cuts(&self) -> usize {
        *self.controls.rough_cuts.lock()
    }

    /// Holds back all bytes in both directions, or lets them flow again. Connections stay open.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.controls.is_stalled.send_replace(is_stalled);
    }

    /// Makes the open connections pass nothing more, not even their end. New connections work as before.
    pub fn silence(&self) {
        self.controls.switch_server();
        self.controls.silencings.send_replace(());
    }

    /// Sends new connections to another server.
    pub fn redirect(&self, upstream: SocketAddr) {
        self.redirect_to_all(&[upstream]);
    }

    pub(crate) fn redirect_to_all(&self, servers: &[SocketAddr]) {
        *self.controls.servers.lock() = servers.to_vec();
    }

    /// How many connections are open.
    #[doc(hidden)]
    pub fn connections(&self) -> usize {
        *self.controls.open_count.borrow()
    }

    /// Waits until exactly `count` connections are open.
    pub async fn until_connections(&self, count: usize) {
        let mut open_count = self.controls.open_count.subscribe();
        drop(open_count.wait_for(|open| *open == count).await);
    }

    /// Runs `action`, and gives what clients sent meanwhile, one entry for each read.
    #[doc(hidden)]
    pub async fn record(&self, action: impl Future) -> Vec<Vec<u8>> {
        *self.controls.recording.lock() = Some(Vec::new());
        action.await;
        self.controls.recording.lock().take().unwrap_or_default()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.accepting.abort();
        self.controls.relays.lock().abort_all();
    }
}

async fn accept(listener: TcpListener, controls: Arc<Controls>) {
    loop {
        let Ok((client, _)) = listener.accept().await else {
            // The client has gone already, or descriptors are short for the moment.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        // The count rises under the lock and after these reads, so that no fault misses a counted connection.
        let mut relays = controls.relays.lock();
        let (server, silenced) = (controls.choose_server(), controls.silencings.subscribe());
        controls.open_count.send_modify(|open| *open += 1);
        let relay = ProxiedConnection(Arc::clone(&controls));
        while relays.try_join_next().is_some() {}
        relays.spawn(async move { drop(relay.run(client, server, silenced).await) });
    }
}

/// Carries one client's connection to a server, and counts as open until it is dropped.
struct ProxiedConnection(Arc<Controls>);

impl ProxiedConnection {
    async fn run(
        &self,
        mut client: TcpStream,
        server: SocketAddr,
        mut silenced: watch::Receiver<()>,
    ) -> std::io::Result<()> {
        let mut server = TcpStream::connect(server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        let copying = async {
            tokio::select! {
                ended = self.copy(from_client, to_server, true) => ended,
                ended = self.copy(from_server, to_client, false) => ended,
            }
        };
        tokio::select! {
            biased;
            _ = silenced.changed() => std::future::pending().await,
            ended = copying => ended,
        }
    }

    async fn copy(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        is_request: bool,
    ) -> std::io::Result<()> {
        let mut is_stalled = self.0.is_stalled.subscribe();
        let mut buffer = vec![0; 64 << 10];
        loop {
            let len = from.read(&mut buffer).await?;
            if len == 0 {
                return Ok(());
            }
            if is_request && let Some(recording) = &mut *self.0.recording.lock() {
                recording.push(buffer[..len].to_vec());
            }
            if !is_request && *self.0.gate.borrow() == Gate::Armed {
                self.0.gate.send_replace(Gate::Holding);
                let mut gate = self.0.gate.subscribe();
                drop(gate.wait_for(|gate| *gate != Gate::Holding).await);
            }
            drop(is_stalled.wait_for(|is_stalled| !is_stalled).await);
            if !is_request && let Some(passing) = self.0.burn_fuse(len) {
                self.0.switch_server();
                return to.write_all(&buffer[..passing]).await;
            }
            let roll = |rng: &mut fastrand::Rng| (rng.usize(..len), rng.u8(..100));
            let Some((split, luck)) = self.0.roughness.lock().as_mut().map(roll) else {
                to.write_all(&buffer[..len]).await?;
                continue;
            };
            to.write_all(&buffer[..split]).await?;
            match luck {
                0 => {
                    *self.0.rough_cuts.lock() += 1;
                    return Ok(());
                }
                1..10 => tokio::time::sleep(Duration::from_millis(1)).await,
                _ => tokio::task::yield_now().await,
            }
            to.write_all(&buffer[split..len]).await?;
        }
    }
}

impl Drop for ProxiedConnection {
    fn drop(&mut self) {
        self.0.open_count.send_modify(|open| *open -= 1);
    }
}
