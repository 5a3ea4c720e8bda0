use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;

use tokio::sync::OwnedSemaphorePermit;

use crate::protocol::native::Refused;
use crate::server::upstream::Outcome;

pub(in crate::server) type PeerId = usize;
/// Of a session of the native protocol, as its client chose it.
pub(in crate::server) type SessionKey = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::server) enum SessionId {
    /// In PyTorch's protocol, it ends with its connection.
    Connection(PeerId),
    Native(SessionKey),
}

/// A connection's half-received requests and unsent replies.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::server) struct BufferUsage {
    pub(in crate::server) own: usize,
    /// In values that its replies refer to.
    pub(in crate::server) shared: usize,
    pub(in crate::server) is_full: bool,
    pub(in crate::server) pins_made: usize,
}

/// What the service remembers of one connection.
pub(super) struct Peer {
    pub(super) address: SocketAddr,
    pub(super) usage: BufferUsage,
    /// The addresses of the stored values that its replies keep alive.
    pub(super) pins: Box<[usize]>,
    /// What it held when it was chosen to make room.
    pub(super) evicted_with: Option<usize>,
    pub(super) is_handshake_done: bool,
    pub(super) session: Option<SessionKey>,
    /// Whether a newer connection has taken its session.
    pub(super) is_replaced: bool,
    /// Parked requests that are over, of which the client has yet to be told.
    pub(super) released: Vec<u64>,
    /// The same for a stock client, which has one at most.
    pub(super) is_released: bool,
    /// The queue whose push woke a stock client, until it next speaks. If it cancels or leaves instead,
    /// the item would lie there unannounced, so the wake-up goes to another.
    pub(super) woken_for: Option<Arc<[u8]>>,
    /// What the upstream has answered. It is boxed, since most servers have none.
    #[allow(clippy::box_collection, clippy::type_complexity)]
    pub(super) forwarded: Option<Box<Vec<(u64, Result<Outcome, Refused>)>>>,
    /// Its turns at the upstream for the replies that it has yet to read.
    pub(super) turns: Vec<OwnedSemaphorePermit>,
    pub(super) is_held_back: bool,
    /// Whether it was there when the upstream was lost.
    pub(super) has_lost_upstream: bool,
    pub(super) waker: Option<Waker>,
}

impl Peer {
    pub(super) fn new(address: SocketAddr) -> Self {
        Self {
            address,
            usage: BufferUsage::default(),
            pins: Box::default(),
            evicted_with: None,
            is_handshake_done: false,
            session: None,
            is_replaced: false,
            released: Vec::new(),
            is_released: false,
            woken_for: None,
            forwarded: None,
            turns: Vec::new(),
            is_held_back: false,
            has_lost_upstream: false,
            waker: None,
        }
    }

    pub(super) fn release(&mut self, request: u64) {
        match self.session {
            Some(_) => self.released.push(request),
            None => self.is_released = true,
        }
        self.wake();
    }

    pub(super) fn wake(&self) {
        if let Some(waker) = &self.waker {
            waker.wake_by_ref();
        }
    }
}
