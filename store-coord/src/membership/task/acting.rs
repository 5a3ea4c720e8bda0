//! What a member writes, given the record and what its application has asked for.

use store_core::Result;

use crate::encoding::to_json;
use crate::keys::{log_cleanup_error, read_json};
use crate::membership::log::{self, Answer, Entry, Says};
use crate::membership::record::{Record, Stored, named};
use crate::membership::settings::Settings;
use crate::membership::state::{Place, Requests};
use crate::membership::watcher::{Duty, Watcher};
use crate::parts::look_interval;

use super::state::Task;

impl Task {
    fn live_place(&self) -> Option<&Place> {
        self.place.as_deref().filter(|place| place.is_live())
    }

    pub(super) fn own_name(&self, place: &Place) -> String {
        named(self.settings.noun(), &[(place.rank, &self.settings.label)])
    }

    /// Gives the record afterwards, if it tried to change it.
    pub(super) async fn act(
        &mut self,
        asked: &Requests,
        stored: &Stored,
    ) -> Result<Option<Stored>> {
        let record = &stored.record;
        if let Some(place) = self.live_place() {
            let aborted = asked
                .abort
                .as_ref()
                .filter(|(number, _)| *number == place.number);
            let again = (asked.join_after >= Some(place.number)).then(|| "joined again".to_owned());
            if let Some(deed) = aborted
                .map(|(_, reason)| format!("aborted it: {reason}"))
                .or(again)
            {
                let cause = format!("{} {deed}", self.own_name(place));
                return stored
                    .change(self.store(), &self.keys, |record| record.end(cause, []))
                    .await
                    .map(Some);
            }
        }
        self.keep_seat(asked, record).await?;
        let is_joining = self.live_place().is_none() && asked.join_after.is_some();
        if asked.has_finished {
            self.say(record, Says::Finished).await?;
        } else if is_joining {
            let Settings {
                label, fixed_rank, ..
            } = self.settings.clone();
            self.say(
                record,
                Says::Join(Answer {
                    round: record.round.clone(),
                    label,
                    fixed_rank,
                }),
            )
            .await?;
        }
        self.watch(stored).await
    }

    async fn keep_seat(&mut self, asked: &Requests, record: &Record) -> Result<()> {
        let (Some(place), Some((seat, is_stored))) = (&self.place, &mut self.seat) else {
            return Ok(());
        };
        if let Some((_, note)) = asked
            .note
            .as_ref()
            .filter(|(number, note)| *number == place.number && *note != seat.note)
        {
            (seat.note, *is_stored) = (note.clone(), false);
        }
        if !*is_stored && place.number == record.number() {
            self.liveness
                .store
                .set(&place.list.seat(place.rank), &to_json(seat))
                .await?;
            *is_stored = true;
        }
        Ok(())
    }

    /// Puts it in the log, unless it is there.
    pub(super) async fn say(&mut self, record: &Record, says: Says) -> Result<()> {
        let (prefix, entry) = (
            record.next_keys(&self.keys),
            Entry {
                member: self.id.clone(),
                says,
            },
        );
        if let Some((key, said)) = &self.entry
            && key.starts_with(&prefix)
            && *said == entry
            && read_json(self.store(), key).await?.as_ref() == Some(&entry)
        {
            return Ok(());
        }
        self.entry = Some((log::append(self.store(), &prefix, &entry).await?, entry));
        Ok(())
    }

    pub(super) async fn watch(&mut self, stored: &Stored) -> Result<Option<Stored>> {
        let watcher = stored.record.watcher.as_deref();
        if watcher == Some(&self.id) {
            let Self {
                id,
                settings,
                keys,
                liveness,
                observer,
                last_loss,
                ..
            } = self;
            let mut duty = Duty {
                id,
                settings,
                keys,
                liveness,
                observer,
                last_loss: *last_loss,
            };
            return self
                .watcher
                .get_or_insert_with(Watcher::new)
                .step(&mut duty, stored)
                .await;
        }
        self.watcher = None;
        if let Some(watcher) = watcher {
            if self.observer.is_look_due(
                look_interval(self.settings.ttl),
                tokio::time::Instant::now().into_std(),
            ) {
                let look = self
                    .liveness
                    .look((&[watcher]).iter().map(|id| id.to_string()).collect())
                    .await?;
                self.observer.observe(look, self.liveness.ttl);
            }
            if !self.observer.is_silent(watcher) {
                return Ok(None);
            }
        }
        let elect = |record: &mut Record| {
            record.watcher = Some(self.id.clone());
            // The answers so far may be those of a run that died with its watcher.
            if record.running().is_none() {
                record.begin_round();
            }
        };
        let after = stored.change(self.store(), &self.keys, elect).await?;
        if after.record.watcher.as_ref() == Some(&self.id) {
            log_cleanup_error(self.liveness.forget(&Vec::from_iter(watcher)).await);
        }
        Ok(Some(after))
    }
}
