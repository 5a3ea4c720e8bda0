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
