//! Gives signs of life, and reads those of others, on any store.
//!
//! A process holds a lease if the store has them, and otherwise keeps changing a key.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use store_core::{Bytes, Lease, Result, Store, StoreExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Look, look_interval};
use crate::errors::invalid;
use crate::keys::remove;

const SHORTEST_TTL: Duration = Duration::from_millis(100);
const LONGEST_TTL: Duration = Duration::from_secs(24 * 60 * 60);

/// The signs of life under one prefix. All ids have the same length.
#[derive(Clone)]
pub(crate) struct Liveness {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) prefix: String,
    pub(crate) ttl: Duration,
    own: watch::Sender<OwnSigns>,
    beats: Arc<AtomicU64>,
}

/// How this process's own signs of life fare.
#[derive(Clone, Copy, Default)]
struct OwnSigns {
    /// From then on, the next one is late.
    due: Option<Instant>,
    /// When the last one that was late got through.
    recovered: Option<Instant>,
}

impl OwnSigns {
    /// The last moment up to `now` at which one was late.
    fn last_lapse(self, now: Instant) -> Option<Instant> {
        (self.due.filter(|due| *due <= now)).map_or(self.recovered, |_| Some(now))
    }
}

/// A sign of life that has been given, and is still to be kept up.
pub(crate) enum Heartbeat {
    Lease(Lease),
    /// A key, whose write was sent at this time.
    Key(Instant),
}

pub(crate) fn check_ttl(store: &dyn Store, ttl: Duration) -> Result<()> {
    let shortest = store.info().limits().min_lease_ttl.unwrap_or(SHORTEST_TTL);
    match (shortest..=LONGEST_TTL).contains(&ttl) {
        true => Ok(()),
        false => Err(invalid(format!(
            "a ttl of {ttl:?} is outside this store's range, from {shortest:?} to a day"
        ))
        .with_store(store.info().url())),
    }
}

impl Liveness {
    pub(crate) fn new(store: Arc<dyn Store>, prefix: String, ttl: Duration) -> Self {
        Self {
            store,
            prefix,
            ttl,
            own: watch::Sender::default(),
            beats: Arc::default(),
        }
    }

    fn name(&self, id: &str) -> String {
        [&self.prefix, id].concat()
    }

    /// The rest of the `ttl` is the time to acquire a lease again that the store has lost.
    pub(crate) fn lease_ttl(&self) -> Duration {
        (self.ttl * 2 / 3).max(self.store.info().limits().min_lease_ttl.unwrap_or_default())
    }

    pub(crate) async fn begin(&self, id: &str) -> Result<Heartbeat> {
        let Some(leasing) = self.store.as_leasing() else {
            return self.beat(id).await;
        };
        loop {
            match leasing
                .acquire_lease(&self.name(id), b"", self.lease_ttl())
                .await?
            {
                Some(lease) => return Ok(Heartbeat::Lease(lease)),
                // By our own earlier lease, which is about to end.
                None => sleep(self.ttl / 20).await,
            }
        }
    }

    async fn beat(&self, id: &str) -> Result<Heartbeat> {
        let (sent, beats) = (Instant::now(), self.beats.fetch_add(1, Ordering::Relaxed));
        let value = beats.to_string();
        self.store.set(&self.name(id), value.as_bytes()).await?;
        Ok(Heartbeat::Key(sent))
    }

    /// Goes on through any failure. Dropping it releases the lease.
    pub(crate) async fn keep(&self, id: &str, mut heartbeat: Heartbeat) -> Infallible {
        loop {
            // The store may have taken a key as soon as it was sent, however late its answer came.
            let due = match heartbeat {
                Heartbeat::Lease(_) => None,
                Heartbeat::Key(sent) => Some(sent + self.ttl / 2),
            };
            self.own.send_modify(|own| {
                (own.recovered, own.due) = (own.last_lapse(Instant::now()), due);
            });
            match &heartbeat {
                Heartbeat::Lease(lease) => {
                    lease.lost().await;
                    self.note_lapse();
                }
                Heartbeat::Key(sent) => sleep_until(*sent + self.ttl / 4).await,
            }
            while let Err(error) = self.begin(id).await.map(|next| heartbeat = next) {
                tracing::debug!("cannot give a sign of life: {error}");
                sleep(look_interval(self.ttl) / 4).await;
            }
        }
    }

    /// This process's sign of life has ended, or is no longer kept up.
    pub(crate) fn note_lapse(&self) {
        self.own.send_modify(|own| own.due = Some(Instant::now()));
    }

    /// Whether this process's sign of life has been late or missing at any time from `moment` on. An observer finds
    /// it silent a third of a `ttl` after that at the soonest.
    pub(crate) fn has_lapsed_since(&self, moment: Instant) -> bool {
        self.own.borrow().last_lapse(Instant::now()) >= Some(moment)
    }

    /// Deletes what these have left in the store.
    pub(crate) async fn forget(&self, ids: &[&str]) -> Result<()> {
        match self.store.as_leasing() {
            Some(_) => Ok(()),
            None => {
                remove(
                    &*self.store,
                    &Vec::from_iter(ids.iter().map(|id| self.name(id))),
                )
                .await
            }
        }
    }

    /// Reads the signs of `ids`, for an [`Observer`](super::Observer).
    pub(crate) async fn look(&self, ids: Vec<String>) -> Result<Look> {
        let began = Instant::now().into_std();
        let values = self.read(&store_core::backend::borrowed(&ids)).await?;
        let ended = Instant::now();
        Ok(Look {
            began,
            ended: ended.into_std(),
            own_lapse: self.own.borrow().last_lapse(ended).map(Instant::into_std),
            are_leases: self.store.as_leasing().is_some(),
            signs: ids.into_iter().zip(values).collect(),
        })
    }

    /// For each id, the value of its lease or of its key.
    pub(crate) async fn read(&self, ids: &[&str]) -> Result<Vec<Option<Bytes>>> {
        let names = Vec::from_iter(ids.iter().map(|id| self.name(id)));
        let Some(leasing) = self.store.as_leasing() else {
            return self.store.try_multi_get(&names).await;
        };
        let leases = match &names[..] {
            [only] => leasing.leases(only).await?,
            _ => leasing.leases(&self.prefix).await?,
        };
        Ok(names.iter().map(|name| leases.get(name).cloned()).collect())
    }
}
