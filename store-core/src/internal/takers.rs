//! Taking from queues without losing an item to a dropped future.
//!
//! A task makes each pop and puts the item in the queue's [`Lane`]. The caller takes it from there;
//! only if the caller is gone does the next pop, since a swap would break the order. No caller holds a
//! lock or a turn across an await, so one that is no longer polled holds up no other.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};

use crate::backend::{Backoff, Deadline, NO_ANSWER, QueueSource, Wake};
use crate::{Error, ErrorKind, Result, StoreInfo};

/// A wait at the store, which the tasks of a handle share. The first to see it end takes the wake-up.
type Waiting = BoxFuture<'static, Result<Arc<Mutex<Option<Wake>>>>>;

/// What a handle keeps for one queue.
struct Lane {
    slot: Mutex<Slot>,
    on_landing: Notify,
    waiting: Mutex<Option<WeakShared<Waiting>>>,
}

#[derive(Default)]
struct Slot {
    /// One pop is in flight at a time, which keeps the items in order.
    is_in_flight: bool,
    /// Each with the caller that it was popped for.
    landed: VecDeque<(Weak<()>, Bytes)>,
}

impl Slot {
    fn orphans(&self) -> usize {
        self.landed
            .iter()
            .filter(|(caller, _)| caller.strong_count() == 0)
            .count()
    }

    fn take(&mut self, is_taken: impl Fn(&Weak<()>) -> bool) -> Option<Bytes> {
        let index = self
            .landed
            .iter()
            .position(|(caller, _)| is_taken(caller))?;
        self.landed.remove(index).map(|(_, item)| item)
    }
}

/// A caller's claim on the item that is popped for it. Dropping it leaves that to the others.
struct Claim<'a> {
    token: Option<Arc<()>>,
    on_landing: &'a Notify,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.token = None;
        self.on_landing.notify_waiters();
    }
}

impl Lane {
    /// Waits until `look` finds what it wants in the slot.
    async fn until<T>(&self, look: impl Fn(&mut Slot) -> Option<T>) -> T {
        loop {
            let landing = self.on_landing.notified();
            if let Some(found) = look(&mut self.slot.lock()) {
                return found;
            }
            landing.await;
        }
    }

    /// Waits for any pop in flight, and then does `action`.
    async fn once_settled<T>(&self, action: impl Fn(&mut Slot) -> T) -> T {
        self.until(|slot| (!slot.is_in_flight).then(|| action(slot)))
            .await
    }
}

/// Each lane, and the number of its users.
type Lanes = Arc<Mutex<HashMap<String, (usize, Arc<Lane>)>>>;

/// Keeps a lane listed. The last one to go unlists it, unless an item has landed.
struct LaneUse {
    lanes: Lanes,
    queue: String,
    lane: Arc<Lane>,
}

impl Drop for LaneUse {
    fn drop(&mut self) {
        let mut lanes = self.lanes.lock();
        if let Some((users, lane)) = lanes.get_mut(&self.queue) {
            *users -= 1;
            if *users == 0 && lane.slot.lock().landed.is_empty() {
                lanes.remove(&self.queue);
            }
        }
    }
}

/// The pops of one handle, made cancel safe for a store where a pop cannot be called back.
pub struct Takers<S> {
    source: Arc<S>,
    lanes: Lanes,
    runtime: Handle,
}

impl<S> std::fmt::Debug for Takers<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Takers").finish_non_exhaustive()
    }
}

impl<S> Clone for Takers<S> {
    fn clone(&self) -> Self {
        Self {
            source: Arc::clone(&self.source),
            lanes: Arc::clone(&self.lanes),
            runtime: self.runtime.clone(),
        }
    }
}

impl<S> Takers<S> {
    /// Pops run on the current runtime.
    pub fn new(source: Arc<S>) -> Self {
        Self {
            source,
            lanes: Lanes::default(),
            runtime: Handle::current(),
        }
    }
}

impl<S: QueueSource> Takers<S> {
    fn lane(&self, queue: &str) -> LaneUse {
        let mut lanes = self.lanes.lock();
        let (users, lane) = lanes.entry(queue.to_owned()).or_insert_with(|| {
            let lane = Lane {
                slot: Mutex::default(),
                on_landing: Notify::new(),
                waiting: Mutex::default(),
            };
            (0, Arc::new(lane))
        });
        *users += 1;
        LaneUse {
            lanes: Arc::clone(&self.lanes),
            queue: queue.to_owned(),
            lane: Arc::clone(lane),
        }
    }

