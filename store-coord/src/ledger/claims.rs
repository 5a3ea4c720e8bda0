//! The claims of a run without a ttl. Nobody else would get the items of a claim that is dropped or cannot be
//! confirmed, so the handle keeps them for its next claim.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use store_core::Result;

use super::run::Run;

/// A move of the cursor, which gives the positions that it passed.
type Advance = Shared<BoxFuture<'static, Result<Range<u64>>>>;

/// The advances whose items no caller has got.
#[derive(Default)]
pub(super) struct Claims(Mutex<Vec<Advance>>);

/// Keeps its advance for the next claim if it is dropped.
struct AdvanceGuard<'a> {
    claims: &'a Claims,
    advance: Option<Advance>,
}

impl Drop for AdvanceGuard<'_> {
    fn drop(&mut self) {
        let Some(advance) = self.advance.take() else {
            return;
        };
        if let (None, Ok(runtime)) = (advance.peek(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(advance.clone());
        }
        // A failure that is known by now has been reported.
        if !matches!(advance.peek(), Some(Err(_))) {
            self.claims.0.lock().push(advance);
        }
    }
}

impl Claims {
    pub(super) async fn claim(&self, run: &Arc<Run>, count: usize) -> Result<Vec<u64>> {
        loop {
            let kept = self.0.lock().pop();
            let advance = kept.unwrap_or_else(|| {
                let run = Arc::clone(run);
                async move { run.advance(count).await }.boxed().shared()
            });
            let mut guard = AdvanceGuard {
                claims: self,
                advance: Some(advance.clone()),
            };
            let Range { start, end } = run.checked(advance).await?;
            let split = end.min(start.saturating_add(count as u64));
            guard.advance = (split < end.min(run.to_do.end))
                .then(|| std::future::ready(Ok(split..end)).boxed().shared());
            if start < run.to_do.end || self.0.lock().is_empty() {
                return Ok(run.to_do.at(start..split).flatten().collect());
            }
        }
    }
}

impl fmt::Debug for Claims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Claims({} kept)", self.0.lock().len())
    }
}
