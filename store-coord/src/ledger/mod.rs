//! A claim advances a cursor over the unfinished items. A completion is appended to a log, which is
//! folded into a summary now and then. Neither makes workers retry against each other.

mod checkpoint;

use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use store_core::internal::nonce;
use store_core::{Error, ErrorKind, Result, Store, StoreExt};

use crate::ranges::Ranges;
use crate::records::{
    corrupt, each, from_json, invalid, log_untidy, read_json, read_long, stem, tidy, tidy_long,
    to_json, within, write_long,
};
pub use checkpoint::Checkpoint;

/// Keeps the cursor far from overflow.
const MOST_ITEMS: u64 = 1 << 62;
const LARGEST_CLAIM: usize = 1 << 20;
const ENTRIES_PER_FOLD: i64 = 128;

/// What the log has added to the run's starting point.
#[derive(Default, Serialize, Deserialize)]
struct Summary {
    /// The entries that are in it. One whose writer died stays a gap.
    folded: Ranges,
    finished: Ranges,
}

/// Hands out the indices `0..n` to any number of workers, who finish them in any order.
///
/// One process [`start`](Self::start)s or [`resume`](Self::resume)s it, and then the others
/// [`join`](Self::join). Within a run each item is handed out at most once. Those that are never
/// finished come again after a resume.
///
/// ```
/// # use store_coord::Ledger;
/// # #[tokio::main] async fn main() -> store_core::Result<()> {
/// # let store = std::sync::Arc::new(store_hash::HashStore::new());
/// let ledger = Ledger::start(store.clone(), "epoch", 5).await?;
/// assert_eq!(ledger.claim(3).await?, [0, 1, 2]);
/// ledger.finish(&[2, 1]).await?;
/// let checkpoint = ledger.checkpoint().await?;
///
/// let ledger = Ledger::resume(store, "epoch", &checkpoint).await?;
/// assert_eq!(ledger.claim(9).await?, [0, 3, 4]);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Ledger {
    store: Arc<dyn Store>,
    name: String,
    run: String,
    start: Arc<Checkpoint>,
    /// The unfinished items at the start, each range with the number of such items before it.
    to_do: Arc<[(u64, Range<u64>)]>,
}

fn run_key(name: &str) -> String {
    format!("{}run", stem("ledger", name))
}

impl Ledger {
    /// Starts a run in which none of `items` is finished. Workers of an earlier run are refused from
    /// now on, as [`Superseded`](ErrorKind::Superseded).
    pub async fn start(store: Arc<dyn Store>, name: &str, items: u64) -> Result<Self> {
        let finished = RangeSet::new();
        Self::resume(store, name, &Checkpoint { items, finished }).await
    }

    /// As [`start`](Self::start), but it hands out only what `checkpoint` has not finished. The
    /// checkpoint may come from any store.
    pub async fn resume(
        store: Arc<dyn Store>,
        name: &str,
        checkpoint: &Checkpoint,
    ) -> Result<Self> {
        if checkpoint.items > MOST_ITEMS {
            return Err(invalid(format!("a ledger has at most {MOST_ITEMS} items")));
        }
        let ledger = Self::new(store, name, nonce(), checkpoint.clone());
        let (store, key) = (&*ledger.store, run_key(name));
        let earlier = ledger.within(async {
            let earlier = store.try_get(&key).await?;
            write_long(store, &ledger.key("start"), &to_json(checkpoint)).await?;
            store.set(&key, ledger.run.as_bytes()).await?;
            Ok(earlier)
        });
        if let Some(run) = earlier.await? {
            let run = String::from_utf8_lossy(&run).into_owned();
            let earlier = Self {
                run,
                ..ledger.clone()
            };
            log_untidy(ledger.within(earlier.remove()).await);
        }
        Ok(ledger)
    }

    /// Joins the latest run, and waits for one if there is none. On a store that outlives runs, call
    /// it after the start, such as behind a barrier; or it may join the run before.
    pub async fn join(store: Arc<dyn Store>, name: &str) -> Result<Self> {
        let joining = async {
            let mut tried = None;
            loop {
                let run = store.get(&run_key(name)).await?;
                let id = String::from_utf8_lossy(&run).into_owned();
                let key = format!("{}{id}/start", stem("ledger", name));
                match read_long(&*store, &key).await? {
                    Some(start) => return Ok((id, from_json(&start)?)),
                    None if tried.as_ref() == Some(&run) => return Err(corrupt()),
                    // A newer run has just removed it.
                    None => tried = Some(run),
                }
            }
        };
        let joined = within(&*store, store.info().timeout(), joining).await;
        let (run, start) = joined.map_err(|error| match error.kind() {
            ErrorKind::Timeout => {
                error.with_source(format!("the ledger {name:?} has not been started"))
            }
            _ => error,
        })?;
        Ok(Self::new(store, name, run, start))
    }

    fn new(store: Arc<dyn Store>, name: &str, run: String, start: Checkpoint) -> Self {
        let to_do = start.unfinished().scan(0, |before, range| {
            let position = *before;
            *before += range.end - range.start;
            Some((position, range))
        });
        Self {
            store,
            name: name.to_owned(),
            run,
            to_do: to_do.collect(),
            start: Arc::new(start),
        }
    }

    fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}{}/{name}", stem("ledger", &self.name), self.run)
    }

    async fn within<T>(&self, calls: impl Future<Output = Result<T>>) -> Result<T> {
        within(&*self.store, self.store.info().timeout(), calls).await
    }

    /// Runs `calls`, and then makes sure that the run was still the latest.
    async fn in_this_run<T>(&self, calls: impl Future<Output = Result<T>>) -> Result<T> {
        let checked = async {
            let outcome = calls.await;
            if (self.store.try_get(&run_key(&self.name)).await?).is_none_or(|run| run != self.run) {
                // The calls may have put some of its keys back.
                log_untidy(self.remove().await);
                let message = format!(
                    "the ledger {:?} has been started again; join it anew",
                    self.name
                );
                return Err(Error::new(ErrorKind::Superseded, message));
            }
            outcome
        };
        self.within(checked).await
    }

    /// The number of items, finished or not.
    pub fn items(&self) -> u64 {
        self.start.items
    }

    /// Takes the next items, up to `count` and at most 2²⁰. It gives none once all are handed out.
    ///
    /// If it fails or is dropped, some items may be handed to nobody. They stay unfinished.
    pub async fn claim(&self, count: usize) -> Result<Vec<u64>> {
        if count == 0 {
            return Err(invalid("a claim must be for at least 1 item"));
        }
        let (count, cursor) = (count.min(LARGEST_CLAIM), self.key("cursor"));
        let end = self
            .in_this_run(self.store.add(&cursor, count as i64))
            .await?;
        let first = u64::try_from(end.saturating_sub(count as i64)).map_err(|_| corrupt())?;
        let index = self
            .to_do
            .partition_point(|(position, _)| *position <= first);
        let items = self.to_do[index.saturating_sub(1)..]
            .iter()
            .flat_map(|(position, range)| {
                range.start.saturating_add(first.saturating_sub(*position))..range.end
            });
        Ok(items.take(count).collect())
    }

    /// Records items as finished, all or none. Doing so twice does no harm.
    pub async fn finish(&self, items: &[u64]) -> Result<()> {
        if let Some(item) = items.iter().find(|item| **item >= self.items()) {
            return Err(invalid(format!(
                "item {item} is not among the ledger's {}",
                self.items()
            )));
        }
        let finished = to_json(&Ranges::from_iter(items.iter().copied()));
        let logging = async {
            let entry = self.store.add(&self.key("entries"), 1).await?;
            self.store.set(&self.key(entry), &finished).await?;
            if entry % ENTRIES_PER_FOLD == 0 {
                log_untidy(self.fold().await);
            }
            Ok(())
        };
        self.in_this_run(logging).await
    }

    /// The progress so far. It has every [`finish`](Self::finish) that returned before this call, and
    /// workers need not pause for it.
    pub async fn checkpoint(&self) -> Result<Checkpoint> {
        let mut checkpoint = Checkpoint::clone(&self.start);
        checkpoint
            .finished
            .extend(self.in_this_run(self.fold()).await?.finished.0);
        Ok(checkpoint)
    }

    /// The summary as it is stored, and the entries that are not in it.
    async fn unfolded(&self) -> Result<(store_core::Bytes, Vec<u64>)> {
        let entries: u64 = read_json(&*self.store, &self.key("entries"))
            .await?
            .unwrap_or(0);
        let stored = self
            .store
            .try_get(&self.key("summary"))
            .await?
            .unwrap_or_default();
        let all = 1..entries.saturating_add(1);
        let unfolded = Vec::from_iter(Summary::parse(&stored)?.folded.0.gaps(&all).flatten());
        Ok((stored, unfolded))
    }

    async fn fold(&self) -> Result<Summary> {
        let (store, key) = (&*self.store, self.key("summary"));
        let (mut stored, unfolded) = self.unfolded().await?;
        let reads = unfolded.iter().map(|&entry| async move {
            let finished: Option<Ranges> = read_json(store, &self.key(entry)).await?;
            Ok(finished.map(|finished| (entry, finished)))
        });
        let found = Vec::from_iter(each(reads.collect()).await?.into_iter().flatten());
        // An entry that was gone is in a newer summary, which this comparison would bring.
        loop {
            let mut summary = Summary::parse(&stored)?;
            for (entry, finished) in &found {
                summary.folded.0.insert(*entry..entry + 1);
                summary.finished.0.extend(finished.0.iter().cloned());
            }
            let merged = to_json(&summary);
            stored = store
                .compare_set(&key, &stored, &merged)
                .await?
                .unwrap_or_default();
            if stored == merged {
                tidy(
                    store,
                    &Vec::from_iter(found.iter().map(|(entry, _)| self.key(entry))),
                )
                .await;
                return Ok(summary);
            }
        }
    }

    async fn remove(&self) -> Result<()> {
        if self.store.as_key_deletion().is_some() {
            let entries = self
                .unfolded()
                .await?
                .1
                .into_iter()
                .map(|entry| self.key(entry));
            let others = ["cursor", "entries", "summary"].map(|name| self.key(name));
            tidy(&*self.store, &Vec::from_iter(entries.chain(others))).await;
            tidy_long(&*self.store, &[self.key("start")]).await;
        }
        Ok(())
    }
}

impl Summary {
    fn parse(stored: &[u8]) -> Result<Self> {
        match stored {
            [] => Ok(Self::default()),
            json => from_json(json),
        }
    }
}
