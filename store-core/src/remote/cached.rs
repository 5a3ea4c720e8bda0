use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use crate::Result;

type Making<T> = Shared<BoxFuture<'static, Result<Arc<T>>>>;

/// A connection, or the like, that is made on demand. All who want it meanwhile share one attempt,
/// which any of them drives, so a caller that is dropped holds up no other.
pub struct Cached<T>(Mutex<Option<Making<T>>>);

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> std::fmt::Debug for Cached<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cached").finish_non_exhaustive()
    }
}

impl<T: Send + Sync + 'static> Cached<T> {
    /// The current value. If there is none and no attempt is under way, `make` starts one.
    pub async fn get<Make, Made>(&self, make: impl FnOnce() -> Make) -> Result<Arc<T>>
    where
        Make: Future<Output = Result<Made>> + Send + 'static,
        Made: Into<Arc<T>>,
    {
        let making = {
            let mut current = self.0.lock();
            current.take_if(|making| matches!(making.peek(), Some(Err(_))));
            let start = || make().map(|made| made.map(Made::into)).boxed().shared();
            current.get_or_insert_with(start).clone()
        };
        making.await
    }

    /// Forgets `broken`, unless it has been replaced already.
    pub fn discard(&self, broken: &Arc<T>) {
        self.0.lock().take_if(
            |making| matches!(making.peek(), Some(Ok(current)) if Arc::ptr_eq(current, broken)),
        );
    }

    /// As [`clear`](Self::clear), and gives the current value.
    pub(crate) fn take(&self) -> Option<Arc<T>> {
        self.0.lock().take()?.peek()?.clone().ok()
    }

    /// Forgets an attempt that is under way.
    pub(crate) fn abandon(&self) {
        self.0.lock().take_if(|making| making.peek().is_none());
    }

    /// Forgets the current value, and any attempt.
    pub fn clear(&self) {
        self.0.lock().take();
    }
}
