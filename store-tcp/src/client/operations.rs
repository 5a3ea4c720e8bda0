//! The calls that write.

use store_core::backend::not_an_integer;
use store_core::{Bytes, Error, ErrorKind, Result};

use super::Client;
use super::batch::request_sized;
use crate::wire::{Dialect, JOIN_KEY, Opcode, parse_counter};

impl Client {
    /// SET, APPEND or QUEUE_PUSH, acknowledged.
    pub(crate) async fn put(&self, opcode: Opcode, key: &str, value: &[u8]) -> Result<()> {
        self.life.info().limits().check_entry(key, value)?;
        let mut batch = self.batch();
        batch.put(opcode, key, value);
        batch.fence();
        let outcome = self.send(batch).await.map(drop);
        let has_hung_up = (outcome.as_ref())
            .is_err_and(|e| e.kind() == ErrorKind::ConnectionLost && e.outcome_unknown());
        // That is how our server refuses an append whose result is too long.
        if has_hung_up
            && (opcode, self.dialect()) == (Opcode::Append, Dialect::Rankstore)
            && let Ok(Some(stored)) = self.try_get(key).await
            && let Err(refusal) =
                (self.life.info().limits()).check_value_len(stored.len() + value.len())
        {
            // If the value ends so, this append may be what filled it.
            return Err(if stored.ends_with(value) {
                refusal.with_unknown_outcome()
            } else {
                refusal
            });
        }
        outcome
    }

    pub(crate) async fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        self.life.info().limits().check_pairs(pairs)?;
        let mut batch = self.batch();
        if self.dialect() == Dialect::Libuv {
            // Given a MULTI_SET in pieces, this server writes the first pairs again with each piece,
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
        self.life.info().limits().check_key(key)?;
        let mut batch = self.batch();
        batch.add(key, delta);
        match self.send(batch).await {
            Ok(replies) => replies.integer(),
            Err(error) => Err(self.explain_hang_up(key, error).await),
        }
    }

    /// A server's only answer to counting on a value that is no integer is to hang up.
    pub(super) async fn explain_hang_up(&self, counter: &str, error: Error) -> Error {
        if error.kind() != ErrorKind::ConnectionLost || !error.outcome_unknown() {
            return error;
        }
        match self.try_get(counter).await {
            Ok(Some(value)) if parse_counter(&value).is_none() => not_an_integer(counter),
            _ => error,
        }
    }

    /// Counts this handle among the ranks.
    pub(crate) async fn join(&self) -> Result<()> {
        let mut batch = self.batch();
        batch.add(JOIN_KEY, 1);
        self.send(batch).await.map(drop)
    }

    pub(crate) async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        let limits = self.life.info().limits();
        limits.check_entry(key, expected)?;
        limits.check_value_len(desired.len())?;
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
        self.life.info().limits().check_key(key)?;
        let mut batch = self.batch();
        batch.delete_key(key);
        Ok(self.send(batch).await?.integer()? != 0)
    }
}
