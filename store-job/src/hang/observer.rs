//! Asks one worker, and remembers what it has said.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use store_core::Bytes;
use store_core::backend::Deadline;
use tokio::time::Instant;

use super::deadlock::Look;
use super::pace::Pace;
use super::place::{Place, ProcessState};
use super::probe::{Counts, Groups, Position, Workers};
use super::recorder::Records;
use super::snapshot::{Reading, Snapshot};
use super::split::Sites;

/// A worker that does not answer in this time holds the GIL, or is stopped.
const TIME_TO_ANSWER: Duration = Duration::from_millis(750);
const TIME_TO_DUMP: Duration = Duration::from_secs(2);
const TIME_TO_INSPECT: Duration = Duration::from_secs(3);
/// PyTorch imports much before it gives its first stacks.
pub(crate) const TIME_FOR_SITES: Duration = Duration::from_secs(20);
/// A dump holds the worker up for some tens of milliseconds, however often `status` is asked.
const PACE_LASTS: Duration = Duration::from_secs(5);
/// Reading this one asks the GPU about its events, which must not happen beside healthy training.
const LEGACY_NCCL: &str = "nccl-legacy";

pub(crate) struct Observer {
    pub(crate) rank: u32,
    world_size: u32,
    workers: Arc<dyn Workers>,
    seen: Mutex<Seen>,
    pace: tokio::sync::Mutex<Option<(Instant, Option<Pace>)>>,
}

#[derive(Default)]
struct Seen {
    counts: Counts,
    groups: Arc<Groups>,
    /// It is counted in ticks, so that the time for which a scheduler has suspended the whole job is left out.
    still: Duration,
}

impl Observer {
    pub(crate) fn new(rank: u32, world_size: u32, workers: Arc<dyn Workers>) -> Self {
        Self {
            rank,
            world_size,
            workers,
            seen: Mutex::default(),
            pace: Default::default(),
        }
    }

    pub(crate) fn still(&self) -> Duration {
        self.seen.lock().still
    }

    pub(crate) fn excuse(&self) {
        self.seen.lock().still = Duration::ZERO;
    }

    async fn ask_bytes(&self, question: Value, patience: Duration) -> Option<Bytes> {
        Deadline::after(patience)
            .run(self.workers.ask(self.rank, question.to_string()))
            .await?
    }

    async fn ask<T: DeserializeOwned>(&self, question: Value, patience: Duration) -> Option<T> {
        serde_json::from_slice(&self.ask_bytes(question, patience).await?).ok()
    }

    /// Reads the counts, and says whether the worker has answered.
    async fn count(&self) -> bool {
        let Some(counts) = self.ask::<Counts>(json!(["counts"]), TIME_TO_ANSWER).await else {
            return false;
        };
        let known = self.seen.lock().counts.clone();
        if counts != known {
            if counts.has_advanced_from(&known) {
                self.excuse();
            }
            if counts.made != known.made || !counts.entered.keys().eq(known.entered.keys()) {
                let Some(groups) = self.ask(json!(["groups"]), TIME_TO_DUMP).await else {
                    return false;
                };
                self.seen.lock().groups = Arc::new(groups);
            }
            self.seen.lock().counts = counts;
        }
        true
    }

    /// Call it once a tick, with the time since the last.
    pub(crate) async fn tick(&self, elapsed: Duration) {
        self.seen.lock().still += elapsed;
        self.count().await;
    }

    async fn position(&self) -> Option<Position> {
        self.ask(json!(["position"]), TIME_TO_ANSWER).await
    }

    async fn records(&self, recorder: &str, has_gil: bool) -> Option<Records> {
        let dump = match has_gil {
            true => {
                self.ask_bytes(json!(["records", recorder]), TIME_TO_DUMP)
                    .await?
            }
            false => {
                Deadline::after(TIME_TO_DUMP)
                    .run(self.workers.dump(self.rank, recorder))
                    .await??
            }
        };
        let parsed = Records::parse(recorder, &dump);
        parsed
            .inspect_err(|error| {
                tracing::debug!("the records of rank {} are left out: {error}", self.rank)
            })
            .ok()
    }

