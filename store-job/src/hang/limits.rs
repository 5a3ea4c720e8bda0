//! How long workers may wait for each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// After how long without progress a job's stall is reported, and ends its attempt. The default is never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StallLimits {
    /// `stall_warning`.
    pub warning: Option<Duration>,
    /// `stall_restart`.
    pub restart: Option<Duration>,
}

impl StallLimits {
    /// The time after which a stall counts.
    pub(crate) fn first(self) -> Option<Duration> {
        self.warning.into_iter().chain(self.restart).min()
    }

    /// How often the workers' collectives are counted.
    pub(crate) fn tick(self) -> Duration {
        let tenth = self.first().unwrap_or(Duration::MAX) / 10;
        tenth.clamp(Duration::from_millis(100), Duration::from_secs(1))
    }
}
