//! One run of a ledger: how it is started and found, and what all its handles share.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{borrowed, nonce};
use store_core::{Error, ErrorKind, Result, Store, StoreExt};

use super::checkpoint::Checkpoint;
use super::finishes::Finishes;
use super::holdings::Holdings;
use super::keys::{RunKeys, latest_run_key};
use super::recovery::Recovery;
use super::sequence::Sequence;
use crate::chunked::{self, Written};
use crate::deadlines::{within, writing_within};
use crate::encoding::{from_json, to_json};
use crate::errors::{corrupt, invalid};
use crate::keys::{log_cleanup_error, remove, remove_all_under};
use crate::parts::{Record, check_ttl};

/// Keeps the cursor far from overflow.
const MOST_ITEMS: u64 = 1 << 62;
/// The ttl is part of a run's id, so that nobody spends a request on finding that there is none.
const TTL_MARK: &str = "-ttl-ns-";

#[derive(Debug)]
pub(super) struct Run {
    pub(super) store: Arc<dyn Store>,
    pub(super) name: String,
    id: String,
    pub(super) keys: RunKeys,
    pub(super) start: Checkpoint,
    /// The unfinished items at the start.
    pub(super) to_do: Sequence,
}

fn ttl_of(id: &str) -> Option<Duration> {
    let nanoseconds = id.split_once(TTL_MARK)?.1.parse().ok()?;
    Some(Duration::from_nanos(nanoseconds))
}

fn holdings_of(store: &Arc<dyn Store>, name: &str, id: &str) -> Option<Holdings> {
    let ttl = ttl_of(id)?;
    Some(Holdings::new(
        Arc::clone(store),
        RunKeys::new(name, id),
        ttl,
    ))
}

/// Deletes a run that has been replaced. Its workers delete what they write from then on.
async fn remove_run(store: &Arc<dyn Store>, name: &str, id: &str) -> Result<()> {
    let (keys, holdings) = (RunKeys::new(name, id), holdings_of(store, name, id));
    let store = &**store;
    // The counters are read first, since a late worker deletes them once the start is gone.
    let entries = Finishes::new(store, &keys).stored_entries().await?;
    let workers = match &holdings {
        Some(holdings) => Some((holdings, holdings.workers().await?)),
        None => None,
    };
    chunked::remove(store, [keys.start()].into_iter()).await?;
    let key_by_key = async {
        if let Some((holdings, batches)) = workers {
            for workers in batches {
                log_cleanup_error(holdings.remove(&borrowed(&workers)).await);
            }
        }
        remove(store, &keys.common(holdings.is_some())).await?;
        keys.finishes().remove_entries(store, entries).await
    };
    remove_all_under(store, keys.prefix(), key_by_key).await
}

impl Run {
    /// Replaces the latest run, and deletes that.
    pub(super) async fn start(
        store: Arc<dyn Store>,
        name: &str,
        checkpoint: &Checkpoint,
        ttl: Option<Duration>,
    ) -> Result<Self> {
        if checkpoint.items > MOST_ITEMS {
            return Err(invalid(format!("a ledger has at most {MOST_ITEMS} items")));
        }
        let mut id = nonce();
        if let Some(ttl) = ttl {
            check_ttl(&*store, ttl)?;
            id = format!("{id}{TTL_MARK}{}", ttl.as_nanos());
        }
        let run = Self::new(store, name, id, checkpoint.clone());
        let (store, key) = (&*run.store, latest_run_key(name));
        let timeout = store.info().timeout();
        let replacing = async {
            let mut earlier = store.try_get(&key).await?.unwrap_or_default();
            chunked::write(store, &run.keys.start(), &to_json(checkpoint)).await?;
            // The swap compares, so that of several starts at once each removes the run that it replaced.
            loop {
                let latest = store.compare_set(&key, &earlier, run.id.as_bytes());
                match latest.await?.unwrap_or_default() {
                    latest if latest == run.id => return Ok(earlier),
                    latest => earlier = latest,
                }
            }
        };
        let earlier = writing_within(store, timeout, replacing).await?;
        if !earlier.is_empty() && store.as_key_deletion().is_some() {
            let earlier = String::from_utf8_lossy(&earlier);
            let removing = remove_run(&run.store, name, &earlier);
            log_cleanup_error(within(store, timeout, removing).await);
        }
        Ok(run)
    }

