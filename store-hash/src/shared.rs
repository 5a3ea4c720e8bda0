//! A machine that the tasks of a process share, and the means to wake them.

use std::time::{Duration, SystemTime};

use hashbrown::HashMap;
use parking_lot::Mutex;
use store_core::backend::add_to_counter;
use store_core::{Bytes, Error, ErrorKind, Result};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::machine::{
    Caller, Command, Event, List, Machine, Refusal, Reply, Rules, Values, token_floor,
};

pub(crate) struct SharedMachine(Mutex<State>);

struct State {
    /// All handles are one session, since none can be cut off.
    machine: Machine<()>,
    waiters: HashMap<u64, oneshot::Sender<()>>,
    requests: u64,
    started: Instant,
}

impl Default for SharedMachine {
    fn default() -> Self {
        let rules = Rules {
            add: |key, value, delta| add_to_counter(&String::from_utf8_lossy(key), value, delta),
            max_value_len: usize::MAX,
            max_data: usize::MAX,
            report_removals_from: usize::MAX,
            token_floor: token_floor(SystemTime::now()),
        };
        Self(Mutex::new(State {
            machine: Machine::new(rules),
            waiters: HashMap::new(),
            requests: 0,
            started: Instant::now(),
        }))
    }
}

fn caller(request: u64) -> Caller<()> {
    Caller {
        session: (),
        request,
    }
}

impl State {
    /// Only leases depend on the time, so other commands are spared the clock.
    fn time_for<L>(&self, command: &Command<'_, L>) -> Duration {
        match command {
            Command::Lease(_) => self.started.elapsed(),
            _ => Duration::ZERO,
        }
    }

    fn wake_released(&mut self) {
        for event in self.machine.events() {
            if let Event::Released { caller, .. } = event
                && let Some(waiter) = self.waiters.remove(&caller.request)
            {
                // A receiver that is gone was dropped just now, and its `Parked` cleans up.
                let _ = waiter.send(());
            }
        }
    }
}

impl SharedMachine {
    /// Carries out a command that is never parked. `read` takes what it needs from the reply.
    pub(crate) fn apply<'a, L: List<'a>, T>(
        &self,
        command: Command<'a, L>,
        read: impl FnOnce(Reply<'_, Values<'_, (), L>>) -> Option<T>,
    ) -> Result<T> {
        let mut state = self.0.lock();
        let now = state.time_for(&command);
        let outcome = match state.machine.apply(caller(0), command, now) {
            Ok(reply) => read(reply).ok_or_else(|| internal("a reply of the wrong kind")),
            Err(Refusal::NotAnInteger(error)) => Err(error),
            Err(refusal) => Err(internal(&format!("{refusal:?}"))),
        };
        state.wake_released();
        outcome
    }

    pub(crate) fn get(&self, key: &[u8]) -> Option<Bytes> {
        self.0.lock().machine.get(key).cloned()
    }

    /// The time until the first of all leases runs out.
    pub(crate) fn until_a_lease_ends(&self) -> Duration {
        let state = self.0.lock();
        (state.machine.next_lease_end()).map_or(Duration::MAX, |end| {
            end.saturating_sub(state.started.elapsed())
        })
    }

    /// Carries out a command that may be parked. If dropped, it passes on a wake-up from `queue`.
    pub(crate) async fn wait<'a>(&self, wait: Command<'a, impl List<'a>>, queue: Option<&[u8]>) {
        let (sender, woken) = oneshot::channel();
        let request = {
            let state = &mut *self.0.lock();
            state.requests += 1;
            let (request, now) = (state.requests, state.time_for(&wait));
            let is_parked = matches!(
                state.machine.apply(caller(request), wait, now),
                Ok(Reply::Parked)
            );
            state.wake_released();
            if !is_parked {
                return;
            }
            state.waiters.insert(request, sender);
            request
        };
        let mut parked = Parked {
            shared: self,
            request,
            queue,
        };
        // The sender is dropped unused only by `parked`.
        let _ = woken.await;
        parked.queue = None;
    }

    #[cfg(test)]
    pub(crate) fn waiter_count(&self) -> usize {
        let state = self.0.lock();
        state.machine.waiting().count().max(state.waiters.len())
    }
}

fn internal(what: &str) -> Error {
    Error::new(ErrorKind::Io, format!("the store in memory gave {what}"))
}

/// Removes a waiter when its future is dropped.
struct Parked<'a> {
    shared: &'a SharedMachine,
    request: u64,
    queue: Option<&'a [u8]>,
}

impl Drop for Parked<'_> {
    fn drop(&mut self) {
        let mut state = self.shared.0.lock();
        state.waiters.remove(&self.request);
        if let (false, Some(queue)) = (state.machine.cancel(caller(self.request)), self.queue) {
            state.machine.pass_on(queue);
            state.wake_released();
        }
    }
}
