//! Verdicts on made-up workers, from the JSON that their recorders would give.

mod nccl;
mod pace;

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::exchange::{Node, Roster};
use super::finding::Finding;
use super::place::{Frame, Place, ProcessState};
use super::probe::{BlockingCall, Counts, Groups, Position};
use super::recorder::Records;
use super::simulation::HungJob;
use super::snapshot::{Reading, Snapshot};
use super::split::{Sites, Split};
use super::stall::{Details, Stall};
use super::waits::Ranks;
use crate::time::Time;

const LIMIT: Duration = Duration::from_secs(60);

/// The default group is `0`, and any other is named by its ranks, as in `g12`.
fn groups_of(rank: u32, size: u32) -> Groups {
    let pairs = (0..size)
        .filter(|other| *other != rank)
        .map(|other| vec![rank.min(other), rank.max(other)]);
    let pairs = pairs.map(|pair| (format!("g{}{}", pair[0], pair[1]), pair));
    Groups {
        ranks: pairs.chain([("0".into(), (0..size).collect())]).collect(),
        recorders: Vec::new(),
    }
}

fn snapshot(rank: u32, size: u32, position: Option<&Position>, records: &[Records]) -> Snapshot {
    let groups = groups_of(rank, size);
    let count = |name: &String| {
        records
            .iter()
            .flat_map(|records| &records.calls)
            .filter(|call| call.group == *name)
            .count()
    };
    let entered = groups
        .ranks
        .keys()
        .map(|name| (name.clone(), Some(count(name) as u64)));
    let counts = Counts {
        made: 1,
        entered: entered.collect(),
    };
    let blank = Snapshot {
        rank,
        still: LIMIT,
        state: ProcessState::Sleeping,
        ..Snapshot::default()
    };
    blank.with(Reading {
        world_size: size,
        counts: &counts,
        groups: &groups,
        position,
        records,
    })
}

/// | Word | Means |
/// |---|---|
/// | `all_reduce`, `g12:broadcast`, `all_reduce/8` | A call that is over, with its group or its tensor's size |
/// | `all_reduce?`, `recv_0<-1?` | One that is not |
/// | `.wait`, `making=g12`, `in=barrier` | Its stack shows `work.wait()`, `new_group`, or a call that is not recorded |
/// | `backward`, `late` | It is in a backward pass; or its calls' timeout has passed |
/// | `moving`, `stopped`, `gil`, `silent` | It makes progress; is stopped; holds the GIL; or its agent does not answer |
fn worker(rank: u32, size: u32, text: &str) -> Option<Snapshot> {
    let (mut numbers, mut entries, mut position) =
        (BTreeMap::<_, u64>::new(), Vec::new(), Position::default());
    let mut now = Duration::ZERO;
    for word in text.split_whitespace() {
        let blank = Snapshot {
            rank,
            still: LIMIT,
            ..Snapshot::default()
        };
        match word.split_once('=').unwrap_or((word, "")) {
            ("silent", _) => return None,
            ("moving", _) => {
                return Some(Snapshot {
                    still: Duration::ZERO,
                    ..blank
                });
            }
            ("stopped", _) => {
                return Some(Snapshot {
                    state: ProcessState::Stopped,
                    ..blank
                });
            }
            ("gil", _) => {}
            (".wait", _) => (position.may_wait, position.calls_wait) = (true, true),
            ("backward", _) => position.may_wait = true,
            ("late", _) => now = Duration::MAX,
            ("in", name) => {
                position.call = Some(BlockingCall {
                    name: name.into(),
                    group: "0".into(),
                    ..BlockingCall::default()
                })
            }
            ("making", group) => {
                let (name, ranks) = ("new_group".into(), Some((0..size).collect()));
                position.call = Some(BlockingCall {
                    name,
                    group: group.into(),
                    is_making: true,
                    ranks,
                    ..BlockingCall::default()
                });
            }
            _ => {
                let (group, call) = word
                    .trim_end_matches('?')
                    .split_once(':')
                    .unwrap_or(("0", word.trim_end_matches('?')));
                let (call, length) = call.split_once('/').unwrap_or((call, "4"));
                let (is_p2p, number) = (call.contains('-'), numbers.entry(group).or_default());
                *number += u64::from(!is_p2p);
                let name = if is_p2p {
                    call.replace('_', " ")
                } else {
                    call.into()
                };
                entries.push(json!({
                    "process_group": [group, ""], "collective_seq_id": number, "profiling_name": format!("gloo:{name}"),
                    "is_p2p": is_p2p, "timeout_ms": 9, "retired": !word.ends_with('?'), "input_dtypes": ["Float"],
                    "input_sizes": [[length.parse::<u64>().unwrap()]],
                }));
            }
        }
    }
    let position = Some(&position).filter(|_| !text.contains("gil"));
    let mut records = records("gloo", entries);
    records.close_abandoned(position, now);
    Some(snapshot(rank, size, position, &[records]))
}

