//! NCCL's records, made as PyTorch's source makes them. None of them came from a GPU.
//!
//! [`Backend::Legacy`] follows `ProcessGroupNCCL.cpp`, and [`Backend::Hooked`] follows `FlightRecorderHook.cpp`.

use serde_json::{Value, json};

use super::super::probe::Position;
use super::super::recorder::Records;
use super::{snapshot, verdict};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Backend {
    /// With the version of its dump, and the key under which that has NCCL's own.
    Legacy(&'static str, &'static str),
    Hooked(&'static str),
}

/// As of PyTorch 2.6, 2.8, 2.13, and 2.16 with both of its new backends.
const BACKENDS: [Backend; 5] = [
    Backend::Legacy("2.4", "nccl_comm_state"),
    Backend::Legacy("2.9", "nccl_version"),
    Backend::Legacy("2.10", "comm_lib_version"),
    Backend::Hooked("nccl2"),
    Backend::Hooked("nccl-lazy"),
];

#[derive(Clone, Copy, PartialEq)]
enum End {
    Pending,
    /// The dump has found the GPU's event complete, and the watchdog has not.
    Discovered,
    Retired,
}

struct Recorder {
    backend: Backend,
    rank: u32,
    collectives: u64,
    transfers: u64,
    entries: Vec<Value>,
}

impl Recorder {
    fn push(&mut self, name: &str, is_p2p: bool, end: End) {
        let (library, end) = match self.backend {
            Backend::Legacy(..) => ("nccl", end),
            Backend::Hooked(name) if end == End::Discovered => (name, End::Retired),
            Backend::Hooked(name) => (name, end),
        };
        let (id, completed) = (
            self.entries.len(),
            if end == End::Pending { 0 } else { 2000 },
        );
        self.entries.push(json!({
            "record_id": id, "pg_id": 0, "process_group": ["0", "default_pg"], "op_id": id + 1,
            "collective_seq_id": self.collectives, "p2p_seq_id": self.transfers, "is_p2p": is_p2p,
            "profiling_name": format!("{library}:{name}"), "timeout_ms": 600_000,
            "input_sizes": [[3, 4]], "input_dtypes": ["BFloat16"], "output_sizes": [[3, 4]], "output_dtypes": ["BFloat16"],
            "state": if completed > 0 { "completed" } else { "scheduled" }, "retired": end == End::Retired,
            "time_created_ns": 1000, "time_discovered_started_ns": 0, "time_discovered_completed_ns": completed,
        }));
    }

    /// Calls that `+` joins are one batch. `?` marks what is pending, and `!` what is only discovered.
    fn call(&mut self, word: &str) {
        let end = match word.chars().last() {
            Some('?') => End::Pending,
            Some('!') => End::Discovered,
            _ => End::Retired,
        };
        let (calls, rank) = (
            Vec::from_iter(word.trim_end_matches(['?', '!']).split('+')),
            self.rank,
        );
        let is_legacy_batch = calls.len() > 1 && matches!(self.backend, Backend::Legacy(..));
        for (index, call) in calls.into_iter().enumerate() {
            let (name, is_p2p) = match call.split_once('=') {
                Some(("to", peer)) => (format!("send {rank}->{peer}"), true),
                Some((_, peer)) => (format!("recv {rank}<-{peer}"), true),
                None => (call.to_owned(), false),
            };
            // The old backend counts a batch once, gives its sends no events, and leaves its collectives out.
            *if is_p2p {
                &mut self.transfers
            } else {
                &mut self.collectives
            } += u64::from(index == 0 || !is_legacy_batch);
            if is_p2p || !is_legacy_batch {
                self.push(
                    &name,
                    is_p2p,
                    if is_legacy_batch { End::Pending } else { end },
                );
            }
        }
        if is_legacy_batch {
            self.push("coalesced", false, end);
        }
    }

    fn dump(self) -> Records {
        let config = json!({"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1, 2]"}});
        let (recorder, version, key) = match self.backend {
            Backend::Legacy(version, key) => ("nccl-legacy", version, key),
            Backend::Hooked(name) => (name, "2.10", "comm_lib_version"),
        };
        let dump = json!({"version": version, key: "", "pg_config": config, "pg_status": {}, "entries": self.entries});
        Records::parse(recorder, dump.to_string().as_bytes()).unwrap()
    }
}

#[test]
#[rustfmt::skip]
fn each_version_gives_the_same_verdicts_though_no_stack_shows_a_wait() {
    for (workers, expected) in [
        ("all_reduce | all_reduce! | all_reduce",                         ""),
        ("to=1+from=1 | from=0+to=0! | ",                                 ""),
        ("to=1+from=1 barrier | from=0+to=0 barrier | barrier",           ""),
        ("gather? barrier | gather barrier | gather barrier",             ""),
        ("gather barrier? reduce? | gather | gather barrier?",            "Absent [1]: ranks 0, 2 wait in barrier 2 for rank 1 (h1)"),
        ("barrier from=1? | barrier from=2? | barrier",                   "Absent [2]: rank 1 waits in recv for rank 2 (h2)"),
        ("barrier to=1+to=1? | barrier | barrier",                        "Absent [1]: rank 0 waits in send for rank 1 (h1)"),
        ("to=1+to=1 barrier? | from=0+from=0 | barrier?",                 "Absent [1]: ranks 0, 2 wait in barrier 1 for rank 1 (h1)"),
        ("gather? barrier? | barrier? | gather? barrier?",                "Mismatch [1]: the ranks differ in collective 1: ranks 0, 2 call gather; rank 1 calls barrier"),
        ("barrier? | barrier? | barrier?",                                "Unfinished []: ranks 0-2 wait in barrier 1, which nobody is missing from"),
        ("gather+gather? | | gather+gather?",                             "Absent [1]: ranks 0, 2 wait in "),
    ] {
        for (backend, holds_gil) in BACKENDS.into_iter().flat_map(|backend| [(backend, false), (backend, true)]) {
            let snapshots = (0..).zip(workers.split('|')).map(|(rank, calls)| {
                let mut recorder = Recorder { backend, rank, collectives: 0, transfers: 0, entries: Vec::new() };
                calls.split_whitespace().for_each(|word| recorder.call(word));
                snapshot(rank, 3, (!holds_gil).then(Position::default).as_ref(), &[recorder.dump()])
            });
            let found = verdict(&Vec::from_iter(snapshots), 3);
            assert!(found.starts_with(expected) && found.is_empty() == expected.is_empty(), "{backend:?}, {workers}: {found}");
        }
    }
}
