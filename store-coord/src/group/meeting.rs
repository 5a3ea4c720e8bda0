//! A place with a seat for each rank, and the census of who is missing from it.
//!
//! Looking at every seat takes as many keys as there are ranks, so one elected rank does it and the
//! others read its report. A rank that comes after a census bumps a version, which calls for a new one.

use std::error::Error as _;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use store_core::internal::borrowed;
use store_core::{ErrorKind, Result, Store, StoreExt};

use super::rank::Rank;
use crate::ranges::Ranges;
use crate::records::{first_wins, from_json, to_json};

/// How long a reporter has before another is elected.
const TERM: Duration = Duration::from_millis(500);

/// The keys that this rank wrote, to delete once nobody needs them.
#[derive(Default)]
pub(super) struct Litter(Mutex<Vec<String>>);

impl Litter {
    pub(super) fn add(&self, keys: impl IntoIterator<Item = String>) {
        let mut litter = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for key in keys {
            if !litter.contains(&key) {
                litter.push(key);
            }
        }
    }

    pub(super) fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

pub(super) struct Meeting<'a> {
    pub(super) rank: &'a Rank,
    /// What its keys start with.
    pub(super) stem: String,
    pub(super) litter: &'a Litter,
}

impl Meeting<'_> {
    fn store(&self) -> &dyn Store {
        &*self.rank.store
    }

    pub(super) fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}", self.stem)
    }

    pub(super) fn own_seat(&self) -> String {
        self.key(self.rank.member.rank)
    }

    pub(super) fn seats(&self) -> Vec<String> {
        (0..self.rank.member.world_size)
            .map(|rank| self.key(rank))
            .collect()
    }

    /// Call it after taking the seat.
    pub(super) async fn outdate_census(&self) -> Result<()> {
        let version = self.key("version");
        if self.store().check(&[&version]).await? {
            self.store().add(&version, 1).await?;
        }
        Ok(())
    }

    /// The ranks whose seats are empty. It has no deadline.
    pub(super) async fn census(&self) -> Result<Vec<u32>> {
        let (store, version_key) = (self.store(), self.key("version"));
        self.litter.add([version_key.clone()]);
        let version = first_wins(store, &version_key, b"0").await?;
        let report = self.key(format_args!("report/{}", version.escape_ascii()));
        let mut term = 0_u64;
        loop {
            term += 1;
            let reporter = format!("{report}/{term}");
            if first_wins(store, &reporter, self.rank.nonce.as_bytes()).await? == self.rank.nonce {
                self.litter.add([reporter, report.clone()]);
                if !store.check(&[&report]).await? {
                    first_wins(store, &report, &to_json(&self.look().await?)).await?;
                }
            }
            match store.get_for(&report, TERM).await {
                Err(error) if error.kind() == ErrorKind::Timeout => {}
                report => {
                    let Ranges(missing) = from_json(&report?)?;
                    let world = 0..self.rank.member.world_size;
                    return Ok(world
                        .filter(|&rank| missing.contains(&rank.into()))
                        .collect());
                }
            }
        }
    }

    async fn look(&self) -> Result<Ranges> {
        let seats = self.seats();
        match self
            .store()
            .wait_for(&borrowed(&seats), Duration::ZERO)
            .await
        {
            // With a cause, the store did not get to look at them all.
            Err(error) if error.kind() == ErrorKind::Timeout && error.source().is_none() => {
                let rank = |seat: &String| seat.strip_prefix(&self.stem)?.parse::<u64>().ok();
                Ok(error.missing_keys().iter().filter_map(rank).collect())
            }
            outcome => outcome.map(|()| Ranges::default()),
        }
    }
}
