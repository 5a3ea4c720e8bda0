//! The public handle, and the options of a run.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use rangemap::RangeSet;
use store_core::{Result, Store};

use super::checkpoint::Checkpoint;
use super::claims::Claims;
use super::run::Run;
use super::worker::Worker;
use crate::chunked::Written;
use crate::deadlines::{within, writing_within};
use crate::errors::invalid;
use crate::ranges::Ranges;

const LARGEST_CLAIM: usize = 1 << 20;

/// Hands out the indices `0..n` to any number of workers, who finish them in any order.
///
/// One process [`start`](Self::start)s or [`resume`](Self::resume)s it, and then the others
/// [`join`](Self::join). Within a run each item is handed out at most once, and those that are never
/// finished come again after a resume. In a run [with a ttl](Self::options), they come again at its end.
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
    run: Arc<Run>,
    worker: Option<Arc<Worker>>,
    claims: Arc<Claims>,
}

/// How a run of a [`Ledger`] works. Workers that join it take its options from the store.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LedgerOptions {
    ttl: Option<Duration>,
}

impl LedgerOptions {
    /// The items of a worker that is silent for this long go to the others. It may only be slow, so **an
    /// item can be worked on twice**.
    ///
    /// A handle and its clones are one worker. From its first claim on, it has a task on that runtime.
    pub fn with_ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// As [`Ledger::start`].
    pub async fn start(self, store: Arc<dyn Store>, name: &str, items: u64) -> Result<Ledger> {
        let finished = RangeSet::new();
        (self.resume(store, name, &Checkpoint { items, finished })).await
    }

    /// As [`Ledger::resume`]. A checkpoint does not remember the options of its run.
    pub async fn resume(
        self,
        store: Arc<dyn Store>,
        name: &str,
        checkpoint: &Checkpoint,
    ) -> Result<Ledger> {
        let run = Run::start(store, name, checkpoint, self.ttl).await?;
        Ok(Ledger::new(run))
    }
}

