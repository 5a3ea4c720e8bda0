//! Which of the workers that failed is to blame. This does no I/O.
//!
//! A worker that fails takes its peers' collectives with it, and often they are gone before it is. So the way in
//! which a worker ended counts first, and the time only after that.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use store_core::text::shortened;

use crate::cause::{Cause, CauseKind, LONGEST_MESSAGE};

/// PyTorch's exceptions for a backend, a connection or a store that fails.
const PEER_ERROR_TYPES: [&str; 4] = [
    "DistBackendError",
    "DistNetworkError",
    "DistStoreError",
    "DistError",
];
/// gloo, and NCCL in places, raise a plain `RuntimeError`, with one of these in its text.
const PEER_ERROR_WORDS: [&str; 6] = [
    "gloo/transport",
    "gloo connectfullmesh",
    "monitoredbarrier",
    "nccl error",
    "nccl communicator was aborted",
    "collective operation timeout",
];
/// A fault of the worker's own GPU or network interface often shows only when it meets its peers.
const DEVICE_ERROR_WORDS: [&str; 4] = [
    "cuda error",
    "cuda failure",
    "out of memory",
    "unable to find address",
];

/// What an agent knows of one worker as it is about to stop them all.
#[derive(Clone, Debug, Default)]
pub struct WorkerEnd {
    /// The worker's rank. With an exception and no rank, the workers could not be started.
    pub rank: Option<u32>,
    /// Its exit code, if it has exited or has begun to.
    pub exit_code: Option<i32>,
    /// The name of the signal that killed it.
    pub signal: Option<String>,
    /// Its exception, and then those that led to that, each as its type, a colon and its text.
    pub exceptions: Vec<String>,
    /// Whether its process is stopped, and not by its agent.
    pub is_stopped: bool,
    /// Whether it runs on after it has destroyed its process group.
    pub has_left_group: bool,
    /// Where it is, if it runs and waits in no collective.
    pub place: Option<String>,
    /// How long ago it ended.
    pub age: Duration,
}

/// How surely a failure is the worker's own, the surest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Evidence {
    /// The others waited for it, and the attempt was ended for that.
    Stalled,
    /// An exception, a signal or an exit code that no peer's end gives.
    Own,
    /// The worker's process was stopped.
    Stopped,
    /// Any exception gives exit code 1, and NCCL aborts a worker whose peer is gone.
    Unsure,
    /// The worker still ran, and was handling an exception. It may have been cleaning up on its way out.
    Unwinding,
    /// The worker still ran, outside any collective.
    Absent,
    /// It exited with 0 or destroyed its process group, which fails the peers that still need it.
    Early,
    /// It gave up waiting for its peers.
    TimedOut,
    /// It failed in a collective in another way, or in meeting its peers.
    Peer,
}

impl Evidence {
    /// The others may be true of a healthy worker, and tell something only beside a failure.
    pub(crate) fn is_failure(self) -> bool {
        !matches!(
            self,
            Self::Stopped | Self::Unwinding | Self::Absent | Self::Early
        )
    }
}

/// The failure of one node's worker, as its agent tells it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) cause: Cause,
    pub(crate) evidence: Evidence,
    /// Since the attempt began. All its agents began it together, so their clocks need not agree.
    pub(crate) after_ms: u64,
}

fn is_peer_error(exception: &str) -> bool {
    let (kind, text) = exception.split_once(':').unwrap_or((exception, ""));
    let (kind, text) = (kind.rsplit('.').next().unwrap_or(kind), text.to_lowercase());
    let has_any = |words: &[&str]| words.iter().any(|words| text.contains(words));
    let is_of_peers =
        PEER_ERROR_TYPES.contains(&kind) || (kind == "RuntimeError" && has_any(&PEER_ERROR_WORDS));
    is_of_peers && !has_any(&DEVICE_ERROR_WORDS)
}

/// One line for an exception. One that quotes another's traceback, as a `DataLoader`'s does, ends in the real one.
fn last_line(exception: &str) -> String {
    let lines: Vec<_> = match exception.rsplit_once("Traceback (most recent call last):") {
        Some((_, quoted)) => (quoted
            .lines()
            .skip_while(|line| line.is_empty() || line.starts_with(' ')))
        .collect(),
        None => Vec::new(),
    };
    let lines = if lines.is_empty() {
        exception.lines().collect()
    } else {
        lines
    };
    let lines = lines
        .into_iter()
        .map(str::trim)
        .filter(|line| !line.is_empty());
    let line = Vec::from_iter(lines).join(" ");
    if line.len() <= LONGEST_MESSAGE {
        return line;
    }
    let end = &line[line.ceil_char_boundary(line.len() - LONGEST_MESSAGE / 3)..];
    shortened(&line, LONGEST_MESSAGE - end.len()) + end
}

