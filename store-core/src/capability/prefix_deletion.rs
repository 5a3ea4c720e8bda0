use async_trait::async_trait;

use crate::{Result, Store};

/// A store that can delete all that is under a prefix.
#[async_trait]
pub trait PrefixDeletion: Store {
    /// Removes the keys and the queues whose names start with `prefix`, and gives the number of keys.
    /// The prefix is taken literally, and an empty one matches all of the caller's names.
    ///
    /// It is not atomic: others may see some of the keys gone before the rest, and a key that is
    /// written meanwhile may stay. Over PyTorch's protocol, which cannot find queues, it removes keys only.
    ///
    /// Cancel safety: if dropped, or on an error, any of them may have been removed.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.multi_set(&[("job/1", b""), ("job/2", b""), ("jobs", b"")]).await?;
    /// assert_eq!(store.capability::<dyn PrefixDeletion>()?.delete_prefix("job/").await?, 2);
    /// assert!(store.check(&["jobs"]).await?);
    /// # Ok(()) }
    /// ```
    async fn delete_prefix(&self, prefix: &str) -> Result<u64>;
}
