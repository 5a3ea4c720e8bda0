use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use crate::Result;

type Dialling<T> = Shared<BoxFuture<'static, Result<Arc<T>>>>;

/// A connection, or the like, that is made on demand. All who want it meanwhile share one attempt,
/// which any of them drives, so a caller that is dropped holds up no other.
pub struct Redial<T>(Mutex<Option<Dialling<T>>>);

impl<T> Default for Redial<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> std::fmt::Debug for Redial<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Redial").finish_non_exhaustive()
    }
}

impl<T: Send + Sync + 'static> Redial<T> {
    /// The current one. If there is none and no attempt is under way, `dial` starts one.
    pub async fn get<Dial, Made>(&self, dial: impl FnOnce() -> Dial) -> Result<Arc<T>>
    where
        Dial: Future<Output = Result<Made>> + Send + 'static,
        Made: Into<Arc<T>>,
    {
        let dialling = {
            let mut current = self.0.lock();
            current.take_if(|dialling| matches!(dialling.peek(), Some(Err(_))));
            let start = || dial().map(|made| made.map(Made::into)).boxed().shared();
            current.get_or_insert_with(start).clone()
        };
        dialling.await
    }

    /// Forgets `broken`, unless it has been replaced already.
    pub fn discard(&self, broken: &Arc<T>) {
        self.0.lock().take_if(
            |dialling| matches!(dialling.peek(), Some(Ok(current)) if Arc::ptr_eq(current, broken)),
        );
    }

    /// Forgets the current one, and any attempt.
    pub fn clear(&self) {
        self.0.lock().take();
    }
}
