//! What the recipes keep in a store, and how they put it there.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use store_core::backend::Deadline;
use store_core::{Bytes, Error, ErrorKind, Result, Store, StoreExt};

/// Keeps each request of a long value short, whatever the store would take.
const LONGEST_PART: usize = 4 << 20;
const CALLS_IN_FLIGHT: usize = 64;

/// What all keys of one named thing start with. The length keeps `a` clear of `a/b`.
pub(crate) fn stem(recipe: &str, name: &str) -> String {
    format!("{recipe}/v1/{}/{name}/", name.len())
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

pub(crate) fn corrupt() -> Error {
    Error::new(
        ErrorKind::CorruptData,
        "the store holds a record that rankstore did not write",
    )
}

pub(crate) fn to_json(record: &impl Serialize) -> Vec<u8> {
    // These records have no map with odd keys, which is all that can fail.
    serde_json::to_vec(record).unwrap_or_default()
}

pub(crate) fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| corrupt().with_source(cause))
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

/// Joins byte strings, each behind its length.
pub(crate) fn pack<F: AsRef<[u8]>>(fields: impl IntoIterator<Item = F>) -> Vec<u8> {
    let mut packed = Vec::new();
    for field in fields {
        packed.extend((field.as_ref().len() as u64).to_le_bytes());
        packed.extend(field.as_ref());
    }
    packed
}

pub(crate) fn unpack(packed: Bytes) -> Result<Vec<Bytes>> {
    // In two passes, because each slice is an atomic operation, behind which reading would stall.
    let (mut fields, mut rest) = (Vec::new(), &packed[..]);
    while !rest.is_empty() {
        let (len, after_len) = rest.split_first_chunk().ok_or_else(corrupt)?;
        let len = usize::try_from(u64::from_le_bytes(*len)).map_err(|_| corrupt())?;
        rest = after_len.get(len..).ok_or_else(corrupt)?;
        let start = packed.len() - after_len.len();
        fields.push(start..start + len);
    }
    Ok(fields
        .into_iter()
        .map(|field| packed.slice(field))
        .collect())
}

fn part_key(key: &str, part: u32) -> String {
    format!("{key}+{part}")
}

/// Stores a value of any length, and gives the keys that it took. `key` itself is written last, with
/// the number of further parts and the first of them.
pub(crate) async fn write_long(store: &dyn Store, key: &str, value: &[u8]) -> Result<Vec<String>> {
    let limit = store.info().limits().max_value_len.unwrap_or(usize::MAX);
    let part_len = limit.min(LONGEST_PART).saturating_sub(4).max(1);
    let (first, rest) = value.split_at(value.len().min(part_len));
    let mut keys = Vec::new();
    for (part, bytes) in (1..).zip(rest.chunks(part_len)) {
        let key = part_key(key, part);
        store.set(&key, bytes).await?;
        keys.push(key);
    }
    let head = [&(keys.len() as u32).to_le_bytes(), first].concat();
    store.set(key, &head).await?;
    keys.push(key.to_owned());
    Ok(keys)
}

/// The whole of a long value, given what is at its key.
pub(crate) async fn finish_long(store: &dyn Store, key: &str, head: Bytes) -> Result<Bytes> {
    let parts = u32::from_le_bytes(*head.first_chunk().ok_or_else(corrupt)?);
    if parts == 0 {
        return Ok(head.slice(4..));
    }
    let mut value = head[4..].to_vec();
    for part in 1..=parts {
        value.extend(
            store
                .try_get(&part_key(key, part))
                .await?
                .ok_or_else(corrupt)?,
        );
    }
    Ok(value.into())
}

/// Waits with no deadline.
pub(crate) async fn await_long(store: &dyn Store, key: &str) -> Result<Bytes> {
    finish_long(store, key, store.get_for(key, Duration::MAX).await?).await
}

pub(crate) async fn read_long(store: &dyn Store, key: &str) -> Result<Option<Bytes>> {
    match store.try_get(key).await? {
        Some(head) => finish_long(store, key, head).await.map(Some),
        None => Ok(None),
    }
}

/// Runs calls side by side, and gives their results in order.
pub(crate) async fn each<T>(calls: Vec<impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    stream::iter(calls)
        .buffered(CALLS_IN_FLIGHT)
        .try_collect()
        .await
}

/// Deletes keys if the store can. Nothing depends on it, so a failure is only logged.
pub(crate) async fn tidy(store: &dyn Store, keys: &[String]) {
    if let Some(store) = store.as_key_deletion() {
        log_untidy(each(keys.iter().map(|key| store.delete_key(key)).collect()).await);
    }
}

/// As [`tidy`], for long values.
pub(crate) async fn tidy_long(store: &dyn Store, keys: &[String]) {
    let Some(store) = store.as_key_deletion() else {
        return;
    };
    let deletions = keys.iter().map(|key| async move {
        let (mut existed, mut part) = (store.delete_key(key).await?, 0);
        while existed {
            part += 1;
            existed = store.delete_key(&part_key(key, part)).await?;
        }
        Ok(())
    });
    log_untidy(each(deletions.collect()).await);
}

pub(crate) fn log_untidy<T>(outcome: Result<T>) {
    if let Err(error) = outcome {
        tracing::debug!("old keys are left in the store: {error}");
    }
}

/// Gives several calls on `store` one deadline.
pub(crate) async fn within<T>(
    store: &dyn Store,
    timeout: Duration,
    calls: impl Future<Output = Result<T>>,
) -> Result<T> {
    let deadline = Deadline::for_call(timeout);
    let outcome = deadline.run(calls).await;
    let outcome = outcome.unwrap_or_else(|| Err(Error::timeout(deadline.elapsed())));
    outcome.map_err(|error| error.with_store(store.info().url()))
}
