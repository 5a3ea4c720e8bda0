//! What the service remembers of each connection.

use std::any::Any;
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;

use slab::Slab;

use crate::{PeerId, Refused, Reply, SessionId, SessionKey};

/// The reply to a request that could not be answered at once.
pub(super) type LateReply = (u64, Result<Reply, Refused>);

/// A connection's half-received requests and unsent replies.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct BufferUsage {
    pub(super) bytes: usize,
    pub(super) is_full: bool,
    /// It changes whenever the values that the replies refer to do.
    pub(super) pins_made: usize,
}

/// Why the service wants a connection to end.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    /// It was chosen to make room, when it held so many bytes.
    Evicted(usize),
    /// A newer connection has taken its session.
    Replaced,
    /// It was there when the backend was lost.
    BackendLost,
    /// It was there when the token was revoked.
    Revoked,
}

pub(super) struct Peer {
    pub(super) address: SocketAddr,
    pub(super) session: Option<SessionKey>,
    pub(super) usage: BufferUsage,
    /// The address and the length of each value that its replies keep alive.
    pub(super) pins: Box<[(usize, usize)]>,
    /// The replies that the connection has yet to take.
    pub(super) inbox: Vec<LateReply>,
    /// The backend's permits for the replies that the client has yet to read.
    pub(super) permits: Vec<Box<dyn Any + Send>>,
    /// The queue whose push woke a stock client, until it next speaks. If it cancels or leaves instead,
    /// the item would lie there unannounced, so the wake-up goes to another.
    pub(super) woken_for: Option<Arc<[u8]>>,
    pub(super) ending: Option<Ending>,
    is_handshake_done: bool,
    is_held_back: bool,
    waker: Option<Waker>,
}

impl Peer {
    pub(super) fn deliver(&mut self, reply: LateReply) {
        if self.inbox.is_empty() {
            // Most connections have one, and a whole job may be released at once.
            self.inbox.reserve_exact(1);
        }
        self.inbox.push(reply);
        self.wake();
    }

    pub(super) fn set_waker(&mut self, waker: &Waker) {
        match &mut self.waker {
            Some(known) => known.clone_from(waker),
            unknown => *unknown = Some(waker.clone()),
        }
    }

    pub(super) fn wake(&self) {
        if let Some(waker) = &self.waker {
            waker.wake_by_ref();
        }
    }

    /// An eviction stands, since its bytes count as being freed.
    pub(super) fn end(&mut self, ending: Ending) {
        if self.evicted_with().is_none() {
            self.ending = Some(ending);
        }
        self.wake();
    }

    pub(super) fn evicted_with(&self) -> Option<usize> {
        match self.ending {
            Some(Ending::Evicted(held)) => Some(held),
            _ => None,
        }
    }
}

/// Counts the connections that have done the handshake, so that a port scanner holds up nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClientCounts {
    /// Those that are open.
    pub connected: usize,
    /// Those that did not leave of their own accord, and have not been replaced.
    pub cut_off: usize,
}

#[derive(Default)]
pub(super) struct Peers {
    by_id: Slab<Peer>,
    counts: ClientCounts,
    /// Those that wait for there to be less in flight.
    held_back: Vec<PeerId>,
}

impl Peers {
    pub(super) fn insert(&mut self, address: SocketAddr) -> PeerId {
        self.by_id.insert(Peer {
            address,
            session: None,
            usage: BufferUsage::default(),
            pins: Box::default(),
            inbox: Vec::new(),
            permits: Vec::new(),
            woken_for: None,
            ending: None,
            is_handshake_done: false,
            is_held_back: false,
            waker: None,
        })
    }

    pub(super) fn handshake_done(&mut self, id: PeerId) {
        self[id].is_handshake_done = true;
        self.counts.connected += 1;
        self.counts.cut_off = self.counts.cut_off.saturating_sub(1);
    }

    pub(super) fn remove(&mut self, id: PeerId, was_cut_off: bool) -> Peer {
        let peer = self.by_id.remove(id);
        if peer.is_handshake_done {
            self.counts.connected -= 1;
            self.counts.cut_off += usize::from(was_cut_off);
        }
        peer
    }

    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn counts(&self) -> ClientCounts {
        self.counts
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (PeerId, &Peer)> {
        self.by_id.iter()
    }

    pub(super) fn end_all(&mut self, ending: Ending) {
        self.by_id.iter_mut().for_each(|(_, peer)| peer.end(ending));
    }

    pub(super) fn session_of(&self, id: PeerId) -> SessionId {
        (self[id].session).map_or(SessionId::Connection(id), SessionId::Native)
    }

    pub(super) fn hold_back(&mut self, id: PeerId) {
        if !std::mem::replace(&mut self[id].is_held_back, true) {
            self.held_back.push(id);
        }
    }

    pub(super) fn resume_held_back(&mut self) {
        for id in self.held_back.drain(..) {
            if let Some(peer) = self.by_id.get_mut(id) {
                peer.is_held_back = false;
                peer.wake();
            }
        }
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, id: PeerId) -> &Peer {
        &self.by_id[id]
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.by_id[id]
    }
}
