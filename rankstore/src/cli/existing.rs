//! Opens a store for a command that stores nothing, and so must not create a file at a mistyped path.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{Backoff, Deadline};
use crate::{Error, ErrorKind, Registry, Result, Store, StoreUrl};

/// Fails if the store is a file that does not exist.
pub async fn open(registry: &Registry, url: StoreUrl) -> Result<Arc<dyn Store>> {
    match missing_file(&registry.resolve(url.clone())?)? {
        Some(path) => Err(Error::new(
            ErrorKind::Io,
            format!("{path:?} does not exist"),
        )),
        None => registry.open_url(url).await,
    }
}

/// Waits for another process to create the file, as a client waits for its server.
pub async fn open_once_created(registry: &Registry, url: StoreUrl) -> Result<Arc<dyn Store>> {
    let target = registry.resolve(url.clone())?;
    let deadline = Deadline::after(target.timeout()?);
    let mut pauses = Backoff::new(Duration::from_millis(1), Duration::from_millis(100));
    while let Some(path) = missing_file(&target)? {
        if deadline.run(pauses.pause()).await.is_none() || deadline.has_passed() {
            let timeout = Error::timeout(deadline.elapsed());
            return Err(timeout.with_source(format!("{path:?} does not exist")));
        }
    }
    registry.open_url(url).await
}

/// Whatever else is wrong with a path, its folder included, is for the backend to say.
fn missing_file(url: &StoreUrl) -> Result<Option<PathBuf>> {
    if !matches!(url.scheme(), "file" | "sqlite") {
        return Ok(None);
    }
    let path = url.file_path()?;
    let has_folder = path.parent().is_some_and(|folder| folder.is_dir());
    Ok((has_folder && matches!(path.try_exists(), Ok(false))).then_some(path))
}
