use async_trait::async_trait;

use crate::{Result, Store};

/// A store that can delete keys.
#[async_trait]
pub trait KeyDeletion: Store {
    /// Removes `key`, and says whether it existed.
    ///
    /// Cancel safety: if dropped, the key is removed at most once.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.set("stale", b"v").await?;
    /// let deletion = store.capability::<dyn KeyDeletion>()?;
    /// assert!(deletion.delete_key("stale").await?);
    /// assert!(!deletion.delete_key("stale").await?);
    /// # Ok(()) }
    /// ```
    async fn delete_key(&self, key: &str) -> Result<bool>;
}
