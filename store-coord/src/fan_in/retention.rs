//! Which rounds are kept, and the deletion of the others.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use store_core::{Error, ErrorKind, Result};

use super::handle::{CLOSED, FanIn};
use crate::chunked::{self, Written};
use crate::encoding::to_json;
use crate::keys::remove;
use crate::parts::Record;
use crate::ranges::Ranges;

/// The rounds whose results are kept.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct KeptRounds {
    /// Rounds below this have expired. They stay in `rounds` until their keys are gone.
    pub(super) floor: u64,
    pub(super) rounds: BTreeSet<u64>,
    /// Rounds that have sends, and that the server has not begun. They expire like the others.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) unserved: BTreeSet<u64>,
}

impl FanIn {
    pub(super) async fn kept(&self) -> Result<Record<KeptRounds>> {
        Record::read_or_default(&*self.store, &self.key("kept")).await
    }

    /// The change compares, so that a slow server cannot bring back a round that has expired.
    pub(super) async fn update_kept(
        &self,
        change: impl Fn(&mut KeptRounds),
    ) -> Result<Record<KeptRounds>> {
        Record::change(&*self.store, &self.key("kept"), change).await
    }

    /// Says whether the round of a ticket that has been written is kept, and sees to it that it will be removed.
    pub(super) async fn keep_round_of(&self, round: u64, ticket: u64) -> Result<bool> {
        let is_unknown = |kept: &KeptRounds| {
            round >= kept.floor && !kept.rounds.contains(&round) && !kept.unserved.contains(&round)
        };
        let mut kept = self.kept().await?;
        // Several senders note the round, since the first may die, but too few to crowd the record.
        if is_unknown(&kept) && ticket.is_power_of_two() && self.store.as_key_deletion().is_some() {
            let note = |kept: &mut KeptRounds| {
                if is_unknown(kept) {
                    kept.unserved.insert(round);
                }
            };
            kept = self.update_kept(note).await?;
        }
        Ok(round >= kept.floor)
    }

    pub(super) async fn check_kept(&self, round: u64) -> Result<()> {
        match self.kept().await?.floor {
            floor if round >= floor => Ok(()),
            floor => {
                let message = format!(
                    "round {round} of {:?} is no longer kept; those from {floor} on are",
                    self.name
                );
                Err(Error::new(ErrorKind::Expired, message))
            }
        }
    }

    async fn remove_tickets(&self, round: u64) -> Result<()> {
        let (store, sends) = (&*self.store, self.sends(round));
        let issued = sends.count(store).await? % CLOSED;
        sends.remove_entries(store, 1..=issued).await
    }

    pub(super) async fn remove_round(&self, round: u64) -> Result<()> {
        self.remove_tickets(round).await?;
        let values = ["result", "used"].map(|name| self.round_key(round, name));
        chunked::remove(&*self.store, values.into_iter()).await?;
        remove(&*self.store, &[self.sends(round).counter_key().to_owned()]).await
    }

    /// Removes this round's tickets, and the rounds that are no longer kept.
    pub(super) async fn clean_up(
        &self,
        round: u64,
        used: &Ranges,
        mut written: Written,
    ) -> Result<()> {
        let (store, used_key) = (&*self.store, self.round_key(round, "used"));
        if !store.check(&[&used_key]).await? {
            written.write(store, &used_key, &to_json(used)).await?;
        }
        if store.as_key_deletion().is_none() {
            return Ok(());
        }
        self.remove_tickets(round).await?;
        let raise_floor = |kept: &mut KeptRounds| {
            // The round is noted again, since it may have expired and been removed while it was served.
            kept.rounds.insert(round);
            if let Some(surplus) = kept.rounds.iter().nth_back(self.rounds_kept) {
                kept.floor = kept.floor.max(surplus + 1);
            }
        };
        let kept = self.update_kept(raise_floor).await?;
        if round < kept.floor {
            // The result's first chunks may be gone, and then only their writer can find the rest.
            written.remove(store).await?;
        }
        let known = kept.rounds.union(&kept.unserved).copied();
        let expired = BTreeSet::from_iter(known.filter(|round| *round < kept.floor));
        if !expired.is_empty() {
            for &round in &expired {
                self.remove_round(round).await?;
            }
            let forget = |kept: &mut KeptRounds| {
                kept.rounds.retain(|round| !expired.contains(round));
                kept.unserved.retain(|round| !expired.contains(round));
            };
            self.update_kept(forget).await?;
        }
        Ok(())
    }
}