impl WorkerEnd {
    /// With the message for it.
    fn evidence(&self) -> Option<(Evidence, Option<String>)> {
        let exception = self.exceptions.first().map(|text| last_line(text));
        let of_peers = self.exceptions.iter().find(|text| is_peer_error(text));
        let evidence = match (self.exit_code, self.signal.as_deref(), of_peers) {
            (None, None, _) if self.is_stopped => {
                return Some((
                    Evidence::Stopped,
                    Some("its process was stopped, as by SIGSTOP".into()),
                ));
            }
            (None | Some(0), None, Some(_)) => return None,
            (Some(0), ..) => {
                let after = exception.map(|exception| format!(", after {exception}"));
                let message = format!(
                    "it left while its peers needed it{}",
                    after.unwrap_or_default()
                );
                return Some((Evidence::Early, Some(shortened(&message, LONGEST_MESSAGE))));
            }
            (None, None, None) => match (&exception, &self.place) {
                (Some(_), _) if self.rank.is_none() => Evidence::Own,
                (Some(_), _) => Evidence::Unwinding,
                (None, _) if self.has_left_group => {
                    let message = "it destroyed its process group while its peers needed it";
                    return Some((Evidence::Early, Some(message.into())));
                }
                (None, Some(place)) => {
                    let message =
                        format!("its peers timed out in a collective, while it was in {place}");
                    return Some((Evidence::Absent, Some(shortened(&message, LONGEST_MESSAGE))));
                }
                (None, None) => Evidence::Unsure,
            },
            (_, _, Some(text)) if text.to_lowercase().contains("timed out") => Evidence::TimedOut,
            (_, _, Some(_)) => Evidence::Peer,
            // 134 is a shell's word for SIGABRT.
            (Some(1 | 134), ..) | (_, Some("SIGABRT"), _) if exception.is_none() => {
                Evidence::Unsure
            }
            _ => Evidence::Own,
        };
        Some((evidence, exception))
    }
}

impl Failure {
    pub(crate) fn of_stall(rank: Option<u32>, host: Option<&str>, verdict: &str) -> Self {
        Self {
            cause: Cause {
                rank,
                ..Cause::new(CauseKind::Stalled, host, verdict)
            },
            evidence: Evidence::Stalled,
            after_ms: 0,
        }
    }

    /// Of the workers of `host`, whose attempt has run for `elapsed`, the first with each kind of evidence, in order.
    pub(crate) fn among(ends: &[WorkerEnd], host: &str, elapsed: Duration) -> Vec<Self> {
        let failures = ends.iter().filter_map(|end| {
            let (evidence, message) = end.evidence()?;
            Some(Self {
                evidence,
                after_ms: elapsed.saturating_sub(end.age).as_millis() as u64,
                cause: Cause {
                    kind: CauseKind::WorkerFailed,
                    rank: end.rank,
                    host: Some(host.to_owned()),
                    exit_code: end.exit_code,
                    signal: end.signal.clone(),
                    message,
                },
            })
        });
        let mut failures = Vec::from_iter(failures);
        failures.sort_by_key(Self::order);
        failures.dedup_by_key(|failure| failure.evidence);
        failures
    }

    /// Leaves out of all nodes' `failures` what tells nothing. They may not be `complete` yet.
    pub(crate) fn sift(failures: &mut Vec<(u32, Self)>, complete: bool) {
        let count = |wanted| {
            failures
                .iter()
                .filter(|(_, failure)| failure.evidence == wanted)
                .count()
        };
        // By a timeout, all healthy workers are waiting. If many seem not to be, they wait in some other way.
        let is_one_absent =
            complete && count(Evidence::TimedOut) > 0 && count(Evidence::Absent) == 1;
        let has_any_failed = failures
            .iter()
            .any(|(_, failure)| failure.evidence.is_failure());
        failures.retain(|(_, failure)| {
            has_any_failed && (is_one_absent || failure.evidence != Evidence::Absent)
        });
    }

