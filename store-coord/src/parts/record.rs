//! A small JSON value that several processes change, each by `compare_set` on what it has read.

use std::ops::Deref;

use serde::Serialize;
use serde::de::DeserializeOwned;
use store_core::{Bytes, Result, Store};

use crate::encoding::{from_json, to_json};

/// A value as it was read, with the bytes that a change must expect. The default stands for a missing key.
#[derive(Clone, Debug, Default)]
pub(crate) struct Record<T> {
    value: T,
    bytes: Bytes,
}

impl<T> Deref for Record<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Serialize + DeserializeOwned> Record<T> {
    /// `None` for a missing key.
    pub(crate) fn parse(bytes: Option<Bytes>) -> Result<Option<Self>> {
        let parse = |bytes: Bytes| from_json(&bytes).map(|value| Self { value, bytes });
        bytes.map(parse).transpose()
    }

    pub(crate) fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub(crate) async fn read(store: &dyn Store, key: &str) -> Result<Option<Self>> {
        Self::parse(store.try_get(key).await?)
    }

    /// Writes `next` if the key still has the `expected` bytes, and gives what is there afterwards.
    pub(crate) async fn replace(
        store: &dyn Store,
        key: &str,
        expected: &[u8],
        next: &T,
    ) -> Result<Option<Self>> {
        Self::parse(store.compare_set(key, expected, &to_json(next)).await?)
    }
}

impl<T: Clone + Default + Serialize + DeserializeOwned> Record<T> {
    pub(crate) async fn read_or_default(store: &dyn Store, key: &str) -> Result<Self> {
        Ok(Self::read(store, key).await?.unwrap_or_default())
    }

    fn changed(&self, change: impl FnOnce(&mut T)) -> T {
        let mut next = self.value.clone();
        change(&mut next);
        next
    }

    /// Makes the change unless the key has changed since this was read, and gives what is there afterwards.
    pub(crate) async fn try_change(
        &self,
        store: &dyn Store,
        key: &str,
        change: impl FnOnce(&mut T),
    ) -> Result<Self> {
        let stored = Self::replace(store, key, &self.bytes, &self.changed(change)).await?;
        Ok(stored.unwrap_or_default())
    }

    /// Applies `change` to the latest value until the result stands. A change that does nothing costs no write.
    pub(crate) async fn change(
        store: &dyn Store,
        key: &str,
        change: impl Fn(&mut T),
    ) -> Result<Self> {
        let mut record = Self::read_or_default(store, key).await?;
        loop {
            let next = record.changed(&change);
            let wanted = to_json(&next);
            if record.bytes != wanted {
                let stored = Self::replace(store, key, &record.bytes, &next).await?;
                record = stored.unwrap_or_default();
            }
            if record.bytes == wanted {
                return Ok(record);
            }
        }
    }
}
