use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Deadline;
use super::race::{Race, Unless};
use crate::{Error, ErrorKind, Result, StoreInfo};

/// Whether a call that is cut short may have changed the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It has not.
    Read,
    /// It may have, so its error says that the outcome is unknown.
    Write,
}

/// How many keys one step of a last look covers. A look that runs out of time keeps the steps it
/// finished.
const KEYS_PER_LOOK: usize = 4096;

/// A handle's description and whether it is closed. Calls run through it to get their deadline, to
/// fail once the handle closes, and to have their errors name the store.
///
/// A call is admitted, and its time starts, when it is handed over. So await it at once.
#[derive(Debug)]
pub struct Lifecycle {
    info: StoreInfo,
    closing: Arc<Closing>,
}

/// Every call reads the flag, so it is an atomic and not a cancellation token, which takes a lock.
#[derive(Debug, Default)]
struct Closing {
    is_closed: AtomicBool,
    /// What calls fail with, if not as closed.
    cause: OnceLock<Error>,
    on_close: Notify,
}

impl Lifecycle {
    /// An open handle.
    pub fn new(info: StoreInfo) -> Self {
        Self {
            info,
            closing: Arc::default(),
        }
    }

    /// One that closes with this one, for work that outlives a borrow of the handle.
    pub(crate) fn share(&self) -> Self {
        Self {
            info: self.info.clone(),
            closing: Arc::clone(&self.closing),
        }
    }

    /// For [`Store::info`](crate::Store::info).
    pub fn info(&self) -> &StoreInfo {
        &self.info
    }

    /// Makes pending and later calls fail as closed.
    pub fn close(&self) {
        self.closing.is_closed.store(true, Ordering::SeqCst);
        self.closing.on_close.notify_waiters();
    }

    /// As [`close`](Self::close), but calls fail with `cause`, unless it is closed already.
    pub(crate) fn abort(&self, cause: Error) {
        if !self.is_closed() {
            let _ = self.closing.cause.set(cause);
        }
        self.close();
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.closing.cause.get().is_some()
    }

    /// Whether [`close`](Self::close) was called.
    pub fn is_closed(&self) -> bool {
        self.closing.is_closed.load(Ordering::SeqCst)
    }

    /// Ends once [`close`](Self::close) was called.
    pub async fn closed(&self) {
        let notified = self.closing.on_close.notified();
        if !self.is_closed() {
            notified.await;
        }
    }

    /// Runs a call that keeps its own deadline. It is not polled again once the handle is closed.
    pub fn until_closed<T>(
        &self,
        effect: Effect,
        call: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        let closed = || match self.closing.cause.get() {
            Some(cause) => cause.clone(),
            None => Error::new(ErrorKind::Closed, "the handle is closed"),
        };
        if self.is_closed() {
            return std::future::ready(Err(closed().with_store(self.info.url()))).left_future();
        }
        // One more step could send a request after closing has tidied up, such as a write whose receipt
        // is gone.
        let work = Unless {
            is_stopped: &self.closing.is_closed,
            work: call,
        };
        let race = Race {
            work,
            limit: self.closed(),
        };
        race.map(move |outcome| {
            let outcome = outcome.unwrap_or_else(|| Err(cut_short(closed(), effect)));
            outcome.map_err(|error| error.with_store(self.info.url()))
        })
        .right_future()
    }

    /// Runs a call within the handle's timeout.
    pub fn call<T>(
        &self,
        effect: Effect,
        call: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        let deadline = Deadline::for_call(self.info.timeout());
        (deadline.run(self.until_closed(effect, call))).map(move |outcome| {
            outcome.unwrap_or_else(|| Err(overdue(&deadline, effect).with_store(self.info.url())))
        })
    }

    /// Runs [`Store::wait_for`](crate::Store::wait_for).
    ///
    /// `until_present` ends when all the keys exist. If the time runs out first, `presence` is
    /// asked which of some keys exist now, and the timeout names the others.
    pub async fn wait<'k, Look>(
        &self,
        keys: &'k [&'k str],
        timeout: std::time::Duration,
        until_present: impl Future<Output = Result<()>>,
        presence: impl Fn(&'k [&'k str]) -> Look,
    ) -> Result<()>
    where
        Look: Future<Output = Result<Vec<bool>>>,
    {
        // A last look that runs out of time still names only the keys that it has not found.
        let present = Mutex::new(Vec::new());
        let last_look = async {
            for step in keys.chunks(KEYS_PER_LOOK) {
                let found = presence(step).await?;
                present.lock().extend(found);
            }
            Ok((!present.lock().contains(&false)).then_some(()))
        };
        let name_missing_keys = |timeout: Error| {
            let present = present.lock();
            let missing = (keys.iter().enumerate())
                .filter(|(index, _)| present.get(*index) != Some(&true))
                .map(|(_, key)| key);
            timeout.with_missing_keys(&Vec::from_iter(missing))
        };
        self.until_closed(Effect::Read, async {
            self.info.limits().check_keys(keys)?;
            (Deadline::after(timeout).wait(until_present, last_look, name_missing_keys)).await
        })
        .await
    }
}

/// The error of a call that its deadline cut short.
pub(crate) fn overdue(deadline: &Deadline, effect: Effect) -> Error {
    cut_short(Error::timeout(deadline.elapsed()).unanswered(), effect)
}

fn cut_short(error: Error, effect: Effect) -> Error {
    match effect {
        Effect::Read => error,
        Effect::Write => error.with_unknown_outcome(),
    }
}
