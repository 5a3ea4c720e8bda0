//! The sessions of the native protocol, which outlive their connections.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use hashbrown::HashMap;
use store_core::Bytes;

use super::peer::{PeerId, SessionKey};
use super::receipts::Receipts;
use crate::protocol::native::{Attach, Label};

/// The longest that a session outlives its connection, and that a receipt awaits its acknowledgement.
pub(super) const LONGEST_KEPT: Duration = Duration::from_secs(600);
const LONGEST_HOST: usize = 255;
const SESSION_OVERHEAD: usize = 512;

pub(super) struct Session {
    pub(super) label: Label,
    pub(super) address: IpAddr,
    pub(super) receipts: Receipts,
    /// The ranks that have joined through it, if it is a relay's. A relay first joins with none.
    pub(super) joined: Option<i64>,
    attempt: u64,
    lifetime: Duration,
    link: Link,
}

enum Link {
    Attached(PeerId),
    DetachedUntil(Duration),
}

impl Session {
    pub(super) fn peer(&self) -> Option<PeerId> {
        match self.link {
            Link::Attached(peer) => Some(peer),
            Link::DetachedUntil(_) => None,
        }
    }
}

/// A newer connection has had the session.
pub(super) struct Stale;

#[derive(Default)]
pub(super) struct Sessions {
    by_key: HashMap<SessionKey, Session>,
    /// Those without a connection, by when they end, each with the memory that it keeps alive.
    detached: BTreeMap<(Duration, SessionKey), usize>,
    pub(super) detached_bytes: usize,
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

    pub(super) fn get(&self, key: SessionKey) -> Option<&Session> {
        self.by_key.get(&key)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (SessionKey, &Session)> {
        self.by_key.iter().map(|(key, session)| (*key, session))
    }

    pub(super) fn note_joined(&mut self, key: SessionKey, ranks: i64) {
        if let Some(session) = self.by_key.get_mut(&key) {
            let before = session.joined.or((ranks == 0).then_some(0));
            session.joined = before.map(|before| before.saturating_add(ranks));
        }
    }

    pub(super) fn change_receipts(&mut self, key: SessionKey, change: impl FnOnce(&mut Receipts)) {
        if let Some(Session { receipts, .. }) = self.by_key.get_mut(&key) {
            self.receipt_bytes -= receipts.own_bytes;
            change(receipts);
            self.receipt_bytes += receipts.own_bytes;
        }
    }

    /// Gives the connection that had the session until now, if one did.
    pub(super) fn attach(
        &mut self,
        peer: PeerId,
        address: IpAddr,
        attach: Attach,
    ) -> Result<Option<PeerId>, Stale> {
        if (self.get(attach.session)).is_some_and(|known| known.attempt >= attach.attempt) {
            return Err(Stale);
        }
        let (replaced, receipts, joined) = match self.remove(attach.session) {
            Some(mut known) => {
                // An attempt that this server did not see went to a replica, which may have applied writes.
                if attach.attempt - known.attempt - 1 > attach.failed_attempts {
                    known.receipts.forget_up_to(attach.last_sent);
                }
                (known.peer(), known.receipts, known.joined)
            }
            None => (None, Receipts::new(attach.last_sent), None),
        };
        let mut label = attach.label.unwrap_or_default();
        label.host = label.host[..label.host.floor_char_boundary(LONGEST_HOST)].into();
        self.receipt_bytes += receipts.own_bytes;
        let session = Session {
            label,
            address,
            receipts,
            joined,
            attempt: attach.attempt,
            lifetime: Duration::from_millis(attach.lifetime_ms).min(LONGEST_KEPT),
            link: Link::Attached(peer),
        };
        self.by_key.insert(attach.session, session);
        Ok(replaced)
    }

    /// For a session whose connection has ended. `parked_bytes` is what it has in the machine.
    pub(super) fn detach(&mut self, key: SessionKey, parked_bytes: usize, now: Duration) {
        let Some(session) = self.by_key.get_mut(&key) else {
            return;
        };
        let values: usize = session.receipts.values().map(Bytes::len).sum();
        let bytes = SESSION_OVERHEAD + session.receipts.own_bytes + values + parked_bytes;
        session.link = Link::DetachedUntil(now + session.lifetime);
        self.detached.insert((now + session.lifetime, key), bytes);
        self.detached_bytes += bytes;
    }

    pub(super) fn remove(&mut self, key: SessionKey) -> Option<Session> {
        let session = self.by_key.remove(&key)?;
        self.receipt_bytes -= session.receipts.own_bytes;
        if let Link::DetachedUntil(end) = session.link {
            self.detached_bytes -= self.detached.remove(&(end, key)).unwrap_or(0);
        }
        Some(session)
    }

    /// The one without a connection that ends first, and when.
    pub(super) fn next_to_end(&self) -> Option<(Duration, SessionKey)> {
        self.detached.keys().next().copied()
    }
}
