//! Tells a forked child from its parent.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

/// How many forks lie between this process and the one that loaded the module.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Asking for the process's id is a system call, which would be half the cost of a call on `hash://`.
/// Python's own fork hooks miss a fork made in C.
#[allow(unsafe_code)]
static ARE_FORKS_COUNTED: LazyLock<bool> = LazyLock::new(|| {
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the hook is async-signal-safe, and Python never unloads an extension module.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) == 0 }
});

/// A number that differs in a child.
pub(crate) fn this_process() -> u32 {
    match *ARE_FORKS_COUNTED {
        true => GENERATION.load(Ordering::Relaxed),
        false => std::process::id(),
    }
}
