//! Tells the others that this member goes.

use store_core::Result;
use tokio::time::sleep;

use crate::membership::log::Says;
use crate::membership::record::Outcome;
use crate::membership::state::{Departure, has_left};
use crate::membership::tidying::delete_under;
use crate::parts::look_interval;

use super::state::{Task, may_pass};

impl Task {
    pub(super) async fn depart(&mut self, departure: Departure) -> Result<()> {
        while self.known.is_some() {
            match self.try_to_depart(&departure).await {
                Ok(true) => break,
                Ok(false) => {}
                Err(error) if may_pass(&error) => sleep(look_interval(self.settings.ttl) / 4).await,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// For after its departure. No later generation may come to delete this one's store.
    pub(super) async fn delete_store_if_last(&self) -> Result<()> {
        let (Some(place), Some(known), store) = (&self.place, &self.known, self.store()) else {
            return Ok(());
        };
        // A job's keys go when it is closed.
        if self.settings.is_job()
            || place.number != known.record.number()
            || store.as_prefix_deletion().is_none()
        {
            return Ok(());
        }
        place.end(&has_left());
        let is_lost = known.record.has_lost(place.rank);
        let left = store.add(&place.list.left(), (!is_lost).into()).await?;
        // Again, so that of one who leaves and one who is lost meanwhile, either sees the other.
        let record = self.read_record().await?.record;
        if record.number() != place.number {
            return delete_under(store, &place.list.0).await;
        }
        if left.unsigned_abs() + record.lost() < place.size.into() {
            return Ok(());
        }
        if record.lost() > u64::from(is_lost) {
            sleep(self.settings.record_validity()).await;
        }
        delete_under(store, &format!("{}/", place.list.store())).await
    }

    /// Says whether it is done.
    async fn try_to_depart(&mut self, departure: &Departure) -> Result<bool> {
        let (stored, seen) = (
            self.read_record().await?,
            self.place.as_ref().map(|place| place.number),
        );
        // The job has ended, or is no longer this one.
        if self
            .adopt(&stored)
            .await
            .is_err_and(|error| !may_pass(&error))
        {
            return Ok(true);
        }
        let place = self
            .place
            .clone()
            .filter(|place| place.number == stored.record.number());
        let (says, deed) = match departure {
            Departure::Leave if place.as_ref().map(|place| place.number) == seen => {
                (Says::Finished, None)
            }
            Departure::Leave => (Says::Withdrawn, Some("left before it began")),
            Departure::Quit(deed) | Departure::Fail(deed) => (Says::Withdrawn, Some(&**deed)),
        };
        let mut next = stored.record.clone();
        let place = place.filter(|place| !next.has_lost(place.rank));
        if let Some(deed) = deed {
            let name = place
                .as_ref()
                .map_or_else(|| self.settings.label.clone(), |place| self.own_name(place));
            let cause = format!("{name} {deed}");
            // Neither a spare nor one that was written off speaks for the job.
            let is_part_of_it =
                place.is_some() || (self.place.is_none() && next.running().is_none());
            place
                .iter()
                .for_each(|place| next.lose(cause.clone(), [place.rank]));
            if matches!(departure, Departure::Fail(_)) && is_part_of_it {
                next.close(Outcome::Failed(cause));
            }
        }
        next.watcher.take_if(|watcher| *watcher == self.id);
        if next != stored.record {
            stored
                .change(self.store(), &self.keys, |record| *record = next)
                .await?;
            return Ok(false);
        }
        // Last, or the watcher might end the generation with a vaguer cause.
        if next.outcome.is_none() {
            self.say(&next, says).await?;
        }
        Ok(true)
    }
}
