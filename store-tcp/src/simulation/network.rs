//! A server behind a network that delays, splits, cuts and swallows bytes, all by one seed.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use store_core::backend::Deadline;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex, split};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::server::{ConnectionTask, Tenant};

const SOCKET_BUFFER: usize = 4 << 10;

thread_local! {
    static NETWORK: RefCell<Option<Network>> = const { RefCell::new(None) };
}

/// What the client's socket is, on a thread that runs a simulation.
pub(crate) fn connect() -> Option<io::Result<DuplexStream>> {
    NETWORK.with_borrow(|network| network.as_ref().map(Network::connect))
}

#[derive(Clone)]
pub(super) struct Network(Arc<Mutex<State>>);

struct State {
    rng: Rng,
    is_rough: bool,
    server: Arc<Tenant>,
    /// The server's, and those that carry its bytes.
    tasks: JoinSet<()>,
    faults: Faults,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Faults {
    pub(super) cuts: usize,
    pub(super) silences: usize,
    pub(super) late_deliveries: usize,
}

enum Fault {
    /// Both ends see the connection end.
    Cut,
    /// Neither does.
    Silence,
    /// Only the sender does, and its last bytes arrive long after.
    LateDelivery,
}

fn start_server() -> (Arc<Tenant>, JoinSet<()>) {
    let (server, mut tasks) = (Tenant::simulated(), JoinSet::new());
    tasks.spawn(Arc::clone(&server).keep_time());
    (server, tasks)
}

impl Network {
    /// It takes over this thread's connections, and is calm at first.
    pub(super) fn install(seed: u64) -> Self {
        let (server, tasks) = start_server();
        let network = Self(Arc::new(Mutex::new(State {
            rng: Rng::with_seed(seed),
            is_rough: false,
            server,
            tasks,
            faults: Faults::default(),
        })));
        NETWORK.set(Some(network.clone()));
        network
    }

    pub(super) fn uninstall(self) -> Faults {
        NETWORK.take();
        let mut state = self.0.lock();
        state.tasks.abort_all();
        state.faults
    }

    pub(super) fn set_rough(&self, is_rough: bool) {
        self.0.lock().is_rough = is_rough;
    }

    /// The server comes back empty.
    pub(super) fn restart(&self) {
        let mut state = self.0.lock();
        (state.server, state.tasks) = start_server();
    }

    fn connect(&self) -> io::Result<DuplexStream> {
        let mut state = self.0.lock();
        if state.is_rough && state.rng.u8(..10) == 0 {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let ((client, near), (far, server)) = (duplex(SOCKET_BUFFER), duplex(SOCKET_BUFFER));
        let mut connection =
            ConnectionTask::new(server, ([10, 0, 0, 1], 1).into(), Arc::clone(&state.server));
        state.tasks.spawn(async move {
            connection
                .serve(Deadline::after(Duration::MAX).into())
                .await
        });
        state.tasks.spawn(self.clone().carry_both_ways(near, far));
        Ok(client)
    }

    async fn carry_both_ways(self, near: DuplexStream, far: DuplexStream) {
        let ((mut requests, mut to_client), (mut replies, mut to_server)) =
            (split(near), split(far));
        let (fault, is_request) = tokio::select! {
            biased;
            fault = self.carry(&mut requests, &mut to_server) => (fault, true),
            fault = self.carry(&mut replies, &mut to_client) => (fault, false),
        };
        match fault {
            Some((Fault::Silence, _)) => {
                // As TCP's keep-alive would, this ends it at last.
                sleep(Duration::from_secs(120)).await;
            }
            Some((Fault::LateDelivery, held)) if is_request => {
                let _ = to_client.shutdown().await;
                let mut rest = Vec::new();
                let _ = requests.read_to_end(&mut rest).await;
                let delay = self.0.lock().rng.u64(..100);
                sleep(Duration::from_millis(delay)).await;
                let _ = to_server.write_all(&[held, rest].concat()).await;
                sleep(Duration::from_secs(1)).await;
            }
            _ => {}
        }
    }

    /// Ends at a fault, with the bytes that it held back, or when either side closes.
    async fn carry(
        &self,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
    ) -> Option<(Fault, Vec<u8>)> {
        loop {
            let (len, delay, fault) = self.0.lock().next_piece();
            let mut piece = vec![0; len];
            let len = from.read(&mut piece).await.ok().filter(|len| *len > 0)?;
            piece.truncate(len);
            if let Some(fault) = fault.filter(|fault| self.0.lock().strike(fault)) {
                return Some((fault, piece));
            }
            sleep(delay).await;
            to.write_all(&piece).await.ok()?;
        }
    }
}

impl State {
    /// Its greatest length, its delay, and the fault that befalls it if the network is then rough.
    fn next_piece(&mut self) -> (usize, Duration, Option<Fault>) {
        let len = [5, 40, SOCKET_BUFFER, SOCKET_BUFFER][self.rng.usize(..4)];
        let fault = match self.rng.u8(..200) {
            0..6 => Some(Fault::Cut),
            6..10 => Some(Fault::LateDelivery),
            10 => Some(Fault::Silence),
            _ => None,
        };
        (len, Duration::from_millis(self.rng.u64(..4)), fault)
    }

    fn strike(&mut self, fault: &Fault) -> bool {
        *match fault {
            Fault::Cut => &mut self.faults.cuts,
            Fault::Silence => &mut self.faults.silences,
            Fault::LateDelivery => &mut self.faults.late_deliveries,
        } += usize::from(self.is_rough);
        self.is_rough
    }
}
