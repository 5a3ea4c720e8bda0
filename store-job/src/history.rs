//! A job's attempts, as they are kept after its end. This is stored data: `docs/formats.md` has the format.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use store_core::{Error, ErrorKind, Result, Store};

use crate::cause::Cause;
use crate::hang::LastStall;
use crate::time::Time;

const VERSION: u64 = 1;
const ATTEMPTS_KEPT: usize = 100;

/// One attempt of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// When the job was launched. Attempts count from 1 again if it is run again.
    pub launched: Time,
    /// The attempt's number.
    pub attempt: u64,
    /// When it formed.
    pub began: Time,
    /// When it was found to have ended. That is entered together with the cause.
    pub ended: Option<Time>,
    /// How many nodes it had.
    pub nodes: u32,
    /// `None` if it has not ended, or has succeeded.
    pub cause: Option<Cause>,
    /// Its latest stall, if it has had one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stall: Option<LastStall>,
}

impl Entry {
    /// Of two accounts of one attempt, the later has the greater.
    fn completeness(&self) -> (bool, Option<usize>) {
        let message = |cause: &Cause| cause.message.as_ref().map_or(0, String::len);
        (self.ended.is_some(), self.cause.as_ref().map(message))
    }
}

/// The last attempts of a job, the oldest first. It displays as a table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct History {
    attempts: Vec<Entry>,
    /// Whether the job's agents have all died.
    #[serde(skip)]
    pub(crate) is_abandoned: bool,
}

pub(crate) fn history_key(id: &str) -> String {
    format!("torchrun/history/{id}")
}

impl History {
    /// The oldest first.
    pub fn attempts(&self) -> &[Entry] {
        &self.attempts
    }

    /// Takes in other accounts, in any order.
    pub(crate) fn merge(&mut self, entries: impl IntoIterator<Item = Entry>) {
        let key = |entry: &Entry| (entry.launched, entry.attempt);
        for entry in entries {
            match self.attempts.binary_search_by_key(&key(&entry), key) {
                Ok(at) => {
                    let known = &mut self.attempts[at];
                    // Only node 0 knows of stalls.
                    let stall = known.stall.take().max(entry.stall.clone());
                    if entry.completeness() > known.completeness() {
                        *known = entry;
                    }
                    let has_succeeded = known.ended.is_some() && known.cause.is_none();
                    known.stall = stall.map(|stall| LastStall {
                        has_cleared: stall.has_cleared || has_succeeded,
                        ..stall
                    });
                }
                Err(at) => self.attempts.insert(at, entry),
            }
        }
        (self.attempts).drain(..self.attempts.len().saturating_sub(ATTEMPTS_KEPT));
    }

    /// Those of the launch at this time.
    pub(crate) fn of_launch(&self, launched: Time) -> Self {
        let attempts = self
            .attempts
            .iter()
            .filter(|entry| entry.launched == launched);
        Self {
            attempts: attempts.cloned().collect(),
            ..*self
        }
    }

