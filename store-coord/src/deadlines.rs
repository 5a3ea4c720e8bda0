//! One deadline for the several calls that a recipe makes on the store.

use std::time::Duration;

use store_core::backend::Deadline;
use store_core::{Error, ErrorKind, Result, Store};

/// Gives several calls on `store` one deadline.
pub(crate) async fn within<T>(
    store: &dyn Store,
    timeout: Duration,
    calls: impl Future<Output = Result<T>>,
) -> Result<T> {
    let deadline = Deadline::for_call(timeout);
    let outcome = deadline.run(calls).await;
    let outcome = outcome.unwrap_or_else(|| Err(Error::timeout(deadline.elapsed())));
    outcome.map_err(|error| error.with_store(store.info().url()))
}

/// As [`within`], for calls that write. Whichever of them fails, an earlier one may have been applied,
/// and the deadline may have cut one short.
pub(crate) async fn writing_within<T>(
    store: &dyn Store,
    timeout: Duration,
    calls: impl Future<Output = Result<T>>,
) -> Result<T> {
    let outcome = within(store, timeout, calls).await;
    outcome.map_err(|error| match error.kind() {
        ErrorKind::TooLarge | ErrorKind::Superseded | ErrorKind::Expired => error,
        _ => error.with_unknown_outcome(),
    })
}
