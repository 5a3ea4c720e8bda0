//! The calls that write.

use store_core::backend::not_an_integer;
use store_core::{Bytes, Error, ErrorKind, Limits, Result};

use super::batch::request_sized;
use super::handle::Client;
use super::reads::MISSING;
use crate::protocol::c10d::Opcode;
use crate::protocol::{Dialect, parse_counter};

impl Client {
    /// APPEND or QUEUE_PUSH, acknowledged.
    pub(crate) async fn put(&self, opcode: Opcode, key: &str, value: &[u8]) -> Result<()> {
        let mut batch = self.batch();
        batch.put(opcode, key, value);
        batch.fence();
        self.send(batch).await.map(drop)
    }

    pub(crate) async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let outcome = self.put(Opcode::Append, key, bytes).await;
        let has_hung_up = (outcome.as_ref())
            .is_err_and(|e| e.kind() == ErrorKind::ConnectionLost && e.outcome_unknown());
        // That is how our server refuses an append whose result is too long.
        if has_hung_up
            && self.dialect() == Dialect::Rankstore
            && let Ok(Some(stored)) = self.try_get(key).await
            && let Err(refusal) = Limits::of_lengths(0, self.hello().limits.value_len)
                .check_value_len(stored.len() + bytes.len())
        {
            // Or it was applied, the reply was cut, and the value has grown since.
            return Err(refusal.with_unknown_outcome());
        }
        outcome
    }

    pub(crate) async fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        let mut batch = self.batch();
        if pairs.len() == 1 || self.dialect() == Dialect::Libuv {
            // Given a MULTI_SET in pieces, the libuv server writes the first pairs again with each piece,
            // undoing what others wrote in between. No size rules that out.
            for (key, value) in pairs {
                batch.put(Opcode::Set, key, value);
            }
        } else {
            for run in request_sized(self.hello(), pairs, |(k, v)| k.len() + v.len()) {
                batch.multi_set(run);
            }
        }
        batch.fence();
        self.send(batch).await.map(drop)
    }

    pub(crate) async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        // A server's only answer to adding to a value that is no integer is to hang up. So the value is
        // read first, in the same write: it alone tells that from a cut after the sum was stored.
        let mut batch = self.batch();
        if self.dialect() == Dialect::Libuv {
            // A key that is missing at the GET reads as empty, so it is checked on both sides.
            batch.check(&[key]);
            batch.get(key);
            batch.check(&[key]);
        } else {
            batch.get_or(key, &MISSING);
        }
        batch.add(key, delta);
        batch.is_refused = Some(|replies| {
            let is_text = |value: &Bytes| *value != *MISSING && parse_counter(value).is_none();
            replies.all_present() && replies.values.first().is_some_and(is_text)
        });
        match self.send(batch).await {
            Ok(mut replies) => replies.integers.pop().ok_or_else(|| not_an_integer(key)),
            Err(error) => Err(self.explain_hang_up(key, error).await),
        }
    }

    /// Names the likely cause of a hang-up. Another handle may have written the text since, so the
    /// outcome stays unknown.
    pub(super) async fn explain_hang_up(&self, counter: &str, error: Error) -> Error {
        if error.kind() != ErrorKind::ConnectionLost || !error.outcome_unknown() {
            return error;
        }
        match self.try_get(counter).await {
            Ok(Some(value)) if parse_counter(&value).is_none() => {
                not_an_integer(counter).with_unknown_outcome()
            }
            _ => error,
        }
    }

    pub(crate) async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        // For a missing key the server echoes `expected`, which would look like success here.
        if !expected.is_empty() && expected == desired {
            return self.try_get(key).await;
        }
        // Failing on a missing key would wake stock clients, whose `get` then returns nothing.
        if !expected.is_empty() && self.dialect() == Dialect::Libuv && !self.check(&[key]).await? {
            return Ok(None);
        }
        let mut batch = self.batch();
        batch.compare_set(key, expected, desired);
        let value = self.send(batch).await?.value()?;
        Ok((expected.is_empty() || value != expected).then_some(value))
    }

    pub(crate) async fn delete_key(&self, key: &str) -> Result<bool> {
        let mut batch = self.batch();
        batch.delete_key(key);
        Ok(self.send(batch).await?.integer()? != 0)
    }

    /// The protocol cannot list queues, so they stay.
    pub(crate) async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let mut batch = self.batch();
        for key in self.list_keys(prefix).await? {
            batch.delete_key(key.as_str());
        }
        Ok(self
            .send(batch)
            .await?
            .integers
            .iter()
            .filter(|deleted| **deleted != 0)
            .count() as u64)
    }
}
