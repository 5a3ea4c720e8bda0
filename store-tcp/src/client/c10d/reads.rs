//! Reading keys, on a protocol whose GET gives the same reply for a missing key as for an empty
//! value.

use std::sync::LazyLock;

use store_core::internal::unique_number;
use store_core::{Bytes, Result};

use super::batch::{WireKey, request_sized};
use super::handle::Client;
use crate::protocol::{Dialect, JOIN_KEY, names};

/// Bytes that no stored value equals, short of guessing 128 random bits.
pub(super) static MISSING: LazyLock<Vec<u8>> = LazyLock::new(|| {
    [unique_number(), unique_number()]
        .map(u64::to_le_bytes)
        .concat()
});

impl Client {
    pub(crate) async fn check(&self, keys: &[&str]) -> Result<bool> {
        let mut batch = self.batch();
        for run in request_sized(self.hello(), keys, |key| key.len()) {
            batch.check(run);
        }
        Ok(self.send(batch).await?.all_present())
    }

    /// Whether each key exists.
    pub(crate) async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
        let mut batch = self.batch();
        keys.iter().for_each(|key| batch.check(&[*key]));
        Ok(self.send(batch).await?.flags)
    }

    pub(crate) async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        self.read_one(key).await
    }

    pub(super) async fn read_one(&self, key: impl WireKey) -> Result<Option<Bytes>> {
        // The legacy server hangs up on a GET of a missing key.
        if self.dialect() != Dialect::Legacy {
            let mut batch = self.batch();
            batch.get(key);
            // So that a missing key takes one round trip too.
            batch.check(&[key]);
            let replies = self.send(batch).await?;
            let is_present = replies.all_present();
            let value = replies.value()?;
            if !value.is_empty() || !is_present {
                return Ok(Some(value).filter(|value| !value.is_empty()));
            }
        }
        Ok(self.read_exactly(&[key]).await?.pop().flatten())
    }

    /// The values of `keys`. If any key is missing, those with empty values may read as `None` too,
    /// which costs nothing to a caller who waits for the missing one anyway.
    pub(crate) async fn read_many(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        if let [key] = keys {
            return Ok(vec![self.read_one(*key).await?]);
        }
        if self.dialect() == Dialect::Legacy {
            return match self.check(keys).await? {
                true => self.read_exactly(keys).await,
                false => Ok(vec![None; keys.len()]),
            };
        }
        let mut batch = self.batch();
        for run in request_sized(self.hello(), keys, |key| key.len()) {
            batch.multi_get(run);
        }
        let replies = self.send(batch).await?.values.into_iter();
        let mut values: Vec<_> = replies.map(|v| (!v.is_empty()).then_some(v)).collect();
        let unclear: Vec<_> = (keys.iter().zip(&values))
            .filter_map(|(key, value)| value.is_none().then_some(*key))
            .collect();
        if self.check(&unclear).await? {
            let gaps = values.iter_mut().filter(|value| value.is_none());
            let exact = self.read_exactly(&unclear).await?;
            gaps.zip(exact).for_each(|(gap, value)| *gap = value);
        }
        Ok(values)
    }

    async fn read_exactly(&self, keys: &[impl WireKey]) -> Result<Vec<Option<Bytes>>> {
        let mut batch = self.batch();
        if self.dialect() != Dialect::Libuv {
            keys.iter().for_each(|key| batch.get_or(*key, &MISSING));
            let values = self.send(batch).await?.values.into_iter();
            return Ok(values.map(|v| (v != *MISSING).then_some(v)).collect());
        }
        // Here a COMPARE_SET would wake stock clients that wait for the key. An empty reply between
        // two checks that both found the key is an empty value.
        for key in keys {
            batch.check(&[*key]);
            batch.get(*key);
            batch.check(&[*key]);
        }
        let replies = self.send(batch).await?;
        let values = replies.values.into_iter().zip(replies.flags.chunks(2));
        let exists = |value: &Bytes, checks| !value.is_empty() || checks == [true, true];
        Ok(values
            .map(|(value, checks)| exists(&value, checks).then_some(value))
            .collect())
    }

    pub(crate) async fn num_keys(&self) -> Result<u64> {
        loop {
            let mut batch = self.batch();
            batch.check(&[JOIN_KEY]);
            batch.num_keys();
            batch.check(&[JOIN_KEY]);
            let replies = self.send(batch).await?;
            // The join counter is created once, so this repeats at most once.
            if replies.flags.first() != replies.flags.last() {
                continue;
            }
            let has_join_key = replies.all_present();
            let counts_hello = self.dialect() != Dialect::Rankstore;
            let bookkeeping = u64::from(has_join_key) + u64::from(counts_hello);
            return Ok(replies
                .integer()?
                .unsigned_abs()
                .saturating_sub(bookkeeping));
        }
    }

    pub(crate) async fn list_keys(&self, prefix: &str) -> Result<Vec<String>> {
        let mut batch = self.batch();
        batch.list_keys();
        let listed = self.send(batch).await?.values;
        let mut keys: Vec<String> = (listed.iter())
            .filter_map(|key| names::listed(key, prefix))
            .collect();
        keys.sort_unstable();
        Ok(keys)
    }
}
