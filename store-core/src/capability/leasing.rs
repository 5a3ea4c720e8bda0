use std::time::Duration;

use async_trait::async_trait;

use crate::lease::{Lease, Leases};
use crate::{Result, Store};

/// A store with names that one holder has at a time, and loses when it dies.
///
/// Leases are not keys: they are neither counted, listed nor deleted with them.
#[async_trait]
pub trait Leasing: Store {
    /// Takes `name`, with a `value` for others to read. It gives `None` while the name has a holder.
    ///
    /// The lease is renewed in the background. Once that stops, it ends after `ttl`, which is at least the
    /// store's [`min_lease_ttl`](crate::Limits::min_lease_ttl).
    ///
    /// Cancel safety: a lease that is granted to a dropped call is released.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// let (leasing, ttl) = (store.capability::<dyn Leasing>()?, Duration::from_secs(10));
    /// let lease = leasing.acquire_lease("leader", b"node-5", ttl).await?.expect("it is free");
    /// assert!(leasing.acquire_lease("leader", b"node-6", ttl).await?.is_none());
    /// assert_eq!(leasing.leases("").await?.get("leader").unwrap(), "node-5");
    /// lease.release().await
    /// # }
    /// ```
    async fn acquire_lease(&self, name: &str, value: &[u8], ttl: Duration)
    -> Result<Option<Lease>>;

    /// The leases whose names start with `prefix`.
    async fn leases(&self, prefix: &str) -> Result<Leases>;

    /// Waits until the leases under the prefix of `seen` differ from it, and gives them. Changes may be
    /// merged, but the last is never missed. A renewal is no change.
    async fn leases_changed(&self, seen: &Leases, timeout: Duration) -> Result<Leases>;
}