    /// As `rankstore history --json` shows it.
    pub fn to_json(&self) -> Value {
        let entries = self.attempts.iter().map(|entry| {
            let mut shown = json!({
                "attempt": entry.attempt,
                "began": entry.began.to_string(),
                "ended": entry.ended.map(|ended| ended.to_string()),
                "nodes": entry.nodes,
                "cause": entry.cause,
            });
            if let Some(stall) = &entry.stall {
                shown["stall"] = json!({
                    "began": stall.began.to_string(),
                    "seconds": stall.seen.since(stall.began).as_secs_f64(),
                    "has_cleared": stall.has_cleared,
                    "verdict": stall.verdict,
                });
            }
            shown
        });
        entries.collect()
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let corrupt = |cause| {
            Error::new(ErrorKind::CorruptData, "the job's history cannot be read")
                .with_source(cause)
        };
        let stored: Value = serde_json::from_slice(bytes).map_err(corrupt)?;
        if stored["version"] != VERSION {
            let message = format!(
                "the job's history has version {}, and this release reads only version {VERSION}",
                stored["version"].as_u64().unwrap_or(0)
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Self::deserialize(stored).map_err(corrupt)
    }

    /// `None` if the store has no history of this job.
    pub(crate) async fn load(store: &dyn Store, id: &str) -> Result<Option<Self>> {
        let stored = store.try_get(&history_key(id)).await?;
        stored.as_deref().map(Self::parse).transpose()
    }

    /// Makes both this and the stored history the merger of the two.
    pub(crate) async fn save(&mut self, store: &dyn Store, id: &str) -> Result<()> {
        let key = history_key(id);
        let mut bytes = store.try_get(&key).await?;
        loop {
            let stored = bytes
                .as_deref()
                .map(Self::parse)
                .transpose()?
                .unwrap_or_default();
            let own = std::mem::replace(self, stored.clone());
            self.merge(own.attempts);
            if *self == stored {
                return Ok(());
            }
            let desired = json!({"version": VERSION, "attempts": self.attempts}).to_string();
            bytes = store
                .compare_set(&key, &bytes.unwrap_or_default(), desired.as_bytes())
                .await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(launched: u64, attempt: u64, ended: Option<u64>) -> Entry {
        Entry {
            launched: Time(launched),
            attempt,
            began: Time(1),
            ended: ended.map(Time),
            nodes: 1,
            cause: None,
            stall: None,
        }
    }

    #[test]
    fn an_account_that_comes_late_takes_nothing_away() {
        let accounts = [
            entry(9, 1, None),
            entry(5, 2, Some(3)),
            entry(5, 2, None),
            entry(5, 1, Some(2)),
        ];
        let (mut forwards, mut backwards) = (History::default(), History::default());
        forwards.merge(accounts.clone());
        backwards.merge(accounts.into_iter().rev());
        assert_eq!(forwards, backwards);
        assert_eq!(
            forwards.attempts,
            [
                entry(5, 1, Some(2)),
                entry(5, 2, Some(3)),
                entry(9, 1, None)
            ]
        );
    }

    #[test]
    fn the_latest_stall_stays_whoever_tells_of_the_end() {
        let stalled = |began, seen| Entry {
            stall: Some(LastStall {
                began: Time(began),
                seen: Time(seen),
                has_cleared: false,
                verdict: "v".into(),
            }),
            ..entry(5, 1, None)
        };
        let mut history = History::default();
        history.merge([
            stalled(1000, 9000),
            stalled(20_000, 22_000),
            entry(5, 1, Some(30_000)),
            stalled(20_000, 21_000),
        ]);
        let shown = json!({"began": "1970-01-01T00:00:20Z", "seconds": 2.0, "has_cleared": true, "verdict": "v"});
        assert_eq!(history.to_json()[0]["stall"], shown);
    }

    #[test]
    fn the_last_hundred_attempts_stay() {
        let mut history = History::default();
        history.merge((1..=130).map(|attempt| entry(5, attempt, None)));
        assert_eq!(
            (history.attempts.len(), history.attempts[0].attempt),
            (100, 31)
        );
    }

    #[test]
    fn version_1_opens_and_a_later_one_is_refused() {
        let stored = r#"{"version":1,"attempts":[{"launched":1799028600000,"attempt":1,"began":1799028607000,
            "ended":1799034115500,"nodes":8,"cause":{"kind":"worker_failed","rank":9,"host":"node-1","exit_code":null,
            "signal":"SIGKILL","message":null}}]}"#;
        let shown = json!([{
            "attempt": 1, "began": "2027-01-04T02:10:07Z", "ended": "2027-01-04T03:41:55Z", "nodes": 8,
            "cause": {"kind": "worker_failed", "rank": 9, "host": "node-1", "exit_code": null, "signal": "SIGKILL", "message": null},
        }]);
        assert_eq!(History::parse(stored.as_bytes()).unwrap().to_json(), shown);
        let later = History::parse(br#"{"version":2,"attempts":{}}"#).unwrap_err();
        assert!(later.to_string().contains("has version 2"), "{later}");
    }
}
