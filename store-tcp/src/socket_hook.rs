//! Shows the sockets that this crate makes to a process that forks.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;

static SOCKET_WATCHER: OnceLock<fn(BorrowedFd<'_>)> = OnceLock::new();

/// From now on, `watcher` is shown each listener and each connection of the store's protocol. Only
/// the first call counts. It is for a process that forks, and must know which sockets are ours.
pub fn watch_sockets(watcher: fn(BorrowedFd<'_>)) {
    let _ = SOCKET_WATCHER.set(watcher);
}

pub(crate) fn note_socket(socket: &impl AsFd) {
    if let Some(watcher) = SOCKET_WATCHER.get() {
        watcher(socket.as_fd());
    }
}
