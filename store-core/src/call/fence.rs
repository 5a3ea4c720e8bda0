//! Answers that count only while a namespace is still in use.

use std::time::Duration;

use async_trait::async_trait;

use super::{Deadline, Effect, overdue};
use crate::{ErrorKind, Result};

/// Guards a namespace whose keys others delete once it is out of use. See
/// [`PrefixStore::with_fence`](crate::PrefixStore::with_fence).
#[doc(hidden)]
#[async_trait]
pub trait Fence: std::fmt::Debug + Send + Sync {
    /// Succeeds if the namespace was in use, and so whole, when this was called. If it is out of use, this
    /// fails as [`Aborted`](ErrorKind::Aborted). It has no deadline.
    async fn check(&self) -> Result<()>;
}

/// Gives the outcome of `call`, which takes up to `timeout`, if `fence` holds after it.
pub(crate) async fn fenced<T>(
    fence: &dyn Fence,
    effect: Effect,
    timeout: Duration,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    let deadline = Deadline::after(timeout);
    if effect == Effect::Write {
        // Spares most of the writes that would have to be deleted again.
        check(fence, Effect::Read, deadline).await?;
    }
    match call.await {
        Ok(answer) => check(fence, effect, deadline).await.map(|()| answer),
        Err(error) => match check(fence, effect, Deadline::grace()).await {
            Err(ended) if ended.kind() == ErrorKind::Aborted => Err(ended),
            _ => Err(error),
        },
    }
}

/// It gets its grace even if the process was frozen past the `deadline`.
pub(crate) async fn check(fence: &dyn Fence, effect: Effect, deadline: Deadline) -> Result<()> {
    let checking = Deadline::for_call(deadline.remaining()).run(fence.check());
    match (checking.await, effect) {
        (None, _) => Err(overdue(&deadline, effect)),
        (Some(Err(error)), Effect::Write) => Err(error.with_unknown_outcome()),
        (Some(outcome), _) => outcome,
    }
}
