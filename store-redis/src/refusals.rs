//! Notices a server that refuses others for `maxclients`, since a wait may be for one of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::RedisResult;
use store_core::{Endpoint, Error};

use crate::connection::RedisConnection;
use crate::failure::too_many_clients;

/// How often a waiting handle asks for the count of refusals.
const INTERVAL: Duration = Duration::from_secs(10);
/// An older refusal is not taken for the cause of a timeout.
const RECENT: Duration = Duration::from_secs(60);

/// When a server was last found to have refused connections. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct LastRefusal(Arc<Mutex<Option<(Instant, Endpoint)>>>);

impl LastRefusal {
    pub(crate) fn recent(&self) -> Option<Error> {
        let (found, address) = self.0.lock().clone()?;
        (found.elapsed() < RECENT).then(|| too_many_clients(&address))
    }
}

/// Follows one server's count of refused connections.
pub(crate) struct RefusalCounter {
    /// `None` if the server does not say.
    count: Option<u64>,
    counted: Instant,
    due: Instant,
    last: LastRefusal,
}

impl RefusalCounter {
    pub(crate) fn new(connection: &RedisConnection, last: LastRefusal) -> Self {
        Self {
            count: connection.server.rejected_connections,
            counted: Instant::now(),
            due: Instant::now(),
            last,
        }
    }

    /// Asks the server, if that is due.
    pub(crate) async fn update(
        &mut self,
        connection: &RedisConnection,
        address: &Endpoint,
    ) -> RedisResult<()> {
        if self.count.is_none() || Instant::now() < self.due {
            return Ok(());
        }
        let (count, now) = (connection.rejected_connections().await?, Instant::now());
        // After a long pause a rise may be old, so the next call counts again.
        if now - self.counted < RECENT {
            if count > self.count {
                *self.last.0.lock() = Some((now, address.clone()));
            }
            self.due = now + INTERVAL;
        }
        (self.count, self.counted) = (count, now);
        Ok(())
    }
}
