//! Why connections are dropped, counted and logged.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::protocol::c10d::DecodeError;
use crate::protocol::native::{BadFrame, RefusalKind, Refused};

/// Of each reason, this many are logged in a window, and the rest are summed up.
const LINES_PER_WINDOW: u64 = 10;
const WINDOW: Duration = Duration::from_secs(10);

/// Why the server ends a connection.
#[derive(Debug, thiserror::Error)]
pub(super) enum Dropped {
    #[error(transparent)]
    Undecodable(#[from] DecodeError),
    #[error(transparent)]
    Broken(#[from] io::Error),
    #[error(transparent)]
    BadFrame(#[from] BadFrame),
    /// PyTorch's protocol has no gentler way to say no.
    #[error("{}", .0.cause)]
    Refused(Refused),
    /// It is no fault, and is neither counted nor logged.
    #[error("its session has ended, or has a newer connection")]
    Unneeded,
    #[error("memory is past the limit of {limit} bytes, and it held the most, {held} bytes")]
    Evicted { held: usize, limit: usize },
    #[error("the upstream is lost: {0}")]
    Upstream(String),
    #[error("its address is not allowed")]
    NotAllowed,
    #[error("the limit of {0} connections is reached")]
    TooMany(usize),
    #[error("it did not finish its handshake in {0:?}")]
    SlowHandshake(Duration),
    #[error("it is plain, but this server requires TLS")]
    Plain,
    #[error("{0}")]
    Tls(String),
}

/// All that [`Dropped::label`] gives.
const LABELS: [&str; 10] = [
    "connections",
    "dead_peer",
    "handshake_timeout",
    "lost",
    "memory",
    "not_allowed",
    "protocol",
    "tls",
    "too_large",
    "upstream",
];

impl Dropped {
    fn label(&self) -> &'static str {
        match self {
            Self::Undecodable(DecodeError::TooLarge { .. }) => "too_large",
            Self::Refused(refused) => match refused.kind() {
                RefusalKind::TooLarge => "too_large",
                RefusalKind::Full => "memory",
                RefusalKind::Other | RefusalKind::Forgotten => "upstream",
                _ => "protocol",
            },
            Self::Upstream(_) => "upstream",
            Self::Unneeded => "lost",
            Self::Undecodable(DecodeError::Tls) | Self::Plain | Self::Tls(_) => "tls",
            Self::Undecodable(_) | Self::BadFrame(_) => "protocol",
            Self::Broken(cause) => match cause.kind() {
                io::ErrorKind::TimedOut | io::ErrorKind::HostUnreachable => "dead_peer",
                io::ErrorKind::InvalidData => "tls",
                _ => "lost",
            },
            Self::Evicted { .. } => "memory",
            Self::NotAllowed => "not_allowed",
            Self::TooMany(_) => "connections",
            Self::SlowHandshake(_) => "handshake_timeout",
        }
    }
}

#[derive(Default)]
struct DropCount {
    total: u64,
    in_window: u64,
}

#[derive(Default)]
pub(super) struct Drops(Mutex<BTreeMap<&'static str, DropCount>>);

impl Drops {
    pub(super) fn note(self: &Arc<Self>, peer: SocketAddr, reason: &Dropped) {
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
        LABELS.map(|label| (label.to_owned(), total(label))).into()
    }
}
