//! SQLite remembers the locks of a process's connections. A forked child inherits that memory but not
//! the locks, so a connection that it makes to the same database could corrupt it.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use store_core::{Error, ErrorKind, Result};

use crate::disk::Identity;

/// Each open connection's process and database.
static OPEN: Mutex<Vec<(u32, Identity)>> = Mutex::new(Vec::new());

fn open() -> MutexGuard<'static, Vec<(u32, Identity)>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn refuse_inherited(path: &Path) -> Result<()> {
    let Ok(metadata) = path.metadata() else {
        return Ok(());
    };
    let is_inherited = |&(process, database): &(u32, Identity)| {
        process != std::process::id() && database == Identity::of(&metadata)
    };
    if !open().iter().any(is_inherited) {
        return Ok(());
    }
    let message = format!(
        "{path:?} was open when this process was forked, which SQLite does not allow; close it \
         first, or spawn the process"
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

/// Registers a connection as open until it is dropped.
pub(super) struct Registration(Identity);

impl Registration {
    pub(super) fn new(database: Identity) -> Self {
        open().push((std::process::id(), database));
        Self(database)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (mut open, own) = (open(), (std::process::id(), self.0));
        if let Some(index) = open.iter().position(|registration| *registration == own) {
            open.swap_remove(index);
        }
    }
}
