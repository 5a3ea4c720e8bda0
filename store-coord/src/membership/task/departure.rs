//! Tells the others that this member goes.

use store_core::Result;
use tokio::time::sleep;

use crate::liveness::look_interval;
use crate::membership::log::Says;
use crate::membership::record::Outcome;
use crate::membership::state::Departure;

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
