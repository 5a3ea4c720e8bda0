//! The one thread on which a process renews its leases.

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};

use crate::{Error, ErrorKind, Result};

/// With the id of its process, since a forked child has no such thread.
static RUNTIME: Mutex<Option<(u32, Handle)>> = Mutex::new(None);

pub(super) fn renewal_runtime() -> Result<Handle> {
    let (process, mut current) = (std::process::id(), RUNTIME.lock());
    if let Some((_, handle)) = current.as_ref().filter(|(owner, _)| *owner == process) {
        return Ok(handle.clone());
    }
    let failed = |cause| {
        Error::new(ErrorKind::Io, "cannot start the thread that renews leases").with_source(cause)
    };
    let runtime = Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(failed)?;
    let (handle, thread) = (
        runtime.handle().clone(),
        std::thread::Builder::new().name("rankstore-leases".into()),
    );
    thread
        .spawn(move || runtime.block_on(std::future::pending::<()>()))
        .map_err(failed)?;
    // The parent's runtime must not be dropped here: its poller is shared with the parent.
    std::mem::forget(current.replace((process, handle.clone())));
    Ok(handle)
}
