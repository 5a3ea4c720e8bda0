//! A relay on loopback that can break what passes through it.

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
#[derive(Debug)]
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
    accepting: AbortHandle,
}

#[derive(Debug)]
struct Shared {
    /// New connections go to the first.
    servers: Mutex<Vec<SocketAddr>>,
    links: Mutex<JoinSet<()>>,
    open_links: watch::Sender<usize>,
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

impl Shared {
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
    /// For tests: starts on a free port, on the current runtime, and panics if there is none.
    pub async fn start(upstream: SocketAddr) -> Self {
        Self::balancing(&[upstream]).await
    }

    /// The same, as a load balancer. It turns to the next server at every cut, and once it is
    /// [rough](Self::roughen) it picks one at random for each connection.
    pub async fn balancing(servers: &[SocketAddr]) -> Self {
        Self::try_start(servers).await.expect("a loopback port")
    }

    pub(crate) async fn try_start(servers: &[SocketAddr]) -> std::io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let shared = Arc::new(Shared {
            servers: Mutex::new(servers.to_vec()),
            links: Mutex::default(),
            open_links: watch::Sender::new(0),
            is_stalled: watch::Sender::new(false),
            silencings: watch::Sender::new(()),
            gate: watch::Sender::new(Gate::Open),
            fuse: Mutex::default(),
            roughness: Mutex::default(),
            rough_cuts: Mutex::default(),
            recording: Mutex::default(),
        });
        let accepting = tokio::spawn(accept(listener, Arc::clone(&shared))).abort_handle();
        Ok(Self {
            address,
            shared,
            accepting,
        })
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes every connection, and loses what was in transit.
    pub async fn cut(&self) {
        self.shared.switch_server();
        let mut links = std::mem::take(&mut *self.shared.links.lock());
        links.shutdown().await;
    }

    /// Passes on `len` more bytes of replies, and closes the connection that has the next. A later
    /// call replaces this one, which then never ends.
    pub async fn cut_replies_after(&self, len: usize) {
        let (blown, has_blown) = oneshot::channel();
        *self.shared.fuse.lock() = Some(Fuse { left: len, blown });
        if has_blown.await.is_err() {
            std::future::pending().await
        }
    }

    /// Passes on any reply that is held, and holds the next. It ends once there is one.
    pub fn hold_next_reply(&self) -> impl Future<Output = ()> + use<> {
        self.shared.gate.send_replace(Gate::Armed);
        let mut gate = self.shared.gate.subscribe();
        async move { drop(gate.wait_for(|gate| *gate == Gate::Holding).await) }
    }

    /// Passes on the reply that is held, and holds no more.
    pub fn pass_held_reply(&self) {
        self.shared.gate.send_replace(Gate::Open);
    }

    /// Closes every connection with the reply that is held, and holds no more.
    pub async fn lose_held_reply(&self) {
        // In this order, or a link that is running just now could pass the reply on.
        self.cut().await;
        self.shared.gate.send_replace(Gate::Open);
    }

    /// From now on it splits what passes, delays some of it, and now and then cuts a connection.
    pub fn roughen(&self, seed: u64) {
        *self.shared.roughness.lock() = Some(fastrand::Rng::with_seed(seed));
    }

    /// How many connections that has cut.
    pub fn rough_cuts(&self) -> usize {
        *self.shared.rough_cuts.lock()
    }

    /// Holds all bytes back, or lets them flow again.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.shared.is_stalled.send_replace(is_stalled);
    }

    /// Makes the open connections pass nothing more, not even their end.
    pub fn silence(&self) {
        self.shared.switch_server();
        self.shared.silencings.send_replace(());
    }

    /// Sends new connections to another server.
    pub fn redirect(&self, upstream: SocketAddr) {
        self.redirect_to_all(&[upstream]);
    }

    pub(crate) fn redirect_to_all(&self, servers: &[SocketAddr]) {
        *self.shared.servers.lock() = servers.to_vec();
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        *self.shared.open_links.borrow()
    }

    /// Waits until exactly `count` connections are open.
    pub async fn until_connections(&self, count: usize) {
        let mut open_links = self.shared.open_links.subscribe();
        drop(open_links.wait_for(|open| *open == count).await);
    }

    /// Runs `action`, and gives what clients sent meanwhile, one entry for each read.
    pub async fn record(&self, action: impl Future) -> Vec<Vec<u8>> {
        *self.shared.recording.lock() = Some(Vec::new());
        action.await;
        self.shared.recording.lock().take().unwrap_or_default()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.accepting.abort();
        self.shared.links.lock().abort_all();
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    loop {
        let Ok((client, _)) = listener.accept().await else {
            // The client has gone already, or descriptors are short for the moment.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        shared.open_links.send_modify(|open| *open += 1);
        let link = Link(Arc::clone(&shared));
        let mut links = shared.links.lock();
        while links.try_join_next().is_some() {}
        links.spawn(async move { drop(link.relay(client).await) });
    }
}

struct Link(Arc<Shared>);

impl Link {
    async fn relay(&self, mut client: TcpStream) -> std::io::Result<()> {
        let mut silenced = self.0.silencings.subscribe();
        let mut server = TcpStream::connect(self.0.choose_server()).await?;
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

impl Drop for Link {
    fn drop(&mut self) {
        self.0.open_links.send_modify(|open| *open -= 1);
    }
}