    fn read<T>(
        &self,
        position: Option<&Position>,
        records: &[Records],
        read: impl FnOnce(Reading<'_>) -> T,
    ) -> T {
        let seen = self.seen.lock();
        read(Reading {
            world_size: self.world_size,
            counts: &seen.counts,
            groups: &seen.groups,
            position,
            records,
        })
    }

    fn blank(&self) -> Snapshot {
        Snapshot {
            rank: self.rank,
            still: self.still(),
            state: self.workers.state(self.rank),
            ..Snapshot::default()
        }
    }

    /// A worker that has made progress within the `limit` is not disturbed.
    pub(crate) async fn snapshot(&self, limit: Duration) -> Snapshot {
        let blank = self.blank();
        if blank.still < limit || blank.state.is_out() {
            return self.read(None, &[], |reading| blank.with(reading));
        }
        let has_gil = self.count().await;
        let (groups, has_groups) = {
            let seen = self.seen.lock();
            (Arc::clone(&seen.groups), seen.counts.made > 0)
        };
        let position = match has_gil && (has_groups || !groups.ranks.is_empty()) {
            true => self.position().await,
            // A script that has no process group cannot be waiting in one.
            false => has_gil.then(Position::default),
        };
        // A worker may have made its first group since it last answered.
        let untold = ["gloo".to_owned(), "nccl2".to_owned()];
        let recorders = match position.is_none() && groups.recorders.is_empty() {
            true => &untold[..],
            false => &groups.recorders,
        };
        let (mut records, mut is_whole) = (Vec::new(), true);
        for recorder in recorders {
            match self.records(recorder, position.is_some()).await {
                Some(read) => records.push(read),
                None => is_whole &= position.is_none(),
            }
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (records.iter_mut()).for_each(|records| records.close_abandoned(position.as_ref(), now));
        // Some sends, and the ends of calls, show only in the records.
        if let Some(latest) = records.iter().filter_map(Records::latest).max() {
            let seen = &mut *self.seen.lock();
            seen.still = seen.still.min(now.saturating_sub(latest));
        }
        let blank = self.blank();
        let snapshot = self.read(position.as_ref(), &records, |reading| blank.with(reading));
        Snapshot {
            is_read: snapshot.is_read && is_whole,
            ..snapshot
        }
    }

    /// Whether the worker may be saving. It costs one that plainly may be no dump.
    pub(crate) async fn look(&self) -> Look {
        let state = self.workers.state(self.rank);
        if state == ProcessState::Exited {
            return Look::Exited;
        }
        let Some(written) = self.workers.written_at_rest(self.rank).await else {
            return Look::Busy;
        };
        if state == ProcessState::Stopped {
            return Look::Stopped { written };
        }
        let position = self
            .position()
            .await
            .filter(|position| !position.has_busy_thread);
        let is_running = state == ProcessState::Running;
        match position.filter(|position| position.may_wait || is_running) {
            Some(position) => Look::of(position, self.snapshot(Duration::ZERO).await, written),
            None => Look::Busy,
        }
    }

    /// A snapshot for who is late at the start of a group, and whether the worker has connected.
    pub(crate) async fn start(&self) -> (Snapshot, Option<bool>) {
        let position = if self.count().await {
            self.position().await
        } else {
            None
        };
        let blank = self.blank();
        let snapshot = self.read(position.as_ref(), &[], |reading| blank.with(reading));
        (snapshot, self.workers.has_connected(self.rank).await)
    }

    pub(crate) async fn pace(&self) -> Option<Pace> {
        let mut known = self.pace.lock().await;
        if let Some((_, pace)) = known
            .as_ref()
            .filter(|(since, _)| since.elapsed() < PACE_LASTS)
        {
            return pace.clone();
        }
        if !self.count().await {
            return None;
        }
        let (groups, mut records) = (Arc::clone(&self.seen.lock().groups), Vec::new());
        for recorder in groups
            .recorders
            .iter()
            .filter(|name| *name != LEGACY_NCCL && !groups.ranks.is_empty())
        {
            records.extend(self.records(recorder, true).await);
        }
        let pace = self.read(None, &records, |reading| Pace::of(self.rank, reading));
        known.insert((Instant::now(), pace)).1.clone()
    }

    pub(crate) async fn place(&self) -> Place {
        let inspected = Deadline::after(TIME_TO_INSPECT)
            .run(self.workers.inspect(self.rank))
            .await;
        let mut place = inspected.unwrap_or_else(|| Place {
            state: self.workers.state(self.rank),
            missing: Some("reading its memory takes too long".into()),
            ..Place::default()
        });
        let place = match place.missing.take_if(|_| place.stack.is_empty()) {
            Some(why) => self.place_by_the_probe(place, &why).await,
            None => self.awaited_loader_worker(&place).await.unwrap_or(place),
        };
        place.bounded()
    }

    /// Fills in a `place` whose stack could not be read from outside, for the reason `why`.
    async fn place_by_the_probe(&self, mut place: Place, why: &str) -> Place {
        place.missing = match self.position().await {
            Some(position) => {
                place.stack = position.stack;
                (position.loader_worker)
                    .map(|(number, _)| format!("no stack of its DataLoader worker {number}: {why}"))
            }
            None if self.workers.has_probe(self.rank) => {
                Some(format!("no stack: {why}, and its probe does not answer"))
            }
            None => Some(format!("no stack: {why}")),
        };
        place
    }

    /// Where the busy `DataLoader` worker is that a rank at `place` waits for.
    async fn awaited_loader_worker(&self, place: &Place) -> Option<Place> {
        if !(place.stack.iter()).any(|frame| frame.function.ends_with("_next_data")) {
            return None;
        }
        let (number, pid) = self.position().await?.loader_worker?;
        let busy = Deadline::after(TIME_TO_INSPECT)
            .run(self.workers.inspect_loader_worker(pid))
            .await??;
        Some(Place {
            loader_worker: Some(number),
            ..busy
        })
    }

    pub(crate) async fn sites(&self, recorder: &str, group: &str) -> Option<Sites> {
        let sites = self
            .ask(json!(["sites", recorder, group]), TIME_FOR_SITES)
            .await?;
        Some(Sites {
            rank: self.rank,
            ..sites
        })
    }
}
