use async_trait::async_trait;

use crate::{Result, Store};

/// A store that can count its keys.
#[async_trait]
pub trait KeyCounting: Store {
    /// The number of the caller's keys: no queues, no bookkeeping and no other namespace. It is
    /// not a snapshot.
    ///
    /// Cancel safety: if dropped, it has no effect.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.set("k", b"v").await?;
    /// assert_eq!(store.capability::<dyn KeyCounting>()?.num_keys().await?, 1);
    /// # Ok(()) }
    /// ```
    async fn num_keys(&self) -> Result<u64>;
}
