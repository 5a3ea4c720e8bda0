//! Counts, lists and deletes the upstream's keys, apart from the server's own.

use std::sync::Arc;

use store_core::{KeyCounting, KeyListing, PrefixDeletion, Result, StoreExt};
use store_proto::names::{EPOCH, JOIN_KEY, KEY_PREFIX, OWN, key, name};
use store_proto::server::Origin;

use super::fetches::Fetches;
use super::source::Source;

/// A stock client counts the join counter among the keys.
pub(super) async fn count(source: &Source, origin: Origin) -> Result<i64> {
    let count = source
        .store()
        .capability::<dyn KeyCounting>()?
        .num_keys()
        .await? as i64;
    let is_stock = i64::from(origin == Origin::Stock);
    Ok(match source.root() {
        Some(root) => count + is_stock * i64::from(root.ranks_joined().await? != 0),
        None => {
            let join_key = name(JOIN_KEY);
            let absent = source.store().absent(&[EPOCH, &join_key]).await?;
            let exists = |key: &str| i64::from(!absent.contains(key));
            count - exists(EPOCH) - (1 - is_stock) * exists(&join_key)
        }
    })
}

pub(super) async fn list(
    source: &Source,
    fetches: &Fetches,
    prefix: Option<&str>,
) -> Result<Vec<Arc<[u8]>>> {
    let listing = source.store().capability::<dyn KeyListing>()?;
    let names = (fetches.names(listing, prefix.unwrap_or_default())).await?;
    let mut keys = Vec::from_iter(names.iter().filter_map(|name| key(name)));
    keys.retain(|key| prefix.is_none() || key.starts_with(KEY_PREFIX.as_bytes()));
    if let (None, Some(root)) = (prefix, source.root()) {
        keys.extend((root.ranks_joined().await? != 0).then(|| JOIN_KEY.to_vec()));
    }
    Ok(keys.into_iter().map(Arc::from).collect())
}

async fn own_keys_under(source: &Source, prefix: &str) -> Result<u64> {
    match OWN.starts_with(prefix) {
        true => {
            source
                .store()
                .capability::<dyn KeyListing>()?
                .count_keys(OWN)
                .await
        }
        false => Ok(0),
    }
}

pub(super) async fn count_prefix(source: &Source, prefix: &str) -> Result<i64> {
    let count = source
        .store()
        .capability::<dyn KeyListing>()?
        .count_keys(prefix)
        .await?;
    Ok(count.saturating_sub(own_keys_under(source, prefix).await?) as i64)
}

pub(super) async fn delete_prefix(source: &Source, prefix: &str) -> Result<i64> {
    let deletion = source.store().capability::<dyn PrefixDeletion>()?;
    let own = source.held(|| own_keys_under(source, prefix)).await?;
    let deleted = source.held(|| deletion.delete_prefix(prefix)).await?;
    if own > 0 && source.root().is_none() {
        // The data has not been lost, so clients must not take a restart for a reset.
        // If this fails, the next probe tries.
        let _ = source.held(|| source.restore_epoch()).await;
    }
    Ok(deleted.saturating_sub(own) as i64)
}
