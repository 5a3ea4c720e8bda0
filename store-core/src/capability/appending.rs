use async_trait::async_trait;

use crate::{Result, Store};

/// A store that can extend a value.
#[async_trait]
pub trait Appending: Store {
    /// Adds `bytes` to the end of the value, atomically. A missing key is created, even by no
    /// bytes.
    ///
    /// Cancel safety: if dropped, the bytes are appended at most once.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.set("log", b"ab").await?;
    /// store.capability::<dyn Appending>()?.append("log", b"ab").await?;
    /// assert_eq!(store.get("log").await?, "abab");
    /// # Ok(()) }
    /// ```
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()>;
}
