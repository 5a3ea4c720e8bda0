//! Counts, lists and deletes the upstream's keys, apart from the server's own.

use store_core::{KeyCounting, KeyListing, PrefixDeletion, Result, StoreExt};

use super::connect::stored_epoch;
use super::request::Asker;
use super::state::Upstream;
use crate::protocol::names::{EPOCH, OWN, key, name};
use crate::protocol::{JOIN_KEY, KEY_PREFIX};

impl Upstream {
    /// A stock client counts the join counter among the keys.
    pub(super) async fn count(&self, asker: Asker) -> Result<i64> {
        let count = self
            .store
            .capability::<dyn KeyCounting>()?
            .num_keys()
            .await? as i64;
        let is_stock = i64::from(asker == Asker::Stock);
        Ok(match &self.root {
            Some(root) => count + is_stock * i64::from(root.ranks_joined().await? != 0),
            None => {
                let own = self.presence(&[EPOCH.to_owned(), name(JOIN_KEY)]).await?;
                count - i64::from(own[0]) - (1 - is_stock) * i64::from(own[1])
            }
        })
    }

    pub(super) async fn list(&self, prefix: Option<&str>) -> Result<Vec<Vec<u8>>> {
        let listing = self.store.capability::<dyn KeyListing>()?;
        let names = (self.fetches.names(listing, prefix.unwrap_or_default())).await?;
        let mut keys = Vec::from_iter(names.iter().filter_map(|name| key(name)));
        keys.retain(|key| prefix.is_none() || key.starts_with(KEY_PREFIX.as_bytes()));
        if let (None, Some(root)) = (prefix, &self.root) {
            keys.extend((root.ranks_joined().await? != 0).then(|| JOIN_KEY.to_vec()));
        }
        Ok(keys)
    }

    async fn own_keys_under(&self, prefix: &str) -> Result<u64> {
        match OWN.starts_with(prefix) {
            true => {
                self.store
                    .capability::<dyn KeyListing>()?
                    .count_keys(OWN)
                    .await
            }
            false => Ok(0),
        }
    }

    pub(super) async fn count_prefix(&self, prefix: &str) -> Result<i64> {
        let count = self
            .store
            .capability::<dyn KeyListing>()?
            .count_keys(prefix)
            .await?;
        Ok(count.saturating_sub(self.own_keys_under(prefix).await?) as i64)
    }

    pub(super) async fn delete_prefix(&self, prefix: &str) -> Result<i64> {
        let deletion = self.store.capability::<dyn PrefixDeletion>()?;
        let own = self.held(|| self.own_keys_under(prefix)).await?;
        let deleted = self.held(|| deletion.delete_prefix(prefix)).await?;
        if own > 0 && self.root.is_none() {
            // The data has not been lost, so clients must not take a restart for a reset.
            // If this fails, the next probe tries.
            let _ = self
                .held(|| stored_epoch(&*self.store, self.hello.epoch))
                .await;
        }
        Ok(deleted.saturating_sub(own) as i64)
    }
}
