//! The sessions of the native protocol, which outlive their connections.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use hashbrown::HashMap;

use super::receipts::Receipts;
use crate::native::{Attach, Label};
use crate::{PeerId, SessionKey};

/// The longest that a session outlives its connection, and that a receipt awaits its acknowledgement.
const LONGEST_KEPT: Duration = Duration::from_secs(600);
const LONGEST_HOST: usize = 255;
const SESSION_OVERHEAD: usize = 512;

/// What is known of a native session's client, for the status.
#[derive(Debug)]
pub struct Client {
    /// What the client says of itself.
    pub label: Label,
    /// Where it connected from.
    pub address: IpAddr,
    /// The ranks that have joined through it, if it is a relay. A relay first joins with none.
    pub joined: Option<i64>,
}

#[derive(Debug)]
struct Session {
    client: Client,
    receipts: Receipts,
    attempt: u64,
    lifetime: Duration,
    state: Attachment,
}

#[derive(Debug)]
enum Attachment {
    Attached(PeerId),
    DetachedUntil(Duration),
}

impl Session {
    fn peer(&self) -> Option<PeerId> {
        match self.state {
            Attachment::Attached(peer) => Some(peer),
            Attachment::DetachedUntil(_) => None,
        }
    }
}

/// A newer connection has had the session.
pub(super) struct Stale;

/// The native sessions, each with the receipts of its writes.
#[derive(Debug, Default)]
pub struct Sessions {
    by_key: HashMap<SessionKey, Session>,
    /// Those without a connection, by when they end, each with the memory that it keeps alive.
    detached: BTreeMap<(Duration, SessionKey), usize>,
    detached_bytes: usize,
    receipt_bytes: usize,
}

impl Sessions {
    pub(super) fn len(&self) -> usize {
        self.by_key.len()
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.by_key.len() * SESSION_OVERHEAD + self.receipt_bytes
    }

    #[inline]
    pub(super) fn peer_of(&self, key: SessionKey) -> Option<PeerId> {
        self.by_key.get(&key)?.peer()
    }

    #[inline]
    pub(super) fn receipts(&self, key: SessionKey) -> Option<&Receipts> {
        Some(&self.by_key.get(&key)?.receipts)
    }

    pub(super) fn detached_bytes(&self) -> usize {
        self.detached_bytes
    }

    pub(super) fn client(&self, key: SessionKey) -> Option<&Client> {
        Some(&self.by_key.get(&key)?.client)
    }

    /// Each session's client, and whether it has a connection.
    pub fn clients(&self) -> impl Iterator<Item = (&Client, bool)> {
        (self.by_key.values()).map(|session| (&session.client, session.peer().is_some()))
    }

    /// Forgets the receipts that no client has acknowledged in time.
    pub(super) fn expire_receipts(&mut self, now: Duration) {
        for Session { receipts, .. } in self.by_key.values_mut() {
            self.receipt_bytes -= receipts.own_bytes();
            receipts.expire(now.saturating_sub(LONGEST_KEPT));
            self.receipt_bytes += receipts.own_bytes();
        }
    }

    pub(super) fn note_joined(&mut self, key: SessionKey, ranks: i64) {
        if let Some(session) = self.by_key.get_mut(&key) {
            let before = session.client.joined.or((ranks == 0).then_some(0));
            session.client.joined = before.map(|before| before.saturating_add(ranks));
        }
    }

    pub(super) fn change_receipts(&mut self, key: SessionKey, change: impl FnOnce(&mut Receipts)) {
        if let Some(Session { receipts, .. }) = self.by_key.get_mut(&key) {
            self.receipt_bytes -= receipts.own_bytes();
            change(receipts);
            self.receipt_bytes += receipts.own_bytes();
        }
    }

    /// Gives the connection that had the session until now, if one did.
    pub(super) fn attach(
        &mut self,
        peer: PeerId,
        address: IpAddr,
        attach: Attach,
    ) -> Result<Option<PeerId>, Stale> {
        if (self.by_key.get(&attach.session)).is_some_and(|known| known.attempt >= attach.attempt) {
            return Err(Stale);
        }
        let (replaced, receipts, joined) = match self.take(attach.session) {
            Some(mut known) => {
                // An attempt that this server did not see went to a replica, which may have applied writes.
                if attach.attempt - known.attempt - 1 > attach.failed_attempts {
                    known.receipts.forget_up_to(attach.last_sent);
                }
                (known.peer(), known.receipts, known.client.joined)
            }
            None => (None, Receipts::new(attach.last_sent), None),
        };
        let mut label = attach.label.unwrap_or_default();
        label.host = label.host[..label.host.floor_char_boundary(LONGEST_HOST)].into();
        self.receipt_bytes += receipts.own_bytes();
        let session = Session {
            client: Client {
                label,
                address,
                joined,
            },
            receipts,
            attempt: attach.attempt,
            lifetime: Duration::from_millis(attach.lifetime_ms).min(LONGEST_KEPT),
            state: Attachment::Attached(peer),
        };
        self.by_key.insert(attach.session, session);
        Ok(replaced)
    }

    /// For a session whose connection has ended. `parked_bytes` is what it has in the table of waits.
    pub(super) fn detach(&mut self, key: SessionKey, parked_bytes: usize, now: Duration) {
        let Some(session) = self.by_key.get_mut(&key) else {
            return;
        };
        let values: usize = session.receipts.values().map(Bytes::len).sum();
        let bytes = SESSION_OVERHEAD + session.receipts.own_bytes() + values + parked_bytes;
        session.state = Attachment::DetachedUntil(now + session.lifetime);
        self.detached.insert((now + session.lifetime, key), bytes);
        self.detached_bytes += bytes;
    }

    /// Gives the session's connection, if it had one.
    pub(super) fn remove(&mut self, key: SessionKey) -> Option<PeerId> {
        self.take(key)?.peer()
    }

    fn take(&mut self, key: SessionKey) -> Option<Session> {
        let session = self.by_key.remove(&key)?;
        self.receipt_bytes -= session.receipts.own_bytes();
        if let Attachment::DetachedUntil(end) = session.state {
            self.detached_bytes -= self.detached.remove(&(end, key)).unwrap_or(0);
        }
        Some(session)
    }

    /// The session without a connection that ends first, and when.
    pub(super) fn next_to_end(&self) -> Option<(Duration, SessionKey)> {
        self.detached.keys().next().copied()
    }
}
