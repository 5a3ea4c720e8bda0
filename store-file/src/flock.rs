//! Takes `flock` locks without blocking the caller.
//!
//! PyTorch's processes wait for the lock in the kernel, so while they are busy a poll may never
//! find it free. A blocking `flock` has no deadline, so a thread of its own makes that call, and hands
//! the lock to the worker. Polling goes on meanwhile, since NFS can be slow to wake a waiter.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use store_core::backend::Effect;

/// Handing the lock from thread to thread is slow, so ordinary contention is left to polling.
const QUEUE_AFTER: Duration = Duration::from_millis(5);

/// A descriptor that holds the lock.
pub(crate) struct Locked(pub(crate) File);

impl Drop for Locked {
    fn drop(&mut self) {
        // Closing is not enough while a child that was forked meanwhile has a copy.
        let _ = flock(&self.0, FlockOperation::Unlock);
    }
}

/// A lock that a thread has waited for. [`Locker::try_lock`] can take it until this is dropped, which
/// releases it.
pub(crate) type Grant = Arc<Mutex<Option<Locked>>>;

/// The wait for one kind of lock.
#[derive(Default)]
struct LockWait {
    since: Option<Instant>,
    /// This is alive while a thread waits, so that there is at most one.
    grant: Weak<Mutex<Option<Locked>>>,
}

pub(crate) struct Locker {
    shared: RefCell<LockWait>,
    exclusive: RefCell<LockWait>,
    on_grant: Arc<dyn Fn(Grant) + Send + Sync>,
}

impl Locker {
    /// `on_grant` is called from another thread, to make the owner try again.
    pub(crate) fn new(on_grant: impl Fn(Grant) + Send + Sync + 'static) -> Self {
        Self {
            shared: RefCell::default(),
            exclusive: RefCell::default(),
            on_grant: Arc::new(on_grant),
        }
    }

    /// Gives `None` if the lock is busy.
    pub(crate) fn try_lock(&self, file: File, effect: Effect) -> io::Result<Option<Locked>> {
        use FlockOperation::*;
        let (wait, polling, blocking) = match effect {
            Effect::Read => (&self.shared, NonBlockingLockShared, LockShared),
            Effect::Write => (&self.exclusive, NonBlockingLockExclusive, LockExclusive),
        };
        let mut wait = wait.borrow_mut();
        let since = wait.since.take();
        let grant = wait.grant.upgrade();
        if let Some(locked) = grant.as_ref().and_then(|grant| grant.lock().ok()?.take()) {
            wait.grant = Weak::new();
            return Ok(Some(locked));
        }
        match flock(&file, polling) {
            Ok(()) => return Ok(Some(Locked(file))),
            // SMB says EACCES.
            Err(Errno::WOULDBLOCK | Errno::ACCESS | Errno::INTR) => {}
            Err(cause) => return Err(cause.into()),
        }
        let since = wait.since.insert(since.unwrap_or_else(Instant::now));
        if grant.is_none() && since.elapsed() >= QUEUE_AFTER {
            wait.grant = self.queue(file, blocking);
        }
        Ok(None)
    }

    /// If the thread cannot start or is refused, polling finds the lock or the cause.
    fn queue(&self, file: File, blocking: FlockOperation) -> Weak<Mutex<Option<Locked>>> {
        let (grant, on_grant) = (Grant::default(), Arc::clone(&self.on_grant));
        let awaited = Arc::downgrade(&grant);
        let thread = std::thread::Builder::new().name("rankstore-lock".into());
        let _ = thread.spawn(move || {
            if flock(&file, blocking).is_ok() {
                let locked = Some(Locked(file));
                drop(grant.lock().map(|mut slot| *slot = locked));
                on_grant(grant);
            }
        });
        awaited
    }
}
