//! One process's claim to a rank.

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::nonce;
use store_core::{Error, ErrorKind, Result, Store};

use super::member::Member;
use crate::keys::{key_prefix, remove};

pub(super) struct Rank {
    pub(super) store: Arc<dyn Store>,
    pub(super) name: String,
    pub(super) key_prefix: String,
    pub(super) member: Member,
    pub(super) timeout: Duration,
    /// Tells this process from any other that has or had its rank.
    pub(super) nonce: String,
    /// Once the rank has joined, the key that exists until its roster is swept.
    pub(super) verdict_key: Option<String>,
}

impl Rank {
    pub(super) fn new(store: Arc<dyn Store>, name: &str, member: Member) -> Self {
        Self {
            timeout: member.timeout.unwrap_or(store.info().timeout()),
            store,
            name: name.to_owned(),
            key_prefix: key_prefix("group", name),
            member,
            nonce: nonce(),
            verdict_key: None,
        }
    }

    /// The key that holds the latest roster, or one that leads there.
    pub(super) fn current_key(&self) -> String {
        format!("{}current", self.key_prefix)
    }

    fn claim_key(&self) -> String {
        format!("{}claim/{}", self.key_prefix, self.member.rank)
    }

    pub(super) async fn claim(&self) -> Result<()> {
        self.store
            .set(&self.claim_key(), self.nonce.as_bytes())
            .await
    }

    pub(super) async fn release_claim(&self) -> Result<()> {
        let key = self.claim_key();
        if (self.store.try_get(&key).await?).is_some_and(|claimant| claimant == self.nonce) {
            remove(&*self.store, &[key]).await?;
        }
        Ok(())
    }

    pub(super) async fn check_claim(&self) -> Result<()> {
        let claimant = self.store.try_get(&self.claim_key()).await?;
        let is_superseded = match (claimant, &self.verdict_key) {
            (Some(claimant), _) => claimant != self.nonce,
            // The newer process may have closed its group since, which deletes the claim.
            (None, Some(verdict)) => !self.store.check(&[verdict]).await?,
            (None, None) => false,
        };
        if !is_superseded {
            return Ok(());
        }
        let (rank, name) = (self.member.rank, &self.name);
        let message = format!("a newer process has claimed rank {rank} of the group {name:?}");
        Err(Error::new(ErrorKind::Superseded, message))
    }

    pub(super) fn with_store_url<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| error.with_store(self.store.info().url()))
    }
}