    /// The least is to blame.
    pub(crate) fn order(&self) -> (Evidence, u64, Option<u32>) {
        // Those who left earlier still were missed by nobody, as far as is known.
        let time = match self.evidence {
            Evidence::Early => u64::MAX - self.after_ms,
            _ => self.after_ms,
        };
        (self.evidence, time, self.cause.rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GLOO: &str = "RuntimeError: [/src/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer";

    /// A status is an exit code, a signal's name, `runs`, `left` or `stopped`. Exceptions follow it, each after a `|`.
    fn end(rank: u32, text: &str) -> WorkerEnd {
        let mut parts = text.split('|');
        let status = parts.next().unwrap();
        WorkerEnd {
            rank: Some(rank),
            exit_code: status.parse().ok(),
            signal: status.starts_with("SIG").then(|| status.into()),
            exceptions: parts.map(|text| text.replace("GLOO", GLOO)).collect(),
            is_stopped: status == "stopped",
            has_left_group: status == "left",
            place: None,
            // The lower rank ended first.
            age: Duration::from_secs((10 - rank).into()),
        }
    }

    #[test]
    #[rustfmt::skip]
    fn the_worker_that_failed_by_itself_is_blamed_though_it_ended_last() {
        for (ends, expected) in [
            (&["1|GLOO", "SIGKILL"][..],                     "rank 1 (h) was killed by SIGKILL"),
            (&["1|GLOO", "1|GLOO", "7"],                     "rank 2 (h) exited with 7"),
            (&["SIGABRT|GLOO", "1|KeyError: 'x'"],           "rank 1 (h) exited with 1: KeyError: 'x'"),
            (&["1|app.Failed: a step failed|GLOO", "1"],     "rank 1 (h) exited with 1"),
            (&["SIGABRT", "1", "134", "137"],                "rank 3 (h) exited with 137"),
            (&["1|GLOO", "runs|GLOO", "runs|OSError: full"], "rank 2 (h) failed: OSError: full"),
            (&["runs|ImportError: x", "SIGABRT"],            "rank 1 (h) was killed by SIGABRT"),
            (&["1|torch.distributed.DistStoreError: late", "1|ValueError: reset by peer"],
                                                             "rank 1 (h) exited with 1: ValueError: reset by peer"),
            (&["1|DistBackendError: NCCL error: remote process exited", "1|DistBackendError: unhandled cuda error"],
                                                             "rank 1 (h) exited with 1: DistBackendError: unhandled cuda error"),
            (&["SIGABRT", "stopped"],                        "rank 1 (h) failed: its process was stopped, as by SIGSTOP"),
            (&["7", "SIGKILL"],                              "rank 0 (h) exited with 7"),
            (&["1|DistError", "1|GLOO"],                     "rank 0 (h) exited with 1: DistError"),
            (&["1|GLOO", "0|GLOO", "0"],                     "rank 2 (h) exited with 0: it left while its peers needed it"),
            (&["1|GLOO", "0|KeyError: 1"],                   "rank 1 (h) exited with 0: it left while its peers needed it, after KeyError: 1"),
            (&["0", "1|GLOO", "0"],                          "rank 2 (h) exited with 0: it left while its peers needed it"),
            (&["1|GLOO", "left|GLOO", "left"],               "rank 2 (h) failed: it destroyed its process group while its peers needed it"),
            (&["0", "1|RuntimeError: reset by peer"],        "rank 1 (h) exited with 1: RuntimeError: reset by peer"),
            (&["0", "1"],                                    "rank 1 (h) exited with 1"),
            (&["runs|GLOO"],                                 ""),
        ] {
            let ends = Vec::from_iter((0..).zip(ends).map(|(rank, text)| end(rank, text)));
            let blamed = Failure::among(&ends, "h", Duration::from_secs(60));
            assert_eq!(blamed.first().map(|failure| failure.cause.to_string()).unwrap_or_default(), expected);
        }
    }

    #[test]
    fn a_message_is_one_short_line() {
        let quoting = "KeyError: Caught KeyError in DataLoader worker process 0.\nOriginal Traceback (most recent \
                       call last):\n  File \"data.py\", line 3\n    row[name]\nKeyError: 'label'\n";
        assert_eq!(last_line(quoting), "KeyError: 'label'");
        assert_eq!(
            last_line("RuntimeError: CUDA error\r\n\n  a hint\n"),
            "RuntimeError: CUDA error a hint"
        );
        let long = last_line(&format!("{}\nthe end", "é".repeat(9000)));
        assert!(
            long.len() <= LONGEST_MESSAGE && long.contains("é...é") && long.ends_with("é the end")
        );
    }
}
