use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use crate::{Result, Store};

/// A store with first-in, first-out queues that give each item to at most one taker.
///
/// Queues are not keys: they are neither counted nor listed. What happens to one name used as both
/// is unspecified.
///
/// # Cancel safety
///
/// A pop that is dropped while it waits takes nothing, and another taker is woken in its place. An
/// item that was already on its way goes to this handle's next pop, if that comes at once. Otherwise it is
/// pushed back, at the end of the queue, within a second or by [`close`](Store::close). If it may be lost, that
/// pop or `close` fails with an unknown outcome. A dropped push is applied at most once.
///
/// ```
/// # use store_core::*;
/// # #[tokio::main] async fn main() -> Result<()> {
/// # let store = store_hash::HashStore::new();
/// let queues = store.capability::<dyn Queues>()?;
/// queues.queue_push("work", b"first").await?;
/// queues.queue_push("work", b"second").await?;
/// assert_eq!(queues.queue_len("work").await?, 2);
/// assert_eq!(queues.queue_pop("work").await?, "first");
/// assert_eq!(queues.queue_try_pop("work").await?.unwrap(), "second");
/// assert_eq!(queues.queue_try_pop("work").await?, None);
/// # Ok(()) }
/// ```
#[async_trait]
pub trait Queues: Store {
    /// Adds `item` at the back, and wakes one taker.
    async fn queue_push(&self, queue: &str, item: &[u8]) -> Result<()>;

    /// Takes the front item, waiting up to `timeout` for one. A timeout has the queue's name as
    /// its missing key.
    async fn queue_pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes>;

    /// Takes the front item, if there is one.
    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>>;

    /// The number of items. A queue that was never pushed to is empty.
    async fn queue_len(&self, queue: &str) -> Result<u64>;

    /// [`queue_pop_for`](Self::queue_pop_for) with the handle's timeout.
    async fn queue_pop(&self, queue: &str) -> Result<Bytes> {
        self.queue_pop_for(queue, self.info().timeout()).await
    }
}