impl Ledger {
    /// For a start or a resume with options. With a ttl, the run survives its workers:
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use store_coord::Ledger;
    /// # #[tokio::main] async fn main() -> store_core::Result<()> {
    /// # let store = std::sync::Arc::new(store_hash::HashStore::new());
    /// let options = Ledger::options().with_ttl(Duration::from_secs(10));
    /// let ledger = options.start(store.clone(), "epoch", 3).await?;
    /// let other = Ledger::join(store, "epoch").await?;
    /// assert_eq!(other.claim(2).await?, [0, 1]);
    /// drop(other);
    ///
    /// for expected in [&[2][..], &[0, 1], &[]] {
    ///     let items = ledger.claim(9).await?;
    ///     assert_eq!(items, expected);
    ///     ledger.finish(&items).await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn options() -> LedgerOptions {
        LedgerOptions::default()
    }

    /// Starts a run in which none of `items` is finished. Workers of an earlier run are refused from
    /// now on, as [`Superseded`](store_core::ErrorKind::Superseded).
    pub async fn start(store: Arc<dyn Store>, name: &str, items: u64) -> Result<Self> {
        Self::options().start(store, name, items).await
    }

    /// As [`start`](Self::start), but it hands out only what `checkpoint` has not finished. The
    /// checkpoint may come from any store.
    pub async fn resume(
        store: Arc<dyn Store>,
        name: &str,
        checkpoint: &Checkpoint,
    ) -> Result<Self> {
        Self::options().resume(store, name, checkpoint).await
    }

    /// Joins the latest run, and waits for one if there is none. On a store that outlives runs, call
    /// it after the start, such as behind a barrier; or it may join the run before.
    pub async fn join(store: Arc<dyn Store>, name: &str) -> Result<Self> {
        Run::join(store, name).await.map(Self::new)
    }

    fn new(run: Run) -> Self {
        let run = Arc::new(run);
        let worker = Worker::of(&run).map(Arc::new);
        Self {
            run,
            worker,
            claims: Arc::default(),
        }
    }

    /// The number of items, finished or not.
    pub fn items(&self) -> u64 {
        self.run.start.items
    }

    /// Takes the next items, up to `count` and at most 2²⁰.
    ///
    /// Without a ttl, it gives none once all are handed out. If it fails or is dropped, the next claim of
    /// this handle or a clone gets its items, unless the store's answer was lost. Then they stay unfinished.
    ///
    /// With a ttl, it gives none only once all are finished, and loses none if it fails or is dropped. It
    /// waits for other workers with no deadline. But if this worker holds unfinished items itself, the wait
    /// fails after the store's timeout, and says so.
    pub async fn claim(&self, count: usize) -> Result<Vec<u64>> {
        if count == 0 {
            return Err(invalid("a claim must be for at least 1 item"));
        }
        let (run, store, count) = (&self.run, &*self.run.store, count.min(LARGEST_CLAIM));
        if let Some(worker) = &self.worker {
            return worker.claim(count).await;
        }
        writing_within(store, store.info().timeout(), self.claims.claim(run, count)).await
    }

    fn check_items(&self, ranges: Vec<RangeInclusive<u64>>) -> Result<Ranges> {
        if let Some(range) = ranges.iter().find(|range| *range.end() >= self.items()) {
            return Err(invalid(format!(
                "item {} is not among the ledger's {}",
                self.items().max(*range.start()),
                self.items()
            )));
        }
        let pairs = ranges
            .into_iter()
            .map(|range| (*range.start(), range.end() + 1));
        Ok(Vec::from_iter(pairs).into())
    }

    /// Records items as finished, all or none. Doing so twice does no harm.
    pub async fn finish(&self, items: &[u64]) -> Result<()> {
        let ranges = items.iter().map(|&item| item..=item);
        self.finish_ranges(ranges.collect()).await
    }

    /// As [`finish`](Self::finish), for ranges of items. A range costs the same at any length, and ranges
    /// may overlap. If one ends past the last item, the call fails and records nothing.
    pub async fn finish_ranges(&self, ranges: Vec<RangeInclusive<u64>>) -> Result<()> {
        let (store, finished) = (&*self.run.store, self.check_items(ranges)?);
        let holder = (self.worker.as_ref()).map(|worker| (worker, finished.clone()));
        let logging = async {
            let mut written = Written::default();
            let logged = self.run.finishes().append(finished, &mut written).await;
            self.run.if_latest(logged, written).await
        };
        writing_within(store, store.info().timeout(), logging).await?;
        if let Some((worker, finished)) = holder {
            worker.forget(&finished.0);
        }
        Ok(())
    }

    /// Gives unfinished items back, to be handed out again. It needs a run with a ttl, and ignores items
    /// that this worker does not hold.
    pub async fn release(&self, items: &[u64]) -> Result<()> {
        let ranges = items.iter().map(|&item| item..=item);
        self.release_ranges(ranges.collect()).await
    }

    /// As [`release`](Self::release), for ranges of items. A range costs the same at any length, and ranges
    /// may overlap. If one ends past the last item, the call fails and gives nothing back.
    pub async fn release_ranges(&self, ranges: Vec<RangeInclusive<u64>>) -> Result<()> {
        let no_ttl = || invalid("only a ledger that was started with a ttl takes items back");
        let worker = self.worker.as_ref().ok_or_else(no_ttl)?;
        worker.release(&self.check_items(ranges)?.0).await
    }

    /// Gives back all that this worker holds, and ends its claims. The store stays open. Dropping the last
    /// clone does the same in the background. Without a ttl, it does nothing.
    pub async fn close(&self) -> Result<()> {
        match &self.worker {
            Some(worker) => worker.close().await,
            None => Ok(()),
        }
    }

    /// The progress so far. It has every [`finish`](Self::finish) that returned before this call, and
    /// workers need not pause for it.
    pub async fn checkpoint(&self) -> Result<Checkpoint> {
        let (run, store) = (&self.run, &*self.run.store);
        within(store, store.info().timeout(), run.checked(run.checkpoint())).await
    }
}
