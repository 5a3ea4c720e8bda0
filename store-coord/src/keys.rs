//! Naming, reading and deleting the keys of a recipe.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use store_core::backend::Deadline;
use store_core::{Bytes, Result, Store};

use crate::encoding::from_json;
use crate::errors::corrupt;

/// As many as a busy store can look up within a call's grace.
pub(crate) const KEYS_PER_LOOKUP: usize = 1024;
const CALLS_IN_FLIGHT: usize = 64;
/// Half of the time that a join has for deleting.
const PREFIX_DELETION_TIMEOUT: Duration = Duration::from_secs(1);

/// What all keys of one named thing start with. The length keeps `a` clear of `a/b`.
pub(crate) fn key_prefix(recipe: &str, name: &str) -> String {
    format!("{recipe}/v1/{}/{name}/", name.len())
}

pub(crate) async fn read_json<T: DeserializeOwned>(
    store: &dyn Store,
    key: &str,
) -> Result<Option<T>> {
    store
        .try_get(key)
        .await?
        .as_deref()
        .map(from_json)
        .transpose()
}

/// Stores `value` unless the key exists. Gives what is there afterwards.
pub(crate) async fn first_wins(store: &dyn Store, key: &str, value: &[u8]) -> Result<Bytes> {
    store
        .compare_set(key, b"", value)
        .await?
        .ok_or_else(corrupt)
}

/// Runs calls side by side, and gives their results in order.
pub(crate) async fn run_all<T>(calls: Vec<impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    stream::iter(calls)
        .buffered(CALLS_IN_FLIGHT)
        .try_collect()
        .await
}

/// Deletes keys if the store can.
pub(crate) async fn remove(store: &dyn Store, keys: &[String]) -> Result<()> {
    if let Some(store) = store.as_key_deletion() {
        run_all(keys.iter().map(|key| store.delete_key(key)).collect()).await?;
    }
    Ok(())
}

/// Says whether the store has deleted all that is under `prefix`. It may have to search all its keys,
/// so this is for the end of a run, and gives up soon. The caller then goes key by key.
pub(crate) async fn remove_prefix(store: &dyn Store, prefix: &str) -> bool {
    let Some(store) = store.as_prefix_deletion() else {
        return false;
    };
    let deleting = Deadline::after(PREFIX_DELETION_TIMEOUT).run(store.delete_prefix(prefix));
    matches!(deleting.await, Some(Ok(_)))
}

/// For clean-up, which nothing depends on.
pub(crate) fn log_cleanup_error<T>(outcome: Result<T>) {
    if let Err(error) = outcome {
        tracing::debug!("old keys are left in the store: {error}");
    }
}
