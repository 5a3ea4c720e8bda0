//! Puts the stock takers of several servers in one line, where the upstream cannot wake just one of them.
//!
//! A taker's ticket is a lease there, which so ends with a server that dies. Its token is its place in the line.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::backend::nonce;
use store_core::{Lease, Leasing, Result};

use store_proto::names::OWN;

const TTL: Duration = Duration::from_secs(4);

pub(super) struct Tickets {
    /// It tells this server's tickets from those of others.
    server: String,
    /// Those of the takers who were woken and have yet to pop, each with its queue.
    woken: Arc<Mutex<Vec<(String, Lease)>>>,
}

/// The length keeps one queue's from being the start of another's.
fn prefix(queue: &str) -> String {
    format!("{OWN}taker/{}/{queue}/", queue.len())
}

impl Tickets {
    pub(super) fn new() -> Self {
        Self {
            server: nonce(),
            woken: Arc::default(),
        }
    }

    pub(super) async fn draw(&self, upstream: &dyn Leasing, queue: &str) -> Result<Option<Lease>> {
        let ttl = TTL.max(upstream.info().limits().min_lease_ttl.unwrap_or_default());
        let name = format!("{}{}", prefix(queue), nonce());
        (upstream.acquire_lease(&name, self.server.as_bytes(), ttl)).await
    }

    /// How many takers of other servers come before the one with `ticket`.
    pub(super) async fn ahead_of(
        &self,
        upstream: &dyn Leasing,
        queue: &str,
        ticket: &Lease,
    ) -> Result<i64> {
        let tickets = upstream.leases(&prefix(queue)).await?;
        let ahead = (tickets.iter())
            .filter(|(_, token, server)| *token < ticket.token() && **server != self.server);
        Ok(ahead.count() as i64)
    }

    /// Keeps the ticket until a pop, for `patience` at most.
    pub(super) fn keep(&self, queue: &str, ticket: Lease, patience: Duration) {
        let (woken, token) = (Arc::clone(&self.woken), ticket.token());
        woken.lock().push((queue.to_owned(), ticket));
        tokio::spawn(async move {
            tokio::time::sleep(patience).await;
            woken.lock().retain(|(_, ticket)| ticket.token() != token);
        });
    }

    pub(super) fn note_pop(&self, queue: &str) {
        let mut woken = self.woken.lock();
        if let Some(first) = woken.iter().position(|(name, _)| name == queue) {
            drop(woken.remove(first));
        }
    }
}
