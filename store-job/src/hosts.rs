//! Whether a failure is the host's or the script's, and which hosts give up their seats. This does no I/O.

use serde::{Deserialize, Serialize};
use store_core::text::shortened;

use crate::failure::{Evidence, Failure};

/// These two keep the job's record small.
const MOST_BAD_HOSTS: usize = 32;
const LONGEST_SYMPTOM: usize = 100;

/// What is remembered of a failure, to know it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fault {
    host: String,
    /// The host's place among the attempt's nodes. A spare takes that over, with its ranks.
    node: u32,
    /// The attempt's size.
    nodes: u32,
    /// The gist of the exception, or else the exit status. Of a failure among peers, it is only the kind.
    symptom: String,
}

/// An exception's type and its first words, without what would differ on another host or in another step.
fn gist(message: &str, host: &str) -> String {
    let is_plain = |word: &&str| {
        !word.contains(|c: char| c.is_ascii_digit())
            && word.trim_matches(|c: char| c.is_ascii_punctuation()) != host
    };
    let (kind, text) = message.split_once(':').unwrap_or((message, ""));
    let words = text.split_whitespace().filter(is_plain).take(3);
    Vec::from_iter([kind].into_iter().chain(words)).join(" ")
}

impl Fault {
    pub(crate) fn new(failure: &Failure, node: u32, nodes: u32) -> Self {
        let cause = &failure.cause;
        let host = cause.host.clone().unwrap_or_default();
        let symptom = match (&cause.message, &cause.signal) {
            // The words for these differ by chance, from one attempt to the next.
            _ if !(Evidence::Own..Evidence::Early).contains(&failure.evidence) => {
                format!("{:?}", failure.evidence)
            }
            (Some(message), _) => gist(message, &host),
            (None, Some(signal)) => signal.clone(),
            (None, None) => cause.exit_code.unwrap_or(1).to_string(),
        };
        Self {
            host,
            node,
            nodes,
            symptom: shortened(&symptom, LONGEST_SYMPTOM),
        }
    }
}

/// What a job has learnt of its hosts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Hosts {
    /// The cause of the last restart, unless that was the script's.
    last: Option<Fault>,
    /// Those that get a seat only as a last resort, each with its fault. The one that failed last is last.
    bad: Vec<Fault>,
    /// The symptom of the latest fault that proved to be the script's.
    of_the_script: Option<String>,
}

impl Hosts {
    pub(crate) fn bad(&self) -> impl Iterator<Item = &str> {
        self.bad.iter().map(|fault| &*fault.host)
    }

    /// An operator has taken the host's case over.
    pub(crate) fn forget(&mut self, host: &str) {
        self.bad.retain(|fault| fault.host != host);
        self.last.take_if(|fault| fault.host == host);
    }

