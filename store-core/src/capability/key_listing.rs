use async_trait::async_trait;

use crate::{Result, Store};

/// A store that can list its keys.
#[async_trait]
pub trait KeyListing: Store {
    /// The caller's keys that start with `prefix`, whole, sorted by their bytes. The prefix is
    /// taken literally. The list is not a snapshot.
    ///
    /// Cancel safety: if dropped, it has no effect.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.multi_set(&[("rank/1", b""), ("rank/0", b""), ("size", b"2")]).await?;
    /// let keys = store.capability::<dyn KeyListing>()?.list_keys("rank/").await?;
    /// assert_eq!(keys, ["rank/0", "rank/1"]);
    /// # Ok(()) }
    /// ```
    async fn list_keys(&self, prefix: &str) -> Result<Vec<String>>;

    /// How many keys start with `prefix`. Some stores count them without sending the list.
    ///
    /// Cancel safety: if dropped, it has no effect.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.multi_set(&[("rank/1", b""), ("rank/0", b""), ("size", b"2")]).await?;
    /// assert_eq!(store.capability::<dyn KeyListing>()?.count_keys("rank/").await?, 2);
    /// # Ok(()) }
    /// ```
    async fn count_keys(&self, prefix: &str) -> Result<u64> {
        Ok(self.list_keys(prefix).await?.len() as u64)
    }
}
