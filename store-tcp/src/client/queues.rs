//! Taking from queues without losing an item to a dropped future.
//!
//! A task sends each QUEUE_POP and puts the item in the queue's [`Lane`]. The caller takes it from
//! there; if the caller is gone, the next pop does.

use std::ops::Deref;
use std::sync::Arc;

use hashbrown::HashMap;
use store_core::backend::Deadline;
use store_core::{Bytes, Error, Result};
use tokio::sync::{Mutex, Notify, OwnedMutexGuard, oneshot};

use super::parking::{Awaited, Parked, Wake};
use super::waits::poll_pauses;
use super::{Client, runtime_gone};
use crate::wire::{Dialect, Opcode};

#[derive(Default)]
struct Lane {
    /// Locked while a pop is in flight, which keeps the items in order.
    landed: Arc<Mutex<Option<Bytes>>>,
    on_landing: Notify,
    /// Held by the one task that waits at the server on behalf of all.
    turn: Mutex<()>,
}

#[derive(Default)]
pub(super) struct Lanes(parking_lot::Mutex<HashMap<String, Arc<Lane>>>);

/// Keeps a lane listed. The last one to go unlists it, unless an item has landed.
struct LaneUse {
    client: Arc<Client>,
    queue: String,
    lane: Arc<Lane>,
}

impl Deref for LaneUse {
    type Target = Lane;

    fn deref(&self) -> &Lane {
        &self.lane
    }
}

impl Drop for LaneUse {
    fn drop(&mut self) {
        let mut lanes = self.client.lanes.0.lock();
        // Let go under the lock, so that of two last users one sees that it is the last.
        let lane = std::mem::take(&mut self.lane);
        let is_empty = || lane.landed.try_lock().is_ok_and(|item| item.is_none());
        if Arc::strong_count(&lane) == 2 && is_empty() {
            lanes.remove(&self.queue);
        }
        drop(lane);
    }
}

impl Client {
    fn lane(self: &Arc<Self>, queue: &str) -> LaneUse {
        LaneUse {
            client: Arc::clone(self),
            queue: queue.to_owned(),
            lane: Arc::clone(self.lanes.0.lock().entry_ref(queue).or_default()),
        }
    }

    pub(crate) async fn queue_try_pop(self: &Arc<Self>, queue: &str) -> Result<Option<Bytes>> {
        self.life.info().limits().check_key(queue)?;
        let lane = self.lane(queue);
        loop {
            let mut landed = Arc::clone(&lane.landed).lock_owned().await;
            if let Some(item) = landed.take() {
                return Ok(Some(item));
            }
            if !self.fetch(queue, landed).await? {
                return Ok(None);
            }
        }
    }

    /// Pops into the lane, and says whether the queue had an item.
    async fn fetch(
        self: &Arc<Self>,
        queue: &str,
        mut landed: OwnedMutexGuard<Option<Bytes>>,
    ) -> Result<bool> {
        let (caller, popped) = oneshot::channel();
        let popping = self.lane(queue);
        // Not ended by `close`, which waits for it in order to push the item back.
        self.runtime.spawn(async move {
            let mut batch = popping.client.batch();
            batch.queue_pop(&popping.queue);
            let replies = popping.client.send(batch).await;
            let outcome = replies.map(|mut replies| *landed = replies.values.pop());
            if landed.is_some() {
                popping.on_landing.notify_waiters();
            }
            // The lock is not handed over, or a caller who stopped polling would hold up `close`.
            let outcome = outcome.map(|()| landed.is_some());
            drop(landed);
            if let Err(Err(error)) = caller.send(outcome)
                && error.outcome_unknown()
            {
                tracing::warn!(
                    "an item of the queue {:?} may be lost: {error}",
                    popping.queue
                );
            }
        });
        popped.await.map_err(|_| runtime_gone())?
    }

