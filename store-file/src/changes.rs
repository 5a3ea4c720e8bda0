//! Learns when to look at the file again: from notifications, with polling beneath them.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use notify::{Config, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use store_core::backend::Backoff;

use crate::disk::network_file_system;

/// A notification comes while the writer still holds the lock, so the first looks are close together.
const FIRST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE_IF_NOTIFIED: Duration = Duration::from_secs(1);
const LONGEST_PAUSE_IF_POLLING: Duration = Duration::from_millis(100);

pub(crate) struct Changes {
    _watcher: Option<RecommendedWatcher>,
    /// Set by the watcher and cleared by a look, so that a burst of writes rings once.
    has_rung: Arc<AtomicBool>,
    longest_pause: Duration,
    pauses: Backoff,
    next_look: Instant,
}

impl Changes {
    /// `ring` is called from another thread, to make the owner ask [`is_due`](Self::is_due).
    pub(crate) fn watch(path: &Path, ring: impl Fn() + Send + 'static) -> Self {
        let has_rung = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&has_rung);
        let watcher = watcher(path, move || {
            if !flag.swap(true, Ordering::SeqCst) {
                ring();
            }
        });
        let watcher = watcher
            .inspect_err(|cause| tracing::debug!("polling {}: {cause}", path.display()))
            .ok();
        // Writes from other machines give no notification.
        let longest_pause = match watcher.is_some() && network_file_system(path).is_none() {
            true => LONGEST_PAUSE_IF_NOTIFIED,
            false => LONGEST_PAUSE_IF_POLLING,
        };
        Self {
            _watcher: watcher,
            has_rung,
            longest_pause,
            pauses: Backoff::new(FIRST_PAUSE, longest_pause),
            next_look: Instant::now(),
        }
    }

    pub(crate) fn until_next_look(&self) -> Duration {
        if self.has_rung.load(Ordering::SeqCst) {
            return Duration::ZERO;
        }
        self.next_look.saturating_duration_since(Instant::now())
    }

    /// For a write of the handle's own.
    pub(crate) fn note_change(&self) {
        self.has_rung.store(true, Ordering::SeqCst);
    }

    /// Whether to look now. If so, the look after that is planned.
    pub(crate) fn is_due(&mut self) -> bool {
        if self.has_rung.swap(false, Ordering::SeqCst) {
            self.pauses = Backoff::new(FIRST_PAUSE, self.longest_pause);
        } else if Instant::now() < self.next_look {
            return false;
        }
        self.next_look = Instant::now() + self.pauses.next_pause();
        true
    }
}

fn watcher(
    path: &Path,
    on_change: impl Fn() + Send + 'static,
) -> notify::Result<RecommendedWatcher> {
    // Without opens and reads, or each look would call for the next.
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
    fn a_write_rings_and_makes_a_look_due_ahead_of_the_poll() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (ring, rung) = mpsc::channel();
        let mut changes = Changes::watch(file.path(), move || ring.send(()).unwrap_or(()));
        changes.next_look += Duration::from_secs(3600);
        assert!(!changes.is_due());
        std::fs::write(file.path(), "news").unwrap();
        rung.recv_timeout(test_support::PATIENCE).unwrap();
        assert!(changes.is_due());
    }
}
