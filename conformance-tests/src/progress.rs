//! Tells a case that hangs from one that is slow.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Starting a server gets this many times the patience.
const SETUP_ALLOWANCE: u32 = 5;
/// A call gets the patience once more for each so many keys.
const KEYS_PER_ALLOWANCE: usize = 25_000;
/// A case whose calls keep ending may still go round in circles. It gets this many times the patience.
const CASE_ALLOWANCE: u32 = 20;

const SHOWN_CALLS: usize = 4;
const SHOWN_KEYS: usize = 3;
const SHOWN_CHARS: usize = 40;

/// A call, as a report shows it.
#[derive(Debug)]
pub(crate) struct Call {
    method: &'static str,
    first_keys: Vec<String>,
    key_count: usize,
    /// In units of the patience.
    allowance: u32,
    waits: bool,
}

impl Call {
    pub(crate) fn new<'a>(
        method: &'static str,
        keys: impl IntoIterator<Item = &'a str, IntoIter: ExactSizeIterator>,
    ) -> Self {
        let keys = keys.into_iter();
        let key_count = keys.len();
        let shortened = |key: &str| match key.char_indices().nth(SHOWN_CHARS) {
            Some((end, _)) => format!("{}...", &key[..end]),
            None => key.to_owned(),
        };
        Self {
            method,
            first_keys: keys.take(SHOWN_KEYS).map(shortened).collect(),
            key_count,
            allowance: 1 + (key_count / KEYS_PER_ALLOWANCE) as u32,
            waits: false,
        }
    }

    /// A step of the fixture that may start a server.
    pub(crate) fn setup(step: &'static str) -> Self {
        Self {
            allowance: SETUP_ALLOWANCE,
            ..Self::new(step, [])
        }
    }

    /// It waits for others, so it may stay pending for as long as they make progress.
    pub(crate) fn waiting(self) -> Self {
        Self {
            waits: true,
            ..self
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys = Vec::from_iter(self.first_keys.iter().map(|key| format!("{key:?}")));
        write!(f, "{}({}", self.method, keys.join(", "))?;
        if self.key_count > keys.len() {
            write!(f, " and {} more", self.key_count - keys.len())?;
        }
        write!(f, ")")
    }
}

/// The pending calls of one case. Progress is any call's beginning or end.
#[derive(Debug)]
pub(crate) struct Progress {
    started: Instant,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    last_progress: Instant,
    next_id: u64,
    pending: BTreeMap<u64, (Instant, Call)>,
}

impl Progress {
    pub(crate) fn new() -> Self {
        let started = Instant::now();
        let state = State {
            last_progress: started,
            next_id: 0,
            pending: BTreeMap::new(),
        };
        Self {
            started,
            state: Mutex::new(state),
        }
    }

    /// Lists `call` as pending until the result is dropped.
    pub(crate) fn begin(&self, call: Call) -> Pending<'_> {
        let now = Instant::now();
        let mut state = self.state.lock();
        let id = state.next_id;
        state.next_id += 1;
        state.last_progress = now;
        state.pending.insert(id, (now, call));
        Pending { progress: self, id }
    }

    /// What hangs, if anything does.
    pub(crate) fn hang(&self, patience: Duration) -> Option<String> {
        let state = self.state.lock();
        let is_past = |since: Instant, times| since.elapsed() > patience.saturating_mul(times);
        let pending = || state.pending.values();
        let allowance = pending().map(|(_, call)| call.allowance).max().unwrap_or(1);
        let quiet = state.last_progress.elapsed();
        if is_past(state.last_progress, allowance) {
            return Some(format!("it hung for {quiet:.0?}, {}", state.summary()));
        }
        // Others may go on beside a call that is stuck. Give a case that has gone quiet as a whole
        // the time to be reported above, with all its calls.
        let stuck = pending().find(|(since, call)| !call.waits && is_past(*since, call.allowance));
        if let Some((since, call)) = stuck.filter(|_| quiet < patience / 20) {
            let age = since.elapsed();
            return Some(format!(
                "{call} hung for {age:.0?}, while other calls went on"
            ));
        }
        is_past(self.started, CASE_ALLOWANCE).then(|| {
            let age = self.started.elapsed();
            format!("it had not ended after {age:.0?}, {}", state.summary())
        })
    }
}

impl State {
    /// The newest come first, since a case sets older ones aside on purpose.
    fn summary(&self) -> String {
        let newest = self.pending.values().rev().take(SHOWN_CALLS);
        let shown = Vec::from_iter(newest.map(|(_, call)| call.to_string())).join(", ");
        match self.pending.len() {
            0 => "outside any call of Store: in an extension, a fault hook or a Drop".into(),
            1..=SHOWN_CALLS => format!("in {shown}"),
            count => format!("in {shown} and {} earlier calls", count - SHOWN_CALLS),
        }
    }
}

pub(crate) struct Pending<'a> {
    progress: &'a Progress,
    id: u64,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let now = Instant::now();
        let mut state = self.progress.state.lock();
        state.last_progress = now;
        state.pending.remove(&self.id);
    }
}
