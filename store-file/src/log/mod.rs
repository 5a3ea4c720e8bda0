//! `file://`: the append-only log of PyTorch's FileStore.

mod file;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod records;
mod values;

use store_core::backend::Driven;
use store_core::{Result, StoreUrl};

use crate::disk::LIMITS;
use crate::driver::FileDriver;
use file::{LogFile, Role};

/// A store in PyTorch's FileStore format, which `file://` opens. Rust and PyTorch processes can use
/// one file at the same time. It has every capability but queues and leases.
///
/// Call [`close`](store_core::Store::close) before the process ends: the file counts its open
/// handles, and the last of `world_size` to close removes it.
pub type FileStore = Driven<FileDriver<LogFile>>;

pub(crate) async fn open(url: StoreUrl) -> Result<FileStore> {
    let path = url.file_path()?;
    let world_size = url.world_size()?;
    let role = match url.is_visitor() {
        true => Role::Visitor,
        false => Role::Member { world_size },
    };
    let (info, to_open) = (url.finish()?.with_limits(LIMITS), path.clone());
    let open = move |wakeups, locker| LogFile::open(&to_open, role, wakeups, locker);
    Ok(Driven::new(
        FileDriver::open(&path, &info, open).await?,
        info,
    ))
}
