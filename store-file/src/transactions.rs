//! The calls that wait for a handle's thread, and when to try them again.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use store_core::backend::{Deadline, Effect};
use store_core::{Error, Result};
use tokio::sync::oneshot;

use crate::engine::{Attempt, AttemptError, Engine};

/// How long the lock must be busy before each attempt also looks for transactions that have given up.
const PRUNE_AFTER: Duration = Duration::from_millis(20);

/// The longest pause between two attempts.
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// The pause grows slowly, since a lock in demand is free only for moments.
pub(crate) fn pause_after(waited: Duration) -> Duration {
    (waited / 32).clamp(Duration::from_micros(50), LONGEST_PAUSE)
}

pub(crate) trait PendingTransaction<E>: Send {
    fn is_wanted(&self) -> bool;
    /// Says whether the transaction is over. Otherwise the lock was busy.
    fn attempt(&mut self, engine: &mut E, effect: Effect) -> bool;
    /// Fails the transaction if it has waited for as long as it may.
    fn time_out_if_late(&mut self);
}

pub(crate) struct Transaction<T, Body> {
    body: Body,
    deadline: Deadline,
    caller: Option<oneshot::Sender<Result<T>>>,
}

impl<T, Body> Transaction<T, Body> {
    pub(crate) fn new(body: Body, lock_timeout: Duration) -> (Self, oneshot::Receiver<Result<T>>) {
        let (caller, outcome) = oneshot::channel();
        let transaction = Self {
            body,
            deadline: Deadline::after(lock_timeout),
            caller: Some(caller),
        };
        (transaction, outcome)
    }

    fn answer(&mut self, outcome: Result<T>) {
        if let Some(caller) = self.caller.take() {
            let _ = caller.send(outcome);
        }
    }
}

impl<E: Engine, T: Send, Body: Fn(&mut E) -> Attempt<T> + Send> PendingTransaction<E>
    for Transaction<T, Body>
{
    fn is_wanted(&self) -> bool {
        (self.caller.as_ref()).is_some_and(|caller| !caller.is_closed())
    }

    fn attempt(&mut self, engine: &mut E, effect: Effect) -> bool {
        match engine.transact(effect, &self.body) {
            Ok(value) => self.answer(Ok(value)),
            Err(AttemptError::Failed(error)) => self.answer(Err(error)),
            Err(AttemptError::Busy) => return false,
        }
        true
    }

    fn time_out_if_late(&mut self) {
        if self.deadline.has_passed() {
            self.answer(Err(Error::timeout(self.deadline.elapsed())));
        }
    }
}

/// The reads, or the writes, in their order. The two need different locks, so neither waits behind
/// the other.
pub(crate) struct TransactionQueue<E> {
    effect: Effect,
    queue: VecDeque<Box<dyn PendingTransaction<E>>>,
    /// Set while the first transaction is locked out.
    retry: Option<Retry>,
}

struct Retry {
    busy_since: Instant,
    due: Instant,
}

impl<E> TransactionQueue<E> {
    pub(crate) fn new(effect: Effect) -> Self {
        Self {
            effect,
            queue: VecDeque::new(),
            retry: None,
        }
    }

    pub(crate) fn push(&mut self, transaction: Box<dyn PendingTransaction<E>>) {
        self.queue.push_back(transaction);
    }

    pub(crate) fn is_locked_out(&self) -> bool {
        self.retry.is_some()
    }

    pub(crate) fn until_due(&self) -> Duration {
        match &self.retry {
            Some(retry) => retry.due.saturating_duration_since(Instant::now()),
            None if self.queue.is_empty() => Duration::MAX,
            None => Duration::ZERO,
        }
    }

    /// Attempts the first transaction that is still wanted, if there is one. Says whether it got through.
    pub(crate) fn attempt(&mut self, engine: &mut E) -> Option<bool> {
        let retry = self.retry.take();
        while self
            .queue
            .pop_front_if(|transaction| !transaction.is_wanted())
            .is_some()
        {}
        if self.queue.front_mut()?.attempt(engine, self.effect) {
            self.queue.pop_front();
            return Some(true);
        }
        let now = Instant::now();
        let busy_since = retry.map_or(now, |retry| retry.busy_since);
        let due = now + pause_after(now - busy_since);
        self.retry = Some(Retry { busy_since, due });
        if now - busy_since > PRUNE_AFTER {
            self.queue.retain_mut(|transaction| {
                transaction.time_out_if_late();
                transaction.is_wanted()
            });
        }
        Some(false)
    }
}