    /// Takes the `cause` of a restart, and `all` nodes' faults in that attempt.
    pub(crate) fn charge(
        &mut self,
        cause: Fault,
        all: &[(Fault, Evidence)],
        is_last_restart: bool,
    ) {
        let has_moved =
            |from: &Fault, to: &Fault| from.host != to.host && from.symptom == to.symptom;
        let not_of_peers = all
            .iter()
            .filter(|(_, evidence)| *evidence < Evidence::TimedOut);
        let not_of_peers = Vec::from_iter(not_of_peers.map(|(fault, _)| fault).chain([&cause]));
        let has_followed_its_rank = |earlier: &Fault| {
            (not_of_peers.iter())
                .any(|fault| fault.node == earlier.node && has_moved(earlier, fault))
        };
        // A job that has shrunk has other ranks. Were hosts left out one after another, a bug would take them all.
        let has_outlasted_its_host =
            |earlier: &Fault| cause.nodes < earlier.nodes && has_moved(earlier, &cause);

        let bad_before = self.bad.len();
        (self.bad)
            .retain(|earlier| !has_followed_its_rank(earlier) && !has_outlasted_its_host(earlier));
        if self.bad.len() < bad_before || self.last.as_ref().is_some_and(has_followed_its_rank) {
            self.of_the_script = Some(cause.symptom.clone());
        }
        let alike = (all.iter()).filter(|(fault, evidence)| {
            *evidence == Evidence::Own && fault.symptom == cause.symptom
        });
        let is_everywhere = cause.nodes > 1 && alike.count() == cause.nodes as usize;
        if is_everywhere || self.of_the_script.as_ref() == Some(&cause.symptom) {
            self.last = None;
            return;
        }
        if is_last_restart
            || self
                .last
                .iter()
                .chain(&self.bad)
                .any(|earlier| earlier.host == cause.host)
        {
            self.forget(&cause.host);
            self.bad.push(cause.clone());
            (self.bad).drain(..self.bad.len().saturating_sub(MOST_BAD_HOSTS));
        }
        self.last = Some(cause);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each restart has its faults, the cause first: a host's letter, its node, the attempt's size and a symptom.
    /// `?` after a fault means that it may be a peer's doing, and `!` at the end marks the last restart.
    fn bad_after(restarts: &str) -> String {
        let mut hosts = Hosts::default();
        for restart in restarts.split(", ") {
            let all = Vec::from_iter(restart.trim_end_matches('!').split(' ').map(|text| {
                let fault = Fault {
                    host: text[..1].into(),
                    node: text[1..2].parse().unwrap(),
                    nodes: text[2..3].parse().unwrap(),
                    symptom: text[3..].trim_end_matches('?').into(),
                };
                (
                    fault,
                    if text.ends_with('?') {
                        Evidence::Unsure
                    } else {
                        Evidence::Own
                    },
                )
            }));
            hosts.charge(all[0].0.clone(), &all, restart.ends_with('!'));
        }
        hosts.bad().collect()
    }

    #[test]
    #[rustfmt::skip]
    fn a_host_is_bad_after_two_failures_in_a_row_or_at_the_last_restart() {
        for (restarts, bad) in [
            ("b12X",                         ""),
            ("b12X!",                        "b"),
            ("b12X, b12X",                   "b"),
            ("b12X, b12Y",                   "b"),
            ("b12X, a02Y, b12X",             ""),
            ("b12X? a02X?, b12X? a02X?",     "b"),
            ("b13X, b13X, c23X, c23X",       "bc"),
            ("b13X, b13X, c23X, c23X, b13X", "cb"),
            ("b12X, b12X, s12Y",             "b"),
            ("a02X b12X, a02X",              ""),
            ("a02X b12X, a02X, a02X",        "a"),
        ] {
            assert_eq!(bad_after(restarts), bad, "{restarts}");
        }
    }

    #[test]
    fn failures_in_a_collective_are_one_fault_whatever_their_words() {
        let [closed, reset] = ["Connection closed by peer", "Read error"].map(|words| {
            let end = crate::WorkerEnd {
                exit_code: Some(1),
                exceptions: vec![format!(
                    "RuntimeError: [gloo/transport/tcp/pair.cc] {words}"
                )],
                ..Default::default()
            };
            Fault::new(&Failure::among(&[end], "a", Default::default())[0], 0, 2)
        });
        assert_eq!(closed, reset);
    }

    #[test]
    fn a_gist_keeps_what_tells_faults_apart() {
        for (message, expected) in [
            (
                "RuntimeError: CUDA error: uncorrectable ECC error",
                "RuntimeError CUDA error: uncorrectable",
            ),
            ("RuntimeError: loss is NaN", "RuntimeError loss is NaN"),
            (
                "ValueError: (head) shard 42 is corrupt",
                "ValueError shard is corrupt",
            ),
            ("KeyError", "KeyError"),
        ] {
            assert_eq!(gist(message, "head"), expected);
        }
    }

    #[test]
    #[rustfmt::skip]
    fn a_fault_of_the_script_evicts_nobody_further_and_clears_the_host() {
        for (restarts, bad) in [
            ("b12X, b12X, s12X, s12X, s12X!",        ""),
            ("b12X, s12X, s12X",                     ""),
            ("a02X b12X, a02X b12X!",                ""),
            ("a02X?, a02X?, b12X? s02X?, b12X?!",    ""),
            ("d34X, d34X, c23X, d34X, d34X",         ""),
            ("b12X, b12X, s12X, a02Y, a02Y",         "a"),
        ] {
            assert_eq!(bad_after(restarts), bad, "{restarts}");
        }
    }
}
