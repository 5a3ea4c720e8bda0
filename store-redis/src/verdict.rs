//! The result of waiting for replicas, and how the writes on one connection share that wait.

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, WeakShared};
use parking_lot::Mutex;
use store_core::Result;

/// What is known of the writes that a connection has made.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    Safe,
    /// The writes have no replica, and too few sentinels or nodes say who the master is.
    Doubtful,
    /// The address may lead elsewhere by now, so the writes must be sent on a new connection.
    Redial,
    /// The writes are safe, but the next ones must be sent on a new connection.
    SafeUntilRedial,
}

type Checking = BoxFuture<'static, Result<Verdict>>;

/// The check that is under way on a connection. Writes share checks, so a thousand at once wait about
/// as long as one.
#[derive(Default)]
pub(crate) struct SharedChecks(Mutex<Option<WeakShared<Checking>>>);

impl SharedChecks {
    /// The verdict of a check that begins after this call. `start` begins it, unless another write does.
    pub(crate) async fn join(&self, start: impl FnOnce() -> Checking) -> Result<Verdict> {
        let ongoing = |check: &Option<WeakShared<Checking>>| {
            let check = check.as_ref().and_then(WeakShared::upgrade);
            check.filter(|check| check.peek().is_none())
        };
        // A check that is already under way began too early to cover the caller's write.
        let earlier = ongoing(&self.0.lock());
        if let Some(earlier) = earlier {
            earlier.await?;
        }
        let check = {
            let mut under_way = self.0.lock();
            ongoing(&under_way).unwrap_or_else(|| {
                let check = start().shared();
                *under_way = check.downgrade();
                check
            })
        };
        check.await
    }
}
