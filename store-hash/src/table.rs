//! A table that the tasks of a process share, and the means to wake them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hashbrown::HashMap;
use parking_lot::Mutex;
use store_core::backend::{Wake, add_to_counter};
use store_core::{Bytes, Error, ErrorKind, Result};
use store_proto::{
    Caller, Command, List, Lookup, RefusalKind, Reply, Rules, SessionId, Table, Waits, token_floor,
};
use tokio::sync::oneshot;
use tokio::time::Instant;

pub(crate) struct SharedTable(Mutex<State>);

struct State {
    table: Table,
    waits: Waits,
    waiters: HashMap<u64, oneshot::Sender<()>>,
    requests: u64,
    started: Instant,
}

impl Default for SharedTable {
    fn default() -> Self {
        let rules = Rules {
            add: |key, value, delta| {
                let sum = add_to_counter(&String::from_utf8_lossy(key), value, delta);
                sum.map_err(|error| error.to_string())
            },
            max_value_len: usize::MAX,
            max_data: usize::MAX,
            report_removals_from: usize::MAX,
            token_floor: token_floor(SystemTime::now()),
        };
        Self(Mutex::new(State {
            table: Table::new(rules),
            waits: Waits::default(),
            waiters: HashMap::new(),
            requests: 0,
            started: Instant::now(),
        }))
    }
}

/// All handles are one session, since none can be cut off.
fn caller(request: u64) -> Caller {
    SessionId::Connection(0).caller(request)
}

impl State {
    /// Gives what `read` takes from the reply, or `None` if the command is parked.
    fn apply<'a, L: List<'a>, T>(
        &mut self,
        request: u64,
        command: Command<&'a [u8], L>,
        read: impl FnOnce(Reply<Lookup<'_, L>>) -> Option<T>,
    ) -> Result<Option<T>> {
        // Only leases depend on the time, so other commands are spared the clock.
        let now = match command {
            Command::Lease(_) => self.started.elapsed(),
            _ => Duration::ZERO,
        };
        let (waits, removed) = (&mut self.waits, &mut Vec::new());
        let reply = (self.table).apply(caller(request), command, now, waits, removed);
        let outcome = reply.map(|reply| reply.and_then(read));
        self.wake_released();
        outcome.map_err(|refused| match refused.kind() {
            RefusalKind::NotAnInteger => Error::new(ErrorKind::NotAnInteger, refused.cause),
            _ => Error::new(ErrorKind::Io, refused.cause),
        })
    }

    fn pass_on(&mut self, queue: &[u8]) {
        self.table.pass_on(queue, &mut self.waits);
        self.wake_released();
    }

    fn wake_released(&mut self) {
        for released in self.waits.take_released() {
            if let Some(waiter) = self.waiters.remove(&released.caller.request) {
                // A receiver that is gone was dropped just now, and its `Parked` cleans up.
                let _ = waiter.send(());
            }
        }
    }
}

impl SharedTable {
    /// Carries out a command that is never parked. `read` takes what it needs from the reply.
    pub(crate) fn apply<'a, L: List<'a>, T>(
        &self,
        command: Command<&'a [u8], L>,
        read: impl FnOnce(Reply<Lookup<'_, L>>) -> Option<T>,
    ) -> Result<T> {
        let wrong_kind = || Error::new(ErrorKind::Io, "the table gave a reply of the wrong kind");
        self.0
            .lock()
            .apply(0, command, read)?
            .ok_or_else(wrong_kind)
    }

    pub(crate) fn get(&self, key: &[u8]) -> Option<Bytes> {
        self.0.lock().table.get(key).cloned()
    }

    /// The time until the first of all leases runs out.
    pub(crate) fn until_a_lease_ends(&self) -> Duration {
        let state = self.0.lock();
        (state.table.next_lease_end()).map_or(Duration::MAX, |end| {
            end.saturating_sub(state.started.elapsed())
        })
    }

    /// Ends when `queue` has an item. A wake-up that no pop uses goes to the next taker.
    pub(crate) async fn until_item(self: &Arc<Self>, queue: Vec<u8>) -> Result<Wake> {
        let wait = Command::Wait(std::iter::once(&queue[..]));
        self.wait(wait, Some(&queue)).await?;
        let unused = UnusedWake {
            table: Arc::clone(self),
            queue: Some(queue),
        };
        Ok(Wake::exclusive(move || unused.forget()))
    }

    /// Carries out a command that may be parked. If dropped, it passes on a wake-up from `queue`.
    pub(crate) async fn wait<'a>(
        &self,
        wait: Command<&'a [u8], impl List<'a>>,
        queue: Option<&[u8]>,
    ) -> Result<()> {
        let (sender, woken) = oneshot::channel();
        let request = {
            let state = &mut *self.0.lock();
            state.requests += 1;
            if state.apply(state.requests, wait, |_| Some(()))?.is_some() {
                return Ok(());
            }
            state.waiters.insert(state.requests, sender);
            state.requests
        };
        let mut parked = WaiterGuard {
            table: self,
            request,
            queue,
        };
        // The sender is dropped unused only by `parked`.
        let _ = woken.await;
        parked.queue = None;
        Ok(())
    }

    #[cfg(test)]
    pub(crate) fn waiter_count(&self) -> usize {
        let state = self.0.lock();
        state.waits.waiting().count().max(state.waiters.len())
    }
}

/// Removes a waiter when its future is dropped.
struct WaiterGuard<'a> {
    table: &'a SharedTable,
    request: u64,
    queue: Option<&'a [u8]>,
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        let state = &mut *self.table.0.lock();
        state.waiters.remove(&self.request);
        if let (false, Some(queue)) = (state.waits.cancel(caller(self.request)), self.queue) {
            state.pass_on(queue);
        }
    }
}

/// Wakes the queue's next taker when it is dropped.
struct UnusedWake {
    table: Arc<SharedTable>,
    queue: Option<Vec<u8>>,
}

impl UnusedWake {
    fn forget(mut self) {
        self.queue = None;
    }
}

impl Drop for UnusedWake {
    fn drop(&mut self) {
        if let Some(queue) = &self.queue {
            self.table.0.lock().pass_on(queue);
        }
    }
}