    pub(crate) async fn queue_pop(self: &Arc<Self>, queue: &str, until: Deadline) -> Result<Bytes> {
        if !until.has_passed()
            && let Some(outcome) = until.run(self.pop_when_ready(queue)).await
        {
            return outcome;
        }
        match Deadline::grace().run(self.queue_try_pop(queue)).await {
            Some(Ok(Some(item))) => Ok(item),
            Some(Err(error)) => Err(error),
            _ => Err(Error::timeout(until.elapsed()).with_missing_keys(&[queue])),
        }
    }

    async fn pop_when_ready(self: &Arc<Self>, queue: &str) -> Result<Bytes> {
        if let Some(item) = self.queue_try_pop(queue).await? {
            return Ok(item);
        }
        let lane = self.lane(queue);
        let _turn = lane.turn.lock().await;
        let mut pauses = poll_pauses();
        loop {
            let landing = lane.on_landing.notified();
            let has_landed = lane.landed.lock().await.is_some();
            let wake = tokio::select! {
                biased;
                () = std::future::ready(()), if has_landed => None,
                () = landing => None,
                wake = self.until_item(queue) => wake?,
            };
            let item = self.queue_try_pop(queue).await?;
            if let Some(wake) = wake {
                wake.used();
            }
            match item {
                Some(item) => return Ok(item),
                // Another taker was quicker, or a key has this name and ends every wait at once.
                None => pauses.pause().await,
            }
        }
    }

    /// Ends when the queue probably has an item. It sends only reads, so it outlasts a lost
    /// connection.
    async fn until_item(self: &Arc<Self>, queue: &str) -> Result<Option<Wake>> {
        let notified = async {
            let mut pauses = poll_pauses();
            loop {
                let mut request = self.batch();
                request.wait(&[queue]);
                if let Parked::Woken(wake) = self.park(request, Awaited::Queue).await {
                    return Ok(Some(wake));
                }
                pauses.pause().await;
                if self.stored_len(queue).await? > 0 {
                    return Ok(None);
                }
            }
        };
        let polled = async {
            let mut pauses = poll_pauses();
            loop {
                pauses.pause().await;
                if self.stored_len(queue).await? > 0 {
                    return Ok(None);
                }
            }
        };
        tokio::select! {
            outcome = notified => outcome,
            // PyTorch's server does not pass on the wake-up of a taker that left.
            outcome = polled, if self.dialect() != Dialect::Rankstore => outcome,
        }
    }

    async fn stored_len(&self, queue: &str) -> Result<u64> {
        let mut batch = self.batch();
        batch.queue_len(queue);
        Ok(self.send(batch).await?.integer()?.unsigned_abs())
    }

    /// Includes an item that has landed, since this handle's next pop gets it.
    pub(crate) async fn queue_len(self: &Arc<Self>, queue: &str) -> Result<u64> {
        self.life.info().limits().check_key(queue)?;
        let lane = self.lane(queue);
        let has_landed = lane.landed.lock().await.is_some();
        Ok(self.stored_len(queue).await? + u64::from(has_landed))
    }

    /// Returns the items that no caller took.
    pub(super) async fn push_back_items(&self) -> Result<()> {
        let lanes: Vec<_> = (self.lanes.0.lock().iter())
            .map(|(queue, lane)| (queue.clone(), Arc::clone(&lane.landed)))
            .collect();
        let deadline = self.call_deadline();
        let mut outcome = Ok(());
        for (queue, landed) in lanes {
            let pushing = deadline.run(async {
                match landed.lock().await.take() {
                    Some(item) => self.put(Opcode::QueuePush, &queue, &item).await,
                    None => Ok(()),
                }
            });
            let timed_out = || Err(Error::timeout(deadline.elapsed()).with_unknown_outcome());
            if let Err(cause) = pushing.await.unwrap_or_else(timed_out) {
                let message = format!("cannot return an item to the queue {queue:?}");
                let error = Error::new(cause.kind(), message).with_source(cause);
                tracing::warn!("{error}");
                outcome = Err(error.with_store(self.life.info().url()));
            }
        }
        outcome
    }
}
