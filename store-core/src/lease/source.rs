use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use super::Leases;
use crate::Result;

/// One caller's claim on a name, from asking for it to its release.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeaseClaim {
    /// The whole name, with any prefix.
    pub name: String,
    /// What others read.
    pub value: Bytes,
    /// How long it lasts after each request for it.
    pub ttl: Duration,
    /// Random, and from 1 to `i64::MAX`. Only this claim has it.
    pub holder: u64,
}

/// The plain lease operations of a [`Driver`](crate::backend::Driver). None needs a deadline, any of the
/// futures may be dropped, and each request may be sent again, even while it is unanswered.
///
/// Time is the store's own. A lease that has run out is never renewed or listed.
#[async_trait]
pub trait LeaseSource: Send + Sync + 'static {
    /// Another source on the same store, whose connections and tasks are its own, and live on the
    /// runtime that calls this. Renewals use it, so that nothing which the caller does can hold them up.
    ///
    /// It must work after the driver has left, and the result closes its connections when dropped.
    async fn with_own_connections(self: Arc<Self>) -> Result<Arc<dyn LeaseSource>>;

    /// Gives a token that is higher than any earlier one for this name, or `None` if another holds it. If
    /// this holder does, it renews the lease and gives the same token. Either way the lease lasts for its
    /// `ttl` from this request, whatever an earlier copy has done.
    async fn acquire(&self, claim: &LeaseClaim) -> Result<Option<u64>>;

    /// Makes the lease last for its `ttl` from now, and says whether this holder still had it.
    async fn renew(&self, claim: &LeaseClaim) -> Result<bool>;

    /// Ends the lease, if this holder has it.
    async fn release(&self, claim: &LeaseClaim) -> Result<()>;

    /// As [`Leasing::leases`](crate::Leasing::leases).
    async fn list(&self, prefix: &str) -> Result<Leases>;

    /// Ends when the leases may differ from `seen`, at once if they do now. The default polls.
    async fn until_change(&self, seen: &Leases) -> Result<()> {
        let _ = seen;
        tokio::time::sleep(Duration::from_millis(200)).await;
        Ok(())
    }

    /// The last call on a result of [`with_own_connections`](Self::with_own_connections), when the handle
    /// is closed. Write it if dropping does not close the connections at once.
    async fn disconnect(&self) {}

    /// The runtime on which leases are acquired, renewed and released. The default is a thread that all
    /// leases of the process share. A source whose time is that of a simulation gives the simulation's runtime.
    #[doc(hidden)]
    fn runtime(&self) -> Result<tokio::runtime::Handle> {
        super::thread::renewal_runtime()
    }

    /// For [`Limits::min_lease_ttl`](crate::Limits::min_lease_ttl).
    fn min_ttl(&self) -> Duration {
        Duration::from_millis(100)
    }
}
