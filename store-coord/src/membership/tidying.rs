//! Deletes what is no longer needed.

use std::sync::Arc;

use store_core::{Result, Store};

use super::agreement::{Agreement, Ending};
use super::keys::Keys;
use crate::encoding::to_json;
use crate::keys::{log_cleanup_error, read_json};
use crate::parts::Liveness;

const ENDINGS_KEPT: usize = 8;

/// Deletes the generation that `before` had, which may take a search of the store.
pub(super) async fn tidy(liveness: Liveness, keys: Keys, before: Agreement, dead: Vec<String>) {
    let store = Arc::clone(&liveness.store);
    let tidying = async {
        if let Some(ending) = &before.ending {
            let mut endings: Vec<Ending> = read_json(&*store, &keys.endings(before.run))
                .await?
                .unwrap_or_default();
            endings.push(ending.clone());
            let kept = &endings[endings.len().saturating_sub(ENDINGS_KEPT)..];
            store
                .set(&keys.endings(before.run), &to_json(&kept))
                .await?;
        }
        liveness
            .forget(&store_core::backend::borrowed(&dead))
            .await?;
        // The generation before it goes too, for what was written there late, or left by a watcher that died.
        for number in before.number().saturating_sub(1).max(1)..=before.number() {
            delete_under(&*store, &keys.generation(before.run, number)).await?;
        }
        Ok(())
    };
    log_cleanup_error(tidying.await);
}

pub(super) async fn delete_under(store: &dyn Store, prefix: &str) -> Result<()> {
    match store.as_prefix_deletion() {
        Some(store) => store.delete_prefix(prefix).await.map(drop),
        None => Ok(()),
    }
}
