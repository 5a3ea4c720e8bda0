//! The server's own barrier.

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{Deadline, Effect, Extension, ExtensionRequest, Scope};
use store_core::{Error, Result, async_trait};

use super::server_calls::ServerCalls;

/// The barrier of a TCPStore server, where stock clients arrive with `TCPStore.barrier`. Servers before
/// PyTorch 2.12 have none.
///
/// It is an [extension](store_core::StoreExt::extension), so it works under a prefix too.
///
/// ```
/// # use std::time::Duration;
/// # use store_core::{Registry, StoreExt};
/// # use store_tcp::Barrier;
/// # #[tokio::main] async fn main() -> store_core::Result<()> {
/// # let mut registry = Registry::new();
/// # store_tcp::register(&mut registry);
/// let store = registry.open("tcp://127.0.0.1:0?serve=true&prefix=job-7").await?;
/// store.extension::<dyn Barrier>()?.barrier("step", 1, Duration::from_secs(60)).await?;
/// assert_eq!(store.get("step").await?, "1");
/// # Ok(()) }
/// ```
#[async_trait]
pub trait Barrier: Send + Sync {
    /// Arrives, and waits until `world_size` have arrived. The count is the ordinary value of `key`, and
    /// is never reset.
    ///
    /// Cancel safety: an arrival stays counted when the call is dropped or fails, so calling again
    /// counts twice.
    async fn barrier(&self, key: &str, world_size: u32, timeout: Duration) -> Result<()>;
}

/// The extensions of both drivers.
pub(super) fn offer_extensions(
    server: Arc<dyn ServerCalls>,
    has_barrier: bool,
    request: &ExtensionRequest,
) -> Option<Extension> {
    let barrier = |scope| {
        Arc::new(ScopedBarrier {
            server: Arc::clone(&server),
            scope,
        }) as _
    };
    (request
        .offer::<dyn Barrier>(barrier)
        .filter(|_| has_barrier))
    .or_else(|| request.offer::<dyn ServerCalls>(|_| server))
}

struct ScopedBarrier {
    server: Arc<dyn ServerCalls>,
    scope: Scope,
}

#[async_trait]
impl Barrier for ScopedBarrier {
    async fn barrier(&self, key: &str, world_size: u32, timeout: Duration) -> Result<()> {
        let arriving = async {
            let (full_key, deadline) = (self.scope.key(key)?, Deadline::for_call(timeout));
            let released = deadline
                .run(self.server.barrier(&full_key, world_size))
                .await;
            released.unwrap_or_else(|| {
                let timeout = Error::timeout(deadline.elapsed()).with_missing_keys(&[key]);
                Err(timeout.with_unknown_outcome())
            })
        };
        self.scope.until_closed(Effect::Write, arriving).await
    }
}
