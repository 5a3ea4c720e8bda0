//! What differs between the two formats.

use std::path::PathBuf;

use store_core::backend::Effect;
use store_core::{Bytes, Error};

/// Why an attempt did not get through.
#[derive(Debug)]
pub(crate) enum AttemptError {
    /// Someone else holds the lock. Nothing was changed, so the attempt can be made again.
    Busy,
    Failed(Error),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(crate) type Attempt<T> = Result<T, AttemptError>;

/// A file's keys, with blocking calls that never wait for a lock.
///
/// Keys are read and changed only within [`transact`](Self::transact), and a transaction does not
/// read what it has written.
pub(crate) trait Engine: 'static {
    /// Runs `body` under the lock. If anything fails, nothing is changed.
    fn transact<T>(
        &mut self,
        effect: Effect,
        body: impl FnOnce(&mut Self) -> Attempt<T>,
    ) -> Attempt<T>;

    fn get(&self, key: &str) -> Attempt<Option<Bytes>>;
    fn contains(&self, key: &str) -> Attempt<bool>;
    fn put(&mut self, key: &str, value: &[u8]) -> Attempt<()>;
    fn delete(&mut self, key: &str) -> Attempt<bool>;
    fn count(&self) -> Attempt<u64>;
    /// The keys that start with `prefix`, sorted.
    fn list(&self, prefix: &str) -> Attempt<Vec<String>>;
    fn count_prefix(&self, prefix: &str) -> Attempt<u64>;

    /// Removes up to `most` items, oldest first, from the queues under `prefix`. Gives their number.
    fn delete_items(&mut self, _prefix: &str, _most: usize) -> Attempt<usize> {
        Ok(0)
    }

    /// Wakes the waiters for the keys and items that have appeared since the last call.
    fn catch_up(&mut self) -> Attempt<()>;

    /// The file that every write touches.
    fn written_file(&self) -> PathBuf;

    /// The handle's last act.
    fn leave(&mut self) -> Attempt<()> {
        Ok(())
    }
}
