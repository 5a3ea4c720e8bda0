//! The plain operations behind the capabilities on keys. None needs a deadline, and any of the futures may
//! be dropped.

use async_trait::async_trait;

use crate::Result;

/// What a [`Driver`](super::Driver) writes to have [`Appending`](crate::Appending).
#[async_trait]
pub trait AppendSource: Send + Sync + 'static {
    /// As [`Appending::append`](crate::Appending::append). It must check the length of the result itself.
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()>;
}

/// What a [`Driver`](super::Driver) writes to have [`KeyDeletion`](crate::KeyDeletion).
#[async_trait]
pub trait DeleteSource: Send + Sync + 'static {
    /// As [`KeyDeletion::delete_key`](crate::KeyDeletion::delete_key).
    async fn delete(&self, key: &str) -> Result<bool>;
}

/// What a [`Driver`](super::Driver) writes to have [`KeyCounting`](crate::KeyCounting).
#[async_trait]
pub trait CountSource: Send + Sync + 'static {
    /// As [`KeyCounting::num_keys`](crate::KeyCounting::num_keys).
    async fn count(&self) -> Result<u64>;
}

/// What a [`Driver`](super::Driver) writes to have [`KeyListing`](crate::KeyListing).
#[async_trait]
pub trait ListSource: Send + Sync + 'static {
    /// As [`KeyListing::list_keys`](crate::KeyListing::list_keys).
    async fn list(&self, prefix: &str) -> Result<Vec<String>>;

    /// As [`KeyListing::count_keys`](crate::KeyListing::count_keys). Override it if counting costs less
    /// than [`list`](Self::list).
    async fn count_prefix(&self, prefix: &str) -> Result<u64> {
        Ok(self.list(prefix).await?.len() as u64)
    }
}

/// What a [`Driver`](super::Driver) writes to have [`PrefixDeletion`](crate::PrefixDeletion).
#[async_trait]
pub trait PrefixDeleteSource: Send + Sync + 'static {
    /// As [`PrefixDeletion::delete_prefix`](crate::PrefixDeletion::delete_prefix). It should work in
    /// batches, and must spare the backend's own records.
    async fn delete_prefix(&self, prefix: &str) -> Result<u64>;
}
