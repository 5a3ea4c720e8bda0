//! Reads the record, restores it if the store has lost it, and takes in what it says.

use std::sync::Arc;
use std::time::Duration;

use store_core::text::escaped;
use store_core::{Error, ErrorKind, PrefixStore, Result};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::keys::{log_cleanup_error, read_json};
use crate::membership::fence::GenerationFence;
use crate::membership::record::{Formed, Outcome, Record, Seat, Stored, Terms};
use crate::membership::state::Place;
use crate::membership::tidying::delete_under;

use super::state::Task;

impl Task {
    pub(super) async fn read_record(&self) -> Result<Stored> {
        let found = self.store().try_get(&self.keys.record).await?;
        self.restored_if_older(found.map(Stored::parse).transpose()?)
            .await
    }

    pub(super) async fn restored_if_older(&self, mut found: Option<Stored>) -> Result<Stored> {
        loop {
            let next = match (&found, &self.known) {
                (Some(found), Some(known)) if !found.record.gives_way_to(&known.record) => {
                    return Ok(found.clone());
                }
                (Some(found), None) => return Ok(found.clone()),
                (_, Some(known)) => Record {
                    restored: known.record.restored + 1,
                    ..known.record.clone()
                },
                (None, None) => Record {
                    watcher: Some(self.id.clone()),
                    ..Record::new(0, self.settings.terms())
                },
            };
            let expected = found.map(|found| found.bytes).unwrap_or_default();
            found = Some(Stored::replace(self.store(), &self.keys, &expected, next).await?);
        }
    }

    /// Gives the record once this member can take part in it. That may be another run's, dead or alive.
    pub(super) async fn enter(&mut self, mut stored: Stored) -> Result<Option<Stored>> {
        let terms = self.settings.terms();
        let is_repeatable = self
            .settings
            .job
            .as_ref()
            .is_some_and(|job| job.is_repeatable);
        loop {
            let record = &stored.record;
            stored = match &record.outcome {
                Some(Outcome::Succeeded) if !is_repeatable => {
                    self.shared
                        .view
                        .send_modify(|view| view.outcome = Some(Outcome::Succeeded));
                    return Err(Error::new(
                        ErrorKind::Closed,
                        "the job has succeeded before",
                    ));
                }
                Some(_) => {
                    let again = Record {
                        origin: record.origin.clone(),
                        is_young: false,
                        restored: record.restored,
                        ..Record::new(record.run.saturating_add(1), terms)
                    };
                    log_cleanup_error(delete_under(self.store(), &self.keys.run(record.run)).await);
                    Stored::replace(self.store(), &self.keys, &stored.bytes, again).await?
                }
                None if record.terms == terms => return Ok(Some(stored)),
                None => {
                    let ttl = Duration::from_millis(record.terms.ttl_ms).max(self.settings.ttl);
                    let watcher = Vec::from_iter(record.watcher.as_deref());
                    let mut liveness = self.liveness.clone();
                    liveness.ttl = ttl;
                    let look = liveness
                        .look((&watcher).iter().map(|id| id.to_string()).collect())
                        .await?;
                    self.observer.observe(look, liveness.ttl);
                    // By then a living member would have replaced a dead watcher.
                    if !self.observer.was_in_touch(ttl / 2) {
                        return Ok(None);
                    }
                    if !watcher
                        .iter()
                        .all(|watcher| self.observer.is_silent(watcher))
                    {
                        return Err(self.disagreement(record.terms));
                    }
                    let replace = |record: &mut Record| {
                        record.end("a run with other settings took its place".into(), []);
                        record.terms = terms;
                    };
                    stored.change(self.store(), &self.keys, replace).await?
                }
            };
        }
    }

    fn disagreement(&self, others: Terms) -> Error {
        let own = self.settings.terms();
        let shown = |Terms {
                         min,
                         max,
                         ttl_ms,
                         has_leases,
                     }| match (own.has_leases == others.has_leases, has_leases)
        {
            (true, _) => format!(
                "sizes {min} to {max} and a ttl of {:?}",
                Duration::from_millis(ttl_ms)
            ),
            (false, true) => "a URL with leases".into(),
            (false, false) => "a URL without leases".into(),
        };
        let (name, own, others) = (&self.settings.name, shown(own), shown(others));
        let message = format!(
            "the members of {name:?} disagree: this one has {own}, and others have {others}"
        );
        Error::new(ErrorKind::Disagreement, message).with_store(self.store().info().url())
    }

