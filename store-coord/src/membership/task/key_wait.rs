use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, pending};
use store_core::Store;

/// A wait for a key, which is kept up from one step to the next.
pub(super) struct KeyWait(pub(super) String, BoxFuture<'static, bool>);

impl KeyWait {
    pub(super) fn new(store: &Arc<dyn Store>, key: String) -> Self {
        let (store, awaited) = (Arc::clone(store), key.clone());
        Self(
            key,
            async move { store.wait_for(&[&awaited], Duration::MAX).await.is_ok() }.boxed(),
        )
    }

    /// It ends once for each key. After a failure, it waits until it is replaced.
    pub(super) async fn came(&mut self) {
        let has_come = (&mut self.1).await;
        self.1 = pending().boxed();
        if !has_come {
            self.0.clear();
            pending().await
        }
    }
}