fn records(recorder: &str, entries: Vec<Value>) -> Records {
    Records::parse(recorder, json!({"entries": entries}).to_string().as_bytes()).unwrap()
}

fn roster(size: u32) -> Roster {
    Roster(
        (0..size)
            .map(|node| Node {
                node,
                host: format!("h{node}"),
                ranks: (node, node),
            })
            .collect(),
    )
}

/// The kind and the culprits, and then the first sentence that is about a wait.
fn verdict(snapshots: &[Snapshot], size: u32) -> String {
    let Some(finding) = Finding::among(&Ranks::new(snapshots, size, LIMIT)) else {
        return String::new();
    };
    let details = Details {
        roster: &roster(size),
        places: &BTreeMap::new(),
        split: None,
    };
    let summary = Stall::new(&finding, &details, Time(0), Time(0)).summary();
    let (_, first) = summary
        .split_once("out of step; ")
        .unwrap_or_else(|| ("", summary.split("; ").next().unwrap()));
    format!(
        "{:?} {:?}: {}",
        finding.kind,
        finding.culprits,
        first.split(", which cannot").next().unwrap()
    )
}

#[test]
#[rustfmt::skip]
fn the_waits_lead_to_the_culprit() {
    for (workers, expected) in [
        ("barrier | barrier | barrier",                               ""),
        ("barrier? | | barrier?",                                     "Absent [1]: ranks 0, 2 wait in barrier 1 for rank 1 (h1)"),
        ("barrier? | stopped | silent",                               "Absent [1]: rank 0 waits in barrier 1 for rank 1 (h1)"),
        ("barrier? | barrier? | silent",                              "Absent [2]: ranks 0, 1 wait in barrier 1 for rank 2 (h2)"),
        ("barrier? gil | gil | barrier? gil",                         "Absent [1]: ranks 0, 2 wait in barrier 1 for rank 1 (h1)"),
        ("broadcast? | | broadcast barrier?",                         "Absent [1]: ranks 0, 2 wait in broadcast 1 for rank 1 (h1)"),
        ("g01:barrier? | g12:barrier? | ",                            "Absent [2]: rank 1 waits in barrier 1 of ranks 1, 2 for rank 2 (h2)"),
        ("making=new | making=new | ",                                "Absent [2]: ranks 0, 1 wait in new_group of ranks 0-2 for rank 2 (h2)"),
        ("in=monitored_barrier | | in=monitored_barrier",             "Absent [1]: ranks 0, 2 wait in monitored_barrier 1 for rank 1 (h1)"),
        ("recv_0<-2? .wait | | g12:recv_1<-0? .wait",                 "Absent [1]: rank 2 waits in recv for rank 1 (h1)"),
        ("recv_0<-?? .wait | | ",                                     "Absent [1, 2]: rank 0 waits in recv for any of ranks 1, 2 (h1, h2)"),
        ("recv_0<-1? send_0->2? barrier .wait | barrier | barrier",   "Absent [1]: rank 0 waits in recv for rank 1 (h1)"),
        ("send_0->1? | recv_1<-0 | ",                                 ""),
        ("recv_0<-1? backward | recv_1<-0? backward",                 ""),
        ("g01:barrier? late | | ",                                    ""),
        ("g01:barrier? barrier | barrier | barrier",                  ""),
        ("g01:barrier? barrier .wait | barrier | barrier",            "Absent [1]: rank 0 waits in barrier 1 of ranks 0, 1 for rank 1 (h1)"),
        ("g01:reduce? barrier barrier? .wait | barrier barrier? | barrier",
                                                                      "Absent [2]: ranks 0, 1 wait in barrier 2 for rank 2 (h2)"),
        ("making=0 | barrier | making=0",                             "Absent [1]: ranks 0, 2 wait in new_group for rank 1 (h1)"),
        ("barrier? | moving | moving",                                ""),
        ("g01:barrier? | g12:barrier? | moving",                      ""),
        ("g01:barrier? | | moving",                                   "Absent [1]: rank 0 waits in barrier 1 of ranks 0, 1 for rank 1 (h1)"),
        ("g01:barrier? | g12:barrier? | g02:barrier?",                "Cycle [0, 1, 2]: ranks 0-2 wait for each other in a cycle"),
        ("send_0->1? .wait | send_1->0? .wait | barrier?",            "Cycle [0, 1]: ranks 0, 1 wait for each other in a cycle"),
        ("barrier? | barrier? | barrier?",                            "Unfinished []: ranks 0-2 wait in barrier 1, which nobody is missing from"),
        ("send_0->1? .wait | recv_1<-0? .wait | ",                    "Unfinished []: rank 0 waits in send, which nobody is missing from"),
        ("all_to_all? | all_to_all/9? | all_to_all?",                 "Unfinished []: ranks 0-2 wait in all_to_all 1, which nobody is missing from"),
        ("barrier? | gather | barrier?",                              "Mismatch [1]: the ranks differ in collective 1: ranks 0, 2 call barrier; rank 1 calls gather"),
        ("barrier? | gather?",                                        "Mismatch [0, 1]: the ranks differ in collective 1: rank 0 calls barrier; rank 1 calls gather"),
        ("reduce/9? | reduce? | reduce?",                             "Mismatch [0]: the ranks differ in collective 1: ranks 1, 2 call reduce of Float [4]; rank 0 calls reduce of Float [9]"),
    ] {
        let size = workers.split('|').count() as u32;
        let snapshots = (0..).zip(workers.split('|')).filter_map(|(rank, text)| worker(rank, size, text));
        assert_eq!(verdict(&Vec::from_iter(snapshots), size), expected, "{workers}");
    }
}