    /// Brings this member's own state up to the record.
    pub(super) async fn adopt(&mut self, stored: &Stored) -> Result<()> {
        let (record, before) = (
            &stored.record,
            self.known.as_ref().map(|known| known.record.clone()),
        );
        if before
            .as_ref()
            .is_some_and(|before| before.origin == record.origin && before.run != record.run)
        {
            return Err(Error::new(
                ErrorKind::Closed,
                "the job has failed, and was started again",
            ));
        }
        self.known = Some(stored.clone());
        if let (Some(before), Some(ending), None) = (&before, &record.ending, &record.outcome)
            && self.settings.is_job()
            && before.ending != record.ending
        {
            let cause = escaped(&ending.cause);
            tracing::warn!("attempt {} of the job has ended: {cause}", ending.number);
        }
        if before.as_ref().is_some_and(|before| {
            (&before.origin, before.restored) != (&record.origin, record.restored)
        }) {
            self.last_loss = Some(Instant::now());
            self.seat
                .iter_mut()
                .for_each(|(_, is_stored)| *is_stored = false);
        }
        let running = record
            .running()
            .map(|formed| (formed, record.list_keys(&self.keys, formed)));
        if let Some(place) = self
            .place
            .as_ref()
            .filter(|place| running.as_ref().is_none_or(|(_, list)| *list != place.list))
        {
            let is_other_origin = before
                .as_ref()
                .is_some_and(|before| before.origin != record.origin);
            let number = place.number;
            let cause = match is_other_origin {
                true => Error::new(
                    ErrorKind::Aborted,
                    format!(
                        "generation {number} has ended because the store lost its data, and another list took its place"
                    ),
                ),
                false => record.cause_of(number),
            };
            if is_other_origin && place.is_live() {
                tracing::warn!("{cause}");
            }
            place.end(&cause);
        }
        match &record.outcome {
            Some(Outcome::Succeeded) => {
                return Err(Error::new(ErrorKind::Closed, "the job has succeeded"));
            }
            Some(Outcome::Failed(cause)) => {
                return Err(Error::new(
                    ErrorKind::Closed,
                    format!("the job has failed: {cause}"),
                ));
            }
            None if record.terms != self.settings.terms() => {
                return Err(self.disagreement(record.terms));
            }
            None => {}
        }
        if let Some(before) = before.filter(|before| before.number() + 2 < record.number()) {
            // It was away, and may have written where the watcher had already deleted.
            for number in [before.number(), before.number() + 1] {
                log_cleanup_error(
                    delete_under(self.store(), &self.keys.generation(before.run, number)).await,
                );
            }
        }
        if let Some((formed, list)) = running.filter(|(formed, _)| formed.list != self.examined) {
            if let Some(rank) = read_json(self.store(), &list.rank_of(&self.id)).await? {
                self.place = Some(self.new_place(record, formed, rank));
                let seat = Seat {
                    member: self.id.clone(),
                    label: self.settings.label.clone(),
                    note: Default::default(),
                };
                self.seat = Some((seat, true));
            }
            self.examined.clone_from(&formed.list);
        }
        if let Some(place) = &self.place
            && (self.swept + 1..record.number()).contains(&place.number)
        {
            // The others have gone on without it, and may have deleted before its last writes arrived.
            log_cleanup_error(delete_under(self.store(), &place.list.0).await);
            self.swept = place.number;
        }
        Ok(())
    }

    fn new_place(&self, record: &Record, formed: &Formed, rank: u32) -> Arc<Place> {
        let (base, list) = (&self.liveness.store, record.list_keys(&self.keys, formed));
        Arc::new_cyclic(|place| {
            let fence = GenerationFence {
                place: place.clone(),
                shared: Arc::downgrade(&self.shared),
                base: Arc::clone(base),
                keys: self.keys.clone(),
                record: record.clone(),
                formed: formed.clone(),
                validity: self.settings.record_validity(),
                confirmed: watch::Sender::new(None),
            };
            let store = PrefixStore::new(&list.store(), Arc::clone(base));
            Place {
                number: formed.number,
                rank,
                size: formed.size,
                list,
                base: Arc::clone(base),
                store: Arc::new(store.with_fence(Arc::new(fence))),
                ended: watch::Sender::new(None),
            }
        })
    }
}
