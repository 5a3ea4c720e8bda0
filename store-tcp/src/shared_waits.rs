//! Lets the tasks of a handle that wait for the same keys share one wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared};
use hashbrown::HashMap;
use parking_lot::Mutex;
use store_core::Result;

type WaitFuture = BoxFuture<'static, Result<()>>;
type KeySet = Arc<[Box<str>]>;

/// The waits in progress, by their sorted keys.
#[derive(Default)]
pub(crate) struct SharedWaits {
    by_keys: Mutex<HashMap<KeySet, (u64, WeakShared<WaitFuture>)>>,
    next_id: AtomicU64,
}

/// Unlists a wait when it ends, or when the last task that wanted it leaves.
struct Listed {
    waits: Arc<SharedWaits>,
    keys: KeySet,
    id: u64,
}

impl Drop for Listed {
    fn drop(&mut self) {
        let mut by_keys = self.waits.by_keys.lock();
        if by_keys
            .get(&self.keys)
            .is_some_and(|(id, _)| *id == self.id)
        {
            by_keys.remove(&self.keys);
        }
    }
}

impl SharedWaits {
    /// The wait for these keys. If there is none, `start` makes it.
    pub(crate) fn join<Wait>(
        self: &Arc<Self>,
        keys: &[&str],
        start: impl FnOnce(KeySet) -> Wait,
    ) -> Shared<WaitFuture>
    where
        Wait: Future<Output = Result<()>> + Send + 'static,
    {
        let mut keys = keys.to_vec();
        keys.sort_unstable();
        keys.dedup();
        let keys: KeySet = keys.into_iter().map(Box::from).collect();

        let mut by_keys = self.by_keys.lock();
        if let Some(wait) = by_keys.get(&keys).and_then(|(_, wait)| wait.upgrade()) {
            return wait;
        }
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let listed = Listed {
            waits: Arc::clone(self),
            keys: Arc::clone(&keys),
            id,
        };
        let wait = start(Arc::clone(&keys)).inspect(|_| drop(listed));
        let wait = wait.boxed().shared();
        if let Some(weak) = wait.downgrade() {
            by_keys.insert(keys, (id, weak));
        }
        wait
    }
}
