//! Naming, reading and deleting the keys of a recipe.
//!
//! While a run lasts, keys are deleted by name, since a prefix may cost a search of the store: by their
//! writer ([`Written`](crate::chunked::Written)), or by the process that is done with them. What is left at
//! the end of a run goes through [`remove_all_under`].

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use store_core::backend::Deadline;
use store_core::{Bytes, Result, Store};

use crate::encoding::from_json;
use crate::errors::corrupt;

/// As many keys as a busy store can look up within a call's grace.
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

/// Deletes all keys under `prefix`, in one request where the store can. That request may search the whole
/// store, so it is given up soon. Where it fails or is not offered, `key_by_key` runs.
pub(crate) async fn remove_all_under(
    store: &dyn Store,
    prefix: &str,
    key_by_key: impl Future<Output = Result<()>>,
) -> Result<()> {
    if let Some(store) = store.as_prefix_deletion()
        && let Some(Ok(_)) = Deadline::after(PREFIX_DELETION_TIMEOUT)
            .run(store.delete_prefix(prefix))
            .await
    {
        return Ok(());
    }
    key_by_key.await
}

/// Logs a failure of clean-up, which nothing depends on.
pub(crate) fn log_cleanup_error<T>(outcome: Result<T>) {
    if let Err(error) = outcome {
        tracing::debug!("old keys are left in the store: {error}");
    }
}
