//! Tells a forked child from its parent, and takes the parent's `tcp://` sockets away from it.
//!
//! A child that kept them would hold the port and the peers of a parent that was killed.

// Python's own fork hooks miss a fork made in C, and the C library's hook has no safe wrapper.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};

/// How many forks lie between this process and the one that loaded the module.
static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

/// For each descriptor, the inode of the last socket of ours that had it. A child can take no lock
/// and free no memory, so this is a plain table. Only the pages that are written to take memory.
static INODES: [AtomicU64; 1 << 20] = [const { AtomicU64::new(0) }; 1 << 20];
static INODES_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// Asking for the process's id is a system call, which would be half the cost of a call on `hash://`.
static ARE_FORKS_COUNTED: LazyLock<bool> = LazyLock::new(|| {
    extern "C" fn in_child() {
        FORK_DEPTH.fetch_add(1, Ordering::Relaxed);
        drop_inherited_sockets();
    }
    store_tcp::watch_sockets(note_socket);
    // SAFETY: the hook is async-signal-safe, and Python never unloads an extension module.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) == 0 }
});

/// A number for this process, which differs in a forked child.
pub(crate) fn this_process() -> u32 {
    match *ARE_FORKS_COUNTED {
        true => FORK_DEPTH.load(Ordering::Relaxed),
        false => std::process::id(),
    }
}

fn note_socket(socket: BorrowedFd<'_>) {
    let (descriptor, index) = (socket.as_raw_fd(), socket.as_raw_fd() as usize);
    if let (Some(slot), Some(inode)) = (INODES.get(index), socket_inode(descriptor)) {
        INODES_IN_USE.fetch_max(index + 1, Ordering::Relaxed);
        slot.store(inode, Ordering::Relaxed);
    }
}

fn drop_inherited_sockets() {
    let slots = INODES.iter().take(INODES_IN_USE.swap(0, Ordering::Relaxed));
    for (descriptor, slot) in (0..).zip(slots) {
        // If our socket has closed, the descriptor may be another's by now.
        let noted = slot.load(Ordering::Relaxed);
        if noted != 0 && socket_inode(descriptor) == Some(noted) {
            // SAFETY: the descriptor is ours. It stays open, on /dev/null, for the object that owns
            // it. These calls are async-signal-safe, and do nothing if the first fails.
            unsafe {
                let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
                libc::dup2(null, descriptor);
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
                libc::close(null);
            }
        }
    }
}

fn socket_inode(descriptor: RawFd) -> Option<u64> {
    let mut status = std::mem::MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` takes any number, and fills `status` if it gives 0.
    let status = unsafe {
        (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init())?
    };
    (status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino as _)
}
