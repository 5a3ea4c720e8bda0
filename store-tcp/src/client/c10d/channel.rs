//! The connection that a handle's calls share, and the reads that its waits need too.
//!
//! GET gives the same reply for a missing key as for an empty value, so reading takes some care.

use std::sync::{Arc, LazyLock};

use store_core::backend::{batches, not_an_integer, unique_number};
use store_core::{Bytes, Error, ErrorKind, Result};
use store_proto::c10d::{Batch, Replies, WireKey};
use store_proto::{Dialect, Hello, parse_counter};
use tokio::sync::Semaphore;

use super::calls::{BatchCall, CallQueue};
use crate::client::dial::Target;
use crate::client::link::Link;
use crate::client::socket::Socket;

/// Further callers wait their turn, so a stalled server does not make the handle grow.
const QUEUED_CALLS: usize = 1024;
/// The libuv server parses a request afresh for each piece that arrives, which takes quadratic time.
const LONGEST_REQUEST: usize = 32 << 10;

/// Bytes that no stored value equals, short of guessing 128 random bits.
pub(super) static MISSING: LazyLock<Vec<u8>> = LazyLock::new(|| {
    [unique_number(), unique_number()]
        .map(u64::to_le_bytes)
        .concat()
});

/// The last of the replies of one kind.
pub(super) fn last<T>(mut replies: Vec<T>) -> Result<T> {
    (replies.pop()).ok_or_else(|| Error::new(ErrorKind::CorruptData, "a reply is missing"))
}

pub(super) struct Channel {
    target: Arc<Target>,
    link: Link<CallQueue>,
    permits: Arc<Semaphore>,
}

impl Channel {
    /// Takes over a connection that has shaken hands.
    pub(super) fn start(socket: Socket, target: Arc<Target>) -> Self {
        Self {
            link: Link::start(CallQueue::default(), socket, Arc::clone(&target)),
            permits: Arc::new(Semaphore::new(QUEUED_CALLS)),
            target,
        }
    }

    pub(super) fn stop(&self) {
        self.link.stop();
    }

    pub(super) fn explain(&self, error: Error) -> Error {
        self.target.reconnection.explain(error)
    }

    pub(super) fn hello(&self) -> &Hello {
        &self.target.hello
    }

    pub(super) fn is_legacy(&self) -> bool {
        self.hello().dialect == Dialect::Legacy
    }

    /// The ways round this server's traps rely on its answering the requests of one write together. A server
    /// with an upstream does not.
    pub(super) fn is_libuv(&self) -> bool {
        self.hello().dialect == Dialect::Libuv
    }