#[test]
#[rustfmt::skip]
fn without_a_recorder_a_stack_counts_only_beside_counts_that_stand_still() {
    // Each rank has its count, which sends may have skewed, and where it is.
    for (workers, expected) in [
        ("5 backward | 4 sleep | 6 backward",       "Absent [1]: ranks 0, 2 wait in call 6 for rank 1 (h1)"),
        ("5 backward | 4 backward | 6 backward",    ""),
        ("5 barrier | 4 backward | 5 barrier",      "Absent [1]: ranks 0, 2 wait in barrier 5 for rank 1 (h1)"),
        ("5 barrier | 9 sleep | 4 backward",        "Absent [1]: ranks 0, 2 wait in barrier 5 for rank 1 (h1)"),
        ("5 barrier | 7 gather | 6 barrier",        "Mismatch [1]: the ranks differ in collective 7: ranks 0, 2 call barrier; rank 1 calls gather"),
        ("- barrier | - sleep | - recv",            ""),
        ("5 nccl:recv | 5 sleep | 5 sleep",         ""),
    ] {
        let snapshots = (0..).zip(workers.split(" | ")).map(|(rank, text)| {
            let (count, place) = text.split_once(' ').unwrap();
            let name = place.trim_start_matches("nccl:").to_owned();
            let call = BlockingCall { has_nccl: name != place, name, group: "0".into(), ..BlockingCall::default() };
            let call = Some(call).filter(|_| !matches!(place, "backward" | "sleep"));
            let position = Position { call, may_wait: place != "sleep", ..Position::default() };
            let (counts, groups) = (&Counts { made: 1, entered: [("0".into(), count.parse().ok())].into() }, &groups_of(rank, 3));
            let reading = Reading { world_size: 3, counts, groups, position: Some(&position), records: &[] };
            Snapshot { rank, still: LIMIT, ..Snapshot::default() }.with(reading)
        });
        assert_eq!(verdict(&Vec::from_iter(snapshots), 3), expected, "{workers}");
    }
}

