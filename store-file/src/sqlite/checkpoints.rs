//! Keeps the write-ahead log short.
//!
//! SQLite starts its log afresh only if all of it has been copied to the database when a write
//! begins. Its own checkpoints let other writers go on, so with several it never gets there. Past a
//! limit, each writer therefore holds back until one of them has emptied the log.

use std::time::{Duration, Instant};

use rusqlite::Connection;

use crate::engine::{Attempt, AttemptError};
use crate::transactions::LONGEST_PAUSE;

/// Twice the length at which SQLite checkpoints by itself.
pub(super) const LOG_LIMIT: u64 = 8 << 20;
/// How long writes wait for the log's readers. Another program may read for hours.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Checkpoints {
    /// When the last try failed, and how long writes have waited for readers.
    last_failure: Option<(Instant, Duration)>,
    /// The log's length when it last could not be emptied. The next try is at twice that.
    given_up_at: u64,
}

impl Checkpoints {
    /// The attempt is busy while the write should wait.
    pub(super) fn before_write(&mut self, connection: &Connection, log_len: u64) -> Attempt<()> {
        let last_failure = self.last_failure.take();
        if log_len < self.given_up_at {
            self.given_up_at = 0;
        }
        if log_len <= LOG_LIMIT.max(2 * self.given_up_at) {
            return Ok(());
        }
        let (pause, waited) = last_failure.map_or_else(Default::default, |(tried, waited)| {
            (tried.elapsed().min(LONGEST_PAUSE), waited)
        });
        let outcome = connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| {
            Ok((row.get::<_, bool>(0)?, row.get::<_, i64>(1)?))
        });
        let waited = match outcome {
            Ok((false, _)) => {
                self.given_up_at = 0;
                return Ok(());
            }
            // Another connection is checkpointing. That ends by itself, so it does not count as waiting.
            Ok((true, -1)) => waited,
            Ok((true, _)) if waited < LONGEST_WAIT => waited + pause,
            // Even after an error, such as a full disk, the log may have room for the write.
            _ => {
                self.given_up_at = log_len;
                return Ok(());
            }
        };
        self.last_failure = Some((Instant::now(), waited));
        Err(AttemptError::Busy)
    }
}
