//! Learns when to check the file again: from notifications, with polling beneath them.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use notify::{Config, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use store_core::backend::Backoff;

use crate::disk::network_file_system;

/// A notification comes while the writer still holds the lock, so the first checks are close together.
const FIRST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE_IF_NOTIFIED: Duration = Duration::from_secs(1);
const LONGEST_PAUSE_IF_POLLING: Duration = Duration::from_millis(100);

pub(crate) struct Changes {
    _watcher: Option<RecommendedWatcher>,
    /// Set by the watcher and cleared by a check, so that a burst of writes notifies once.
    is_notified: Arc<AtomicBool>,
    longest_pause: Duration,
    pauses: Backoff,
    next_check: Instant,
}

impl Changes {
    /// `on_change` is called from another thread, to make the owner ask [`is_due`](Self::is_due).
    pub(crate) fn watch(path: &Path, on_change: impl Fn() + Send + 'static) -> Self {
        let is_notified = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&is_notified);
        let watcher = watcher(path, move || {
            if !flag.swap(true, Ordering::SeqCst) {
                on_change();
            }
        });
        let watcher = watcher
            .inspect_err(|cause| tracing::debug!("polling {path:?}: {cause}"))
            .ok();
        // Writes from other machines give no notification.
        let longest_pause = match watcher.is_some() && network_file_system(path).is_none() {
            true => LONGEST_PAUSE_IF_NOTIFIED,
            false => LONGEST_PAUSE_IF_POLLING,
        };
        Self {
            _watcher: watcher,
            is_notified,
            longest_pause,
            pauses: Backoff::new(FIRST_PAUSE, longest_pause),
            next_check: Instant::now(),
        }
    }

    pub(crate) fn until_next_check(&self) -> Duration {
        if self.is_notified.load(Ordering::SeqCst) {
            return Duration::ZERO;
        }
        self.next_check.saturating_duration_since(Instant::now())
    }

    /// Notes a write of the handle's own.
    pub(crate) fn note_change(&self) {
        self.is_notified.store(true, Ordering::SeqCst);
    }

    /// Whether to check the file now. If so, the check after that is planned.
    pub(crate) fn is_due(&mut self) -> bool {
        if self.is_notified.swap(false, Ordering::SeqCst) {
            self.pauses = Backoff::new(FIRST_PAUSE, self.longest_pause);
        } else if Instant::now() < self.next_check {
            return false;
        }
        self.next_check = Instant::now() + self.pauses.next_pause();
        true
    }
}

fn watcher(
    path: &Path,
    on_change: impl Fn() + Send + 'static,
) -> notify::Result<RecommendedWatcher> {
    // Opens and reads are ignored, since each check would otherwise call for the next.
    let config = Config::default().with_event_kinds(EventKindMask::CORE);
    let mut watcher = RecommendedWatcher::new(move |_| on_change(), config)?;
    watcher.watch(path, RecursiveMode::NonRecursive)?;
    Ok(watcher)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_write_notifies_and_makes_a_check_due_ahead_of_the_poll() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (on_change, notified) = mpsc::channel();
        let mut changes = Changes::watch(file.path(), move || on_change.send(()).unwrap_or(()));
        changes.next_check += Duration::from_secs(3600);
        assert!(!changes.is_due());
        std::fs::write(file.path(), "news").unwrap();
        notified.recv_timeout(test_support::PATIENCE).unwrap();
        assert!(changes.is_due());
    }
}
