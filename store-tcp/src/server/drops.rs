//! Why connections are dropped, counted and logged.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::wire::DecodeError;

/// Of each reason, this many are logged in a window, and the rest are summed up.
const LINES_PER_WINDOW: u64 = 10;
const WINDOW: Duration = Duration::from_secs(10);

/// The protocol has no gentler way to say no.
#[derive(Debug, thiserror::Error)]
pub(super) enum Dropped {
    #[error(transparent)]
    Undecodable(#[from] DecodeError),
    #[error(transparent)]
    Broken(#[from] io::Error),
    #[error("it added to the key {0:?}, whose value is not an integer")]
    NotAnInteger(String),
    #[error("it wrote to the server's own key, rankstore/hello")]
    ReservedKey,
    #[error("its append would make a value of {len} bytes, past the limit of {limit}")]
    LongAppend { len: usize, limit: usize },
    #[error("its write would take the stored data past {0} bytes, its share of the memory limit")]
    Full(usize),
    #[error("memory is past the limit of {limit} bytes, and it held the most, {held} bytes")]
    Evicted { held: usize, limit: usize },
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
const LABELS: [&str; 9] = [
    "connections",
    "dead_peer",
    "handshake_timeout",
    "lost",
    "memory",
    "not_allowed",
    "protocol",
    "tls",
    "too_large",
];

impl Dropped {
    fn label(&self) -> &'static str {
        match self {
            Self::Undecodable(DecodeError::TooLarge { .. }) | Self::LongAppend { .. } => {
                "too_large"
            }
            Self::Undecodable(DecodeError::Tls) | Self::Plain | Self::Tls(_) => "tls",
            Self::Undecodable(_) | Self::NotAnInteger(_) | Self::ReservedKey => "protocol",
            Self::Broken(cause) => match cause.kind() {
                io::ErrorKind::TimedOut | io::ErrorKind::HostUnreachable => "dead_peer",
                io::ErrorKind::InvalidData => "tls",
                _ => "lost",
            },
            Self::Full(_) | Self::Evicted { .. } => "memory",
            Self::NotAllowed => "not_allowed",
            Self::TooMany(_) => "connections",
            Self::SlowHandshake(_) => "handshake_timeout",
        }
    }
}

#[derive(Default)]
struct Tally {
    total: u64,
    in_window: u64,
}

#[derive(Default)]
pub(super) struct Drops(Mutex<BTreeMap<&'static str, Tally>>);

impl Drops {
    pub(super) fn note(self: &Arc<Self>, peer: SocketAddr, reason: &Dropped) {
        let (label, mut tallies) = (reason.label(), self.0.lock());
        let tally = tallies.entry(label).or_default();
        tally.total += 1;
        tally.in_window += 1;
        if tally.in_window == 1 {
            tokio::spawn(Arc::clone(self).end_window(label));
        }
        match label {
            _ if tally.in_window > LINES_PER_WINDOW => {}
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

    pub(super) fn totals(&self) -> [(&'static str, u64); LABELS.len()] {
        let tallies = self.0.lock();
        LABELS.map(|label| (label, tallies.get(label).map_or(0, |tally| tally.total)))
    }
}
