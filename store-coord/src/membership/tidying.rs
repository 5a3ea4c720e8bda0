//! Deletes what is no longer needed.

use std::sync::Arc;

use store_core::{Result, Store};

use super::agreement::Agreement;
use super::keys::Keys;
use crate::keys::log_cleanup_error;
use crate::parts::Liveness;

/// Deletes the generation that `before` had, which may take a search of the store.
pub(super) async fn tidy(liveness: Liveness, keys: Keys, before: Agreement, dead: Vec<String>) {
    let store = Arc::clone(&liveness.store);
    let tidying = async {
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
