use crate::{Error, ErrorKind, Result};

/// Runs work that blocks, such as reading a file, on a thread of its own.
#[doc(hidden)]
pub async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let stopped = |_| Error::new(ErrorKind::Closed, "the runtime is shutting down");
    tokio::task::spawn_blocking(work).await.map_err(stopped)?
}