    /// Cuts a list into runs that each fit one request. `len` gives the bytes of an item's fields.
    pub(super) fn request_sized<'a, T>(
        &self,
        items: &'a [T],
        len: fn(&T) -> usize,
    ) -> impl Iterator<Item = &'a [T]> + use<'a, T> {
        const FIELD_OVERHEAD: usize = 17;
        let limits = &self.hello().limits;
        let max_bytes = (limits.request_len.min(LONGEST_REQUEST)).saturating_sub(FIELD_OVERHEAD);
        let sizes = items.iter().map(|item| len(item) + FIELD_OVERHEAD);
        (batches(sizes, limits.keys.max(1), max_bytes).into_iter()).map(|run| &items[run])
    }

    pub(super) fn batch(&self) -> Batch {
        Batch::for_server(self.hello())
    }

    /// If this is dropped, the batch is sent whole or not at all, and its replies are discarded.
    pub(super) async fn send(&self, batch: Batch) -> Result<Replies> {
        let (len, limit) = (batch.longest_request(), self.hello().limits.request_len);
        if len > limit {
            let message = format!("a request of {len} bytes is past the limit of {limit} bytes");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        if batch.shapes.is_empty() {
            return Ok(Replies::default());
        }
        let (writes, permit) = (
            batch.writes,
            Arc::clone(&self.permits).acquire_owned().await.ok(),
        );
        let submitted = self.link.submit(|calls, reply| {
            calls.queued.push_back(BatchCall {
                batch,
                reply,
                permit,
                hang_ups: 0,
            });
        })?;
        self.link.outcome(submitted, writes).await
    }

    pub(super) async fn check(&self, keys: &[&str]) -> Result<bool> {
        let mut batch = self.batch();
        for run in self.request_sized(keys, |key| key.len()) {
            batch.check(run);
        }
        Ok(self.send(batch).await?.all_present())
    }

    pub(super) async fn read_one(&self, key: impl WireKey) -> Result<Option<Bytes>> {
        // The legacy server hangs up on a GET of a missing key.
        if !self.is_legacy() {
            let mut batch = self.batch();
            batch.get(key);
            // So that a missing key takes one round trip too.
            batch.check(&[key]);
            let replies = self.send(batch).await?;
            let is_present = replies.all_present();
            let value = last(replies.values)?;
            if !value.is_empty() || !is_present {
                return Ok(Some(value).filter(|value| !value.is_empty()));
            }
        }
        Ok(self.read_exactly(&[key]).await?.pop().flatten())
    }

    /// The values of `keys`. If any key is missing, those with empty values may read as `None` too,
    /// which costs nothing to a caller who waits for the missing one anyway.
    pub(super) async fn read_many(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        if let [key] = keys {
            return Ok(vec![self.read_one(*key).await?]);
        }
        if self.is_legacy() {
            return match self.check(keys).await? {
                true => self.read_exactly(keys).await,
                false => Ok(vec![None; keys.len()]),
            };
        }
        let mut batch = self.batch();
        for run in self.request_sized(keys, |key| key.len()) {
            batch.multi_get(run);
        }
        let replies = self.send(batch).await?.values.into_iter();
        let mut values: Vec<_> = replies.map(|v| (!v.is_empty()).then_some(v)).collect();
        let unclear: Vec<_> = (keys.iter().zip(&values))
            .filter_map(|(key, value)| value.is_none().then_some(*key))
            .collect();
        if self.check(&unclear).await? {
            let gaps = values.iter_mut().filter(|value| value.is_none());
            let exact = self.read_exactly(&unclear).await?;
            gaps.zip(exact).for_each(|(gap, value)| *gap = value);
        }
        Ok(values)
    }

    async fn read_exactly(&self, keys: &[impl WireKey]) -> Result<Vec<Option<Bytes>>> {
        let mut batch = self.batch();
        if !self.is_libuv() {
            keys.iter().for_each(|key| batch.get_or(*key, &MISSING));
            let values = self.send(batch).await?.values.into_iter();
            return Ok(values.map(|v| (v != *MISSING).then_some(v)).collect());
        }
        // Here a COMPARE_SET would wake stock clients that wait for the key. An empty reply between
        // two checks that both found the key is an empty value.
        for key in keys {
            batch.check(&[*key]);
            batch.get(*key);
            batch.check(&[*key]);
        }
        let replies = self.send(batch).await?;
        let values = replies.values.into_iter().zip(replies.flags.chunks(2));
        let exists = |value: &Bytes, checks| !value.is_empty() || checks == [true, true];
        Ok(values
            .map(|(value, checks)| exists(&value, checks).then_some(value))
            .collect())
    }

    pub(super) async fn queue_len(&self, queue: &str) -> Result<u64> {
        let mut batch = self.batch();
        batch.queue_len(queue);
        Ok(last(self.send(batch).await?.integers)?.unsigned_abs())
    }

    /// Names the likely cause of a hang-up. Another handle may have written the text since, so the
    /// outcome stays unknown.
    pub(super) async fn explain_hang_up(&self, counter: &str, error: Error) -> Error {
        if error.kind() != ErrorKind::ConnectionLost || !error.outcome_unknown() {
            return error;
        }
        match self.read_one(counter).await {
            Ok(Some(value)) if parse_counter(&value).is_none() => {
                not_an_integer(counter).with_unknown_outcome()
            }
            _ => error,
        }
    }
}
