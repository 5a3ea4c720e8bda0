//! Forces a planted race, so that the suite meets it in every run.
//!
//! The threads of a racing case make their calls one at a time. The first to reach the flaw's gap blocks there, as a
//! thread that the system has put aside, until one rival call on the same key has been made.

use std::pin::pin;

use futures_util::future::poll_immediate;
use parking_lot::{Condvar, Mutex};
use tokio::task::{self, coop::unconstrained};

#[derive(Debug)]
pub struct Schedule {
    /// The task of the case itself. It makes both sides' calls, so it must never block.
    case: Option<task::Id>,
    state: Mutex<State>,
    on_change: Condvar,
}

#[derive(Debug, Default)]
struct State {
    is_turn_taken: bool,
    /// Whether the case has come to the flawed method. From then on, rivals wait for a thread to be in the gap.
    is_gap_expected: bool,
    key_in_gap: Option<String>,
    has_raced: bool,
}

impl Schedule {
    /// It must be made by the case's own task.
    pub fn new() -> Self {
        Self {
            case: task::try_id(),
            state: Mutex::default(),
            on_change: Condvar::new(),
        }
    }

    fn is_racer(&self) -> bool {
        task::try_id() != self.case
    }

    /// Runs `call` in its turn. `rival_on` is its key, if it can race with the flaw.
    pub async fn in_turn<F: Future>(&self, rival_on: Option<&str>, call: F) -> F::Output {
        if !self.is_racer() {
            return call.await;
        }
        let mut call = pin!(call);
        self.begin_turn(rival_on.is_some());
        let outcome = poll_immediate(unconstrained(&mut call)).await;
        // A call that waits gives up its turn.
        self.end_turn(rival_on);
        match outcome {
            Some(outcome) => outcome,
            None => call.await,
        }
    }

    fn begin_turn(&self, is_rival: bool) {
        let mut state = self.state.lock();
        self.on_change.wait_while(&mut state, |state| {
            let is_early = state.is_gap_expected && state.key_in_gap.is_none();
            state.is_turn_taken || (is_rival && is_early)
        });
        state.is_turn_taken = true;
    }

    fn end_turn(&self, rival_on: Option<&str>) {
        let mut state = self.state.lock();
        if !state.has_raced && rival_on.is_some() && rival_on == state.key_in_gap.as_deref() {
            // The turn goes straight to the thread in the gap.
            state.has_raced = true;
        } else {
            state.is_turn_taken = false;
        }
        self.on_change.notify_all();
    }

    /// The gap between two steps on `key` that should be one.
    pub fn gap(&self, key: &str) {
        let mut state = self.state.lock();
        if !self.is_racer() {
            state.is_gap_expected = true;
        } else if state.key_in_gap.is_none() {
            state.key_in_gap = Some(key.to_owned());
            state.is_turn_taken = false;
            self.on_change.notify_all();
            self.on_change
                .wait_while(&mut state, |state| !state.has_raced);
        }
    }
}
