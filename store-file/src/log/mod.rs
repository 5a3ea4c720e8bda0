//! `file://`: the append-only log of PyTorch's FileStore.

mod file;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod records;

use std::sync::Arc;

use store_core::backend::Departure;
use store_core::{Result, StoreUrl};

use crate::handle::Handle;
use file::{LogFile, Role};

/// A store in PyTorch's FileStore format, which `file://` opens. Rust and PyTorch processes can use
/// one file at the same time. It has every capability but queues.
///
/// Call [`close`](store_core::Store::close) before the process ends: the file counts its open
/// handles, and the last of `world_size` to close removes it.
pub struct FileStore {
    handle: Arc<Handle<LogFile>>,
    departure: Departure,
}

impl FileStore {
    pub(crate) async fn open(url: StoreUrl) -> Result<Self> {
        let path = url.file_path()?;
        let world_size = url.world_size()?;
        let role = match url.is_visitor() {
            true => Role::Visitor,
            false => Role::Member { world_size },
        };
        let to_open = path.clone();
        let open = move |wakeups| LogFile::open(&to_open, role, wakeups);
        let handle = Handle::open(&path, url.finish()?, open).await?;
        let leaving = Arc::clone(&handle);
        let departure = Departure::spawn(async move {
            leaving.life.closed().await;
            leaving.leave().await
        });
        Ok(Self { handle, departure })
    }
}

impl_store!(FileStore {});