    pub(super) async fn join(store: Arc<dyn Store>, name: &str) -> Result<Self> {
        let joining = async {
            let mut tried = None;
            loop {
                let run = store.get(&latest_run_key(name)).await?;
                let id = String::from_utf8_lossy(&run).into_owned();
                let key = RunKeys::new(name, &id).start();
                match chunked::read(&*store, &key).await? {
                    Some(start) => return Ok((id, from_json(&start)?)),
                    None if tried.as_ref() == Some(&run) => return Err(corrupt()),
                    // A newer run has just removed it.
                    None => tried = Some(run),
                }
            }
        };
        let joined = within(&*store, store.info().timeout(), joining).await;
        let (id, start) = joined.map_err(|error| match error.kind() {
            ErrorKind::Timeout => {
                error.with_source(format!("the ledger {name:?} has not been started"))
            }
            _ => error,
        })?;
        ttl_of(&id).map_or(Ok(()), |ttl| check_ttl(&*store, ttl))?;
        Ok(Self::new(store, name, id, start))
    }

    fn new(store: Arc<dyn Store>, name: &str, id: String, start: Checkpoint) -> Self {
        Self {
            store,
            name: name.to_owned(),
            keys: RunKeys::new(name, &id),
            id,
            to_do: Sequence::new(0, start.unfinished()),
            start,
        }
    }

    pub(super) fn finishes(&self) -> Finishes<'_> {
        Finishes::new(&*self.store, &self.keys)
    }

    pub(super) async fn recovery(&self) -> Result<Record<Recovery>> {
        Record::read_or_default(&*self.store, &self.keys.recovery()).await
    }

    /// Only a run with a ttl has holdings.
    pub(super) fn holdings(&self) -> Option<Holdings> {
        holdings_of(&self.store, &self.name, &self.id)
    }

    /// Advances the cursor, and gives the positions that it passed.
    pub(super) async fn advance(&self, count: usize) -> Result<Range<u64>> {
        let end = self.store.add(&self.keys.cursor(), count as i64).await?;
        let first = u64::try_from(end.saturating_sub(count as i64)).map_err(|_| corrupt())?;
        Ok(first..end.unsigned_abs())
    }

    pub(super) async fn checkpoint(&self) -> Result<Checkpoint> {
        let finished = self.finishes().items().await?;
        let mut checkpoint = self.start.clone();
        checkpoint.finished.extend(finished);
        Ok(checkpoint)
    }

    /// Gives the `outcome` of some calls if the run is still the latest after them.
    pub(super) async fn if_latest<T>(&self, outcome: Result<T>, written: Written) -> Result<T> {
        let latest = match self.store.try_get(&latest_run_key(&self.name)).await {
            Ok(latest) => latest,
            Err(error) => return outcome.and(Err(error)),
        };
        if latest.is_some_and(|id| id == self.id) {
            return outcome;
        }
        log_cleanup_error(self.remove_late(written).await);
        let message = format!(
            "the ledger {:?} has been started again; join it anew",
            self.name
        );
        let error = Error::new(ErrorKind::Superseded, message);
        Err(match outcome {
            Err(cause) if cause.outcome_unknown() => error.with_unknown_outcome(),
            _ => error,
        })
    }

    /// Deletes what a late worker may have put back. Until the start is gone, [`remove_run`] needs the counters.
    async fn remove_late(&self, mut written: Written) -> Result<()> {
        let store = &*self.store;
        written.remove(store).await?;
        if !store.check(&[&self.keys.start()]).await? {
            remove(store, &self.keys.common(ttl_of(&self.id).is_some())).await?;
        }
        Ok(())
    }

    /// As [`if_latest`](Self::if_latest), for calls that add no entry to the log.
    pub(super) async fn checked<T>(&self, calls: impl Future<Output = Result<T>>) -> Result<T> {
        self.if_latest(calls.await, Written::default()).await
    }
}
