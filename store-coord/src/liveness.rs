//! Tells living processes from dead ones, on any store, by the observer's own clock.
//!
//! A process holds a lease if the store has them, and otherwise keeps changing a key.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use store_core::{Bytes, Lease, Result, Store};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::errors::invalid;
use crate::keys::{read_present, remove};

const SHORTEST_TTL: Duration = Duration::from_millis(100);
const LONGEST_TTL: Duration = Duration::from_secs(24 * 60 * 60);

/// The signs of life under one prefix. All ids have the same length.
#[derive(Clone)]
pub(crate) struct Liveness {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) prefix: String,
    pub(crate) ttl: Duration,
    own: watch::Sender<OwnSigns>,
}

/// How this process's own signs of life fare.
#[derive(Clone, Copy, Default)]
struct OwnSigns {
    /// From then on, the one that is under way is late.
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
pub(crate) struct Heartbeat(Option<Lease>);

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

/// The longest time between two looks of an [`Observer`].
pub(crate) fn look_interval(ttl: Duration) -> Duration {
    (ttl / 4).min(Duration::from_secs(1))
}

impl Liveness {
    pub(crate) fn new(store: Arc<dyn Store>, prefix: String, ttl: Duration) -> Self {
        Self {
            store,
            prefix,
            ttl,
            own: watch::Sender::default(),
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
            return self
                .store
                .set(&self.name(id), b"0")
                .await
                .map(|()| Heartbeat(None));
        };
        loop {
            match leasing
                .acquire_lease(&self.name(id), b"", self.lease_ttl())
                .await?
            {
                Some(lease) => return Ok(Heartbeat(Some(lease))),
                // By our own earlier lease, which is about to end.
                None => sleep(self.ttl / 20).await,
            }
        }
    }

    /// Goes on through any failure. Dropping it releases the lease.
    pub(crate) async fn keep(&self, id: &str, mut heartbeat: Heartbeat) -> Infallible {
        let mut beats = 0_u64;
        self.own.send_replace(OwnSigns::default());
        loop {
            let slack = match &heartbeat.0 {
                Some(lease) => lease.lost().map(|()| Duration::ZERO).await,
                None => sleep(self.ttl / 4).map(|()| self.ttl / 4).await,
            };
            (self.own).send_modify(|own| own.due = Some(Instant::now() + slack));
            beats += 1;
            while let Err(error) = match heartbeat.0 {
                Some(_) => self.begin(id).await.map(|again| heartbeat = again),
                None => {
                    self.store
                        .set(&self.name(id), beats.to_string().as_bytes())
                        .await
                }
            } {
                tracing::debug!("cannot give a sign of life: {error}");
                sleep(look_interval(self.ttl) / 4).await;
            }
            self.own.send_modify(|own| {
                (own.recovered, own.due) = (own.last_lapse(Instant::now()), None);
            });
        }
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

    /// For each id, the value of its lease or of its key.
    pub(crate) async fn read(&self, ids: &[&str]) -> Result<Vec<Option<Bytes>>> {
        let names = Vec::from_iter(ids.iter().map(|id| self.name(id)));
        let Some(leasing) = self.store.as_leasing() else {
            return read_present(&*self.store, &names).await;
        };
        let leases = match &names[..] {
            [only] => leasing.leases(only).await?,
            _ => leasing.leases(&self.prefix).await?,
        };
        Ok(names.iter().map(|name| leases.get(name).cloned()).collect())
    }
}

/// What was last read of one process.
struct Sign {
    value: Option<Bytes>,
    /// It is silent if a look that begins then, or later, finds the same.
    due: Option<Instant>,
}

/// Finds who has been silent for a whole `ttl`, during which the observer itself was in touch with the store:
/// its reads were answered, and its own signs of life got through.
#[derive(Default)]
pub(crate) struct Observer {
    signs: HashMap<String, Sign>,
    last_look: Option<Look>,
}

#[derive(Clone, Copy)]
struct Look {
    began: Instant,
    ended: Instant,
    /// From then on, it has been in touch for long enough to judge.
    may_judge: Instant,
}

impl Observer {
    /// Call it at least every [`look_interval`]. It forgets those that are not among `ids`.
    pub(crate) async fn look(&mut self, liveness: &Liveness, ids: &[&str]) -> Result<()> {
        let (began, ttl) = (Instant::now(), liveness.ttl);
        let values = liveness.read(ids).await?;
        let (ended, has_leases) = (Instant::now(), liveness.store.as_leasing().is_some());
        // Whatever kept us away for longer may have kept the others away too.
        let unbroken = self
            .last_look
            .filter(|last| ended - last.ended <= look_interval(ttl) + ttl / 4);
        let may_judge = unbroken.map_or(ended + ttl, |last| last.may_judge);
        // Likewise whatever held up our own signs of life, such as a store that reads and does not write.
        let lapse = liveness.own.borrow().last_lapse(ended);
        let may_judge = lapse.map_or(may_judge, |lapse| may_judge.max(lapse + ttl));
        self.last_look = Some(Look {
            began,
            ended,
            may_judge,
        });
        let mut before = std::mem::take(&mut self.signs);
        for (id, value) in ids.iter().zip(values) {
            let sign = match before.remove(*id) {
                Some(sign) if sign.value == value => sign,
                // A key that is deleted is no sign of life.
                Some(sign) if value.is_none() && !has_leases => Sign { value, ..sign },
                _ if has_leases => Sign {
                    due: value.is_none().then(|| ended + ttl / 3),
                    value,
                },
                _ => Sign {
                    due: Some(ended + ttl),
                    value,
                },
            };
            self.signs.insert((*id).to_owned(), sign);
        }
        Ok(())
    }

    pub(crate) fn is_silent(&self, id: &str) -> bool {
        let due = self.signs.get(id).and_then(|sign| sign.due);
        due.zip(self.last_look)
            .is_some_and(|(due, look)| look.began >= due.max(look.may_judge))
    }

    /// Whether it has been in touch for a whole `ttl`, and then `longer`.
    pub(crate) fn was_in_touch(&self, longer: Duration) -> bool {
        self.last_look
            .is_some_and(|look| look.began >= look.may_judge + longer)
    }

    pub(crate) fn is_look_due(&self, interval: Duration) -> bool {
        self.next_look(interval) <= Instant::now()
    }

    /// When to look again: after `interval`, or when somebody's time runs out.
    pub(crate) fn next_look(&self, interval: Duration) -> Instant {
        let Some(look) = self.last_look else {
            return Instant::now();
        };
        let dues = self
            .signs
            .values()
            .filter_map(|sign| Some(sign.due?.max(look.may_judge)));
        // Not at once, or many that run out one after another would cost a look each.
        let soonest = dues
            .filter(|due| *due > look.began)
            .fold(look.ended + interval, Instant::min);
        soonest.max(look.ended + interval / 8)
    }
}
