//! Moments by the wall clock, as a job's history keeps and shows them.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// The last moment that RFC 3339 can write.
const LATEST: u64 = 253_402_300_799_000;

/// Milliseconds since 1970. It displays as RFC 3339 does, in UTC, to the second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    /// By this machine's clock.
    pub fn now() -> Self {
        Self(
            SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_millis() as u64,
        )
    }

    pub(crate) fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_millis() as u64))
    }

    /// Zero if `earlier` is later, as it can be by another machine's clock.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(self.0.min(LATEST));
        f.pad(&humantime::format_rfc3339_seconds(time).to_string())
    }
}

/// To the nearest second, as in `1h 31m 48s`.
pub fn format_span(span: Duration) -> String {
    let seconds = span.saturating_add(Duration::from_millis(500)).as_secs();
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}