#[test]
fn any_snapshots_give_a_verdict_on_one_screen_that_blames_no_moving_rank() {
    let words = Vec::from_iter("barrier barrier? gather? g01:reduce? g12:reduce g12:reduce? recv_0<-1? send_1->7? .wait in=barrier making=g01 moving stopped gil silent".split(' '));
    let mut rng = fastrand::Rng::with_seed(26);
    for _ in 0..3000 {
        let text = |_| {
            Vec::from_iter((0..rng.usize(..4)).map(|_| rng.choice(&words).copied().unwrap()))
                .join(" ")
        };
        let texts = Vec::from_iter((0..5).map(text));
        let snapshots = Vec::from_iter(
            (0..)
                .zip(&texts)
                .filter_map(|(rank, text)| worker(rank, 5, text)),
        );
        let ranks = Ranks::new(&snapshots, 5, LIMIT);
        if let Some(finding) = Finding::among(&ranks) {
            assert!(
                finding.still >= LIMIT
                    && !finding.culprits.iter().any(|rank| ranks.is_moving(*rank)),
                "{texts:?}"
            );
            let details = Details {
                roster: &roster(5),
                places: &BTreeMap::new(),
                split: None,
            };
            let lines = Stall::new(&finding, &details, Time(0), Time(0))
                .to_string()
                .lines()
                .count();
            assert!((1..=24).contains(&lines), "{texts:?}");
        }
    }
}

#[test]
fn a_large_job_has_a_short_verdict() {
    let verdict = HungJob::new(1000, 4001).verdict().unwrap();
    for expected in [
        "\n7 ranks wait in all_reduce 4211 of ranks 4000-4007 for rank 4001 (node-500)\n",
        "\nrank 4001 (node-500) is sleeping at\n  data.py:88 in __getitem__\n",
        "\n4995 ranks wait in other calls\n",
    ] {
        assert!(verdict.contains(expected), "{verdict}");
    }
    assert!(
        verdict.lines().count() <= 16 && verdict.len() < 1000,
        "{verdict}"
    );
}

fn frame(file: &str, line: u32) -> Frame {
    Frame {
        file: file.into(),
        line,
        function: "f".into(),
    }
}

#[test]
fn the_line_is_the_users_own_and_stays_text() {
    let files = [
        "/usr/lib/python3.12/re/__init__.py",
        "/env/lib/python3.12/site-packages/torch/nn/x.py",
        "<frozen runpy>",
    ];
    let mut stack = Vec::from_iter(files.map(|file| frame(file, 1)));
    stack.push(frame(
        &format!("/{}/site-packages/mine/\x1b[2J.py", "é".repeat(500)),
        7,
    ));
    let place = Place {
        stack,
        ..Place::default()
    }
    .bounded();
    assert_eq!(place.line().unwrap().brief(), "\\u{1b}[2J.py:7 in f");
    assert!(place.stack[3].file.len() <= 200);
}

#[test]
fn paths_split_where_one_rank_is_at_a_line_that_both_use() {
    // Each digit is the line of one call, through the same helper.
    let sites = |rank, first, lines: &str| Sites {
        rank,
        stacks: (0..10)
            .map(|line| vec![frame("helper.py", 1), frame("train.py", line)])
            .collect(),
        calls: (first..)
            .zip(lines.bytes().map(|line| (line - b'0').into()))
            .collect(),
    };
    for (first, one, other, expected) in [
        (1, "121212", "121129", Some((4, false, 2, 1))),
        (1, "712121", "812112", Some((5, false, 2, 1))),
        (1, "121212", "125121", Some((3, false, 1, 5))),
        (40, "1212", "2129", Some((40, true, 1, 2))),
        (1, "1217", "1218", None),
    ] {
        let split = Split::between([&sites(0, first, one), &sites(1, first, other)]);
        let found = split.map(
            |Split {
                 number,
                 may_be_earlier,
                 lines,
             }| (number, may_be_earlier, lines[0].1.line, lines[1].1.line),
        );
        assert_eq!(found, expected, "{one} {other}");
    }
}