    /// For [`Queues::queue_try_pop`](crate::Queues::queue_try_pop). It has no deadline.
    pub async fn try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let used = self.lane(queue);
        let orphan_or_turn = used.lane.once_settled(|slot| {
            let orphan = slot.take(|caller| caller.strong_count() == 0);
            slot.is_in_flight = orphan.is_none();
            orphan
        });
        if let Some(item) = orphan_or_turn.await {
            return Ok(Some(item));
        }
        let token = Arc::new(());
        let claimant = Arc::downgrade(&token);
        let _claim = Claim {
            token: Some(token),
            on_landing: &used.lane.on_landing,
        };
        if !self.fetch(queue, claimant.clone()).await? {
            return Ok(None);
        }
        let item = used
            .lane
            .slot
            .lock()
            .take(|caller| caller.ptr_eq(&claimant));
        // Otherwise closing has pushed it back.
        item.map(Some)
            .ok_or_else(|| Error::new(ErrorKind::Closed, "the handle is closed"))
    }

    /// Pops into the lane, and says whether the queue had an item.
    async fn fetch(&self, queue: &str, claimant: Weak<()>) -> Result<bool> {
        let (caller, popped) = oneshot::channel();
        let (source, used) = (Arc::clone(&self.source), self.lane(queue));
        self.runtime.spawn(async move {
            let gave_up =
                |error: &Error| error.kind() == ErrorKind::Timeout && !error.outcome_unknown();
            let mut popped = source.pop(&used.queue).await;
            while popped.as_ref().is_err_and(gave_up) && !caller.is_closed() {
                popped = source.pop(&used.queue).await;
            }
            let outcome = {
                let mut slot = used.lane.slot.lock();
                slot.is_in_flight = false;
                popped.map(|item| {
                    item.map(|item| slot.landed.push_back((claimant, item)))
                        .is_some()
                })
            };
            used.lane.on_landing.notify_waiters();
            if let Err(Err(error)) = caller.send(outcome)
                && error.outcome_unknown()
            {
                tracing::warn!("an item of the queue {:?} may be lost: {error}", used.queue);
            }
        });
        let gone = "the runtime that opened the handle has shut down";
        (popped.await).map_err(|_| Error::new(ErrorKind::Closed, gone))?
    }

    /// For [`Queues::queue_pop_for`](crate::Queues::queue_pop_for).
    pub async fn pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        let deadline = Deadline::after(timeout);
        if !timeout.is_zero()
            && let Some(outcome) = deadline.run(self.pop_when_ready(queue)).await
        {
            return outcome;
        }
        let last_try = Deadline::grace().run(self.try_pop(queue)).await;
        let timeout = Error::timeout(deadline.elapsed()).with_missing_keys(&[queue]);
        match last_try {
            Some(item) => item?.ok_or(timeout),
            None => Err(timeout.with_source(NO_ANSWER)),
        }
    }

    async fn pop_when_ready(&self, queue: &str) -> Result<Bytes> {
        if let Some(item) = self.try_pop(queue).await? {
            return Ok(item);
        }
        let used = self.lane(queue);
        let has_landed = |slot: &mut Slot| (slot.orphans() > 0).then_some(());
        let mut pauses = Backoff::new(Duration::from_millis(1), Duration::from_millis(100));
        loop {
            let wake = tokio::select! {
                biased;
                () = used.lane.until(has_landed) => None,
                woken = self.shared_wait(&used) => match woken?.lock().take() {
                    Some(wake) => Some(wake),
                    None => continue,
                },
            };
            let item = self.try_pop(queue).await?;
            wake.into_iter().for_each(Wake::used);
            match item {
                Some(item) => return Ok(item),
                // Another taker was quicker, or a key has this name and ends every wait at once.
                None => pauses.pause().await,
            }
        }
    }

    fn shared_wait(&self, used: &LaneUse) -> Shared<Waiting> {
        let mut waiting = used.lane.waiting.lock();
        let ongoing = waiting.as_ref().and_then(WeakShared::upgrade);
        ongoing
            .filter(|wait| wait.peek().is_none())
            .unwrap_or_else(|| {
                let (source, queue) = (Arc::clone(&self.source), used.queue.clone());
                let wait =
                    async move { Ok(Arc::new(Mutex::new(Some(source.until_item(&queue).await?)))) };
                let wait = wait.boxed().shared();
                *waiting = wait.downgrade();
                wait
            })
    }

    /// For [`Queues::queue_len`](crate::Queues::queue_len). It includes the items of dropped pops,
    /// since this handle's next pops get them.
    pub async fn len(&self, queue: &str) -> Result<u64> {
        let used = self.lane(queue);
        let orphans = used.lane.once_settled(|slot| slot.orphans()).await;
        Ok(self.source.len(queue).await? + orphans as u64)
    }

    /// Returns the items that no caller took, within the handle's timeout. It is part of closing.
    pub async fn push_back(&self, info: &StoreInfo) -> Result<()> {
        let queues: Vec<_> = self.lanes.lock().keys().cloned().collect();
        let deadline = Deadline::for_call(info.timeout());
        let timed_out = || Error::timeout(deadline.elapsed()).with_unknown_outcome();
        let mut outcome = Ok(());
        for queue in queues {
            let used = self.lane(&queue);
            let returning = async {
                let landed = deadline
                    .run(
                        used.lane
                            .once_settled(|slot| std::mem::take(&mut slot.landed)),
                    )
                    .await;
                for (_, item) in
                    landed.ok_or_else(|| ("no answer came to a pop from", timed_out()))?
                {
                    let pushed = deadline.run(self.source.push(&queue, &item)).await;
                    pushed
                        .unwrap_or_else(|| Err(timed_out()))
                        .map_err(|cause| ("cannot return an item to", cause))?;
                }
                Ok(())
            };
            let Err((what, cause)) = returning.await else {
                continue;
            };
            let message = format!("{what} the queue {queue:?}");
            let error = Error::new(cause.kind(), message).with_source(cause);
            tracing::warn!("{error}");
            outcome = Err(error.with_store(info.url()));
        }
        outcome
    }
}
