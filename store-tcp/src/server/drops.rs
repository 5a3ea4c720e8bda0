//! Counts and logs the connections that are dropped.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use store_proto::server::Dropped;

/// Of each reason, this many are logged in a window, and the rest are summed up.
const LINES_PER_WINDOW: u64 = 10;
const WINDOW: Duration = Duration::from_secs(10);

#[derive(Default)]
struct DropCount {
    total: u64,
    in_window: u64,
}

#[derive(Default)]
pub(super) struct Drops(Mutex<BTreeMap<&'static str, DropCount>>);

impl Drops {
    pub(super) fn note(self: &Arc<Self>, peer: SocketAddr, reason: &Dropped) {
        if matches!(reason, Dropped::Unneeded) {
            return;
        }
        let (label, mut counts) = (reason.label(), self.0.lock());
        let count = counts.entry(label).or_default();
        count.total += 1;
        count.in_window += 1;
        if count.in_window == 1 {
            tokio::spawn(Arc::clone(self).end_window(label));
        }
        match label {
            _ if count.in_window > LINES_PER_WINDOW => {}
            // A client that exits often does so with a reset.
            "lost" => tracing::debug!("lost the connection from {peer}: {reason}"),
            _ => tracing::warn!("dropped the connection from {peer}: {reason}"),
        }
    }

    async fn end_window(self: Arc<Self>, label: &'static str) {
        tokio::time::sleep(WINDOW).await;
        let dropped = std::mem::take(&mut self.0.lock().entry(label).or_default().in_window);
        if dropped > LINES_PER_WINDOW && label != "lost" {
            let more = dropped - LINES_PER_WINDOW;
            tracing::warn!("dropped {more} more connections in {WINDOW:?}, for the reason {label}");
        }
    }

    pub(super) fn totals(&self) -> BTreeMap<String, u64> {
        let counts = self.0.lock();
        let total = |label| counts.get(label).map_or(0, |count| count.total);
        Dropped::LABELS
            .map(|label| (label.to_owned(), total(label)))
            .into()
    }
}
