//! The job's decisions, as tables.

use std::time::Duration;

use store_coord::supervised::{self, Loss};

use super::*;
use crate::failure::WorkerEnd;

const ELAPSED: Duration = Duration::from_secs(60);
const HOSTS: [&str; 3] = ["a", "b", "c"];

/// A job on the hosts `a`, `b` and `c`, whose watcher makes a pass for each of the situations in `passes`, which `; `
/// separates. Pass N is at N seconds.
///
/// | Word | Means |
/// |---|---|
/// | `next` | A new attempt has formed. |
/// | `runs` | The attempt runs. Without this word or the last, it has ended. |
/// | `a=7@2` | A worker there ended with this exit code or signal, 2 s into the attempt. |
/// | `a=own`, `a=peer`, `a=busy` | It raised an exception of its own; failed in a collective; or runs on, and is handling one. |
/// | `a=timeout`, `a=away`, `a=stopped` | It timed out in a collective; runs outside one; or is stopped. `+` joins several workers. |
/// | `stall=b`, `stall` | Node 0 has ended it for a stall, with the culprits on this host or on several. |
/// | `all` | All living nodes have answered. |
/// | `late` | Whoever was dead at the attempt's end has been found silent. |
/// | `silent=b`, `left=b` | The attempt has lost this node. |
/// | `alone` | All agents have one name. |
/// | `few`, `done=1`, `dead` | Too few are left; so many have finished; none of the attempt's is left. |
/// | `spare=s`, `room`, `drained=b` | This host waits; the job has room; this one is seated and drained. |
///
/// It gives the last attempt's cause, the restarts that were used, the bad hosts and the outcome.
fn decided(max_restarts: u32, passes: &str) -> (Run, String) {
    let (mut state, mut generation, mut outcome) = (Value::Null, 1, None);
    for (second, situation) in (1..).zip(passes.split("; ")) {
        let words = Vec::from_iter(
            situation
                .split(' ')
                .map(|word| word.split_once('=').unwrap_or((word, ""))),
        );
        let word = |name: &str| {
            words
                .iter()
                .find_map(|(found, value)| (*found == name).then_some(*value))
        };
        let has = |name| word(name).is_some();
        generation += u64::from(has("next"));
        let says = (0..).zip(HOSTS).map(|(rank, host)| {
            let ends = Vec::from_iter(
                word(host)
                    .into_iter()
                    .flat_map(|ends| ends.split('+'))
                    .map(|end| worker(rank, end)),
            );
            serde_json::json!(Statement {
                max_restarts: Some(max_restarts),
                hosts_store: false,
                attempt: generation,
                failures: Failure::among(&ends, host, ELAPSED),
                stall: word("stall").filter(|_| rank == 0).map(|host| {
                    let node = HOSTS.iter().position(|known| *known == host);
                    let (rank, host) = (node.map(|node| node as u32), node.map(|_| host));
                    (
                        rank.unwrap_or(0),
                        Failure::of_stall(rank, host, &format!("all wait in call {second}")),
                    )
                }),
            })
        });
        let says = Vec::from_iter(says);
        let loss = word("silent").or(word("left")).map(|host| Loss {
            label: Some(host.into()),
            is_silent: has("silent"),
            is_sudden: false,
            text: format!("{host} is gone"),
        });
        let statement = |(rank, (label, says))| supervised::Statement {
            rank: Some(rank),
            label,
            says,
        };
        let tally = Tally {
            stage: Stage {
                generation,
                size: 3,
                ending: (!has("runs") && !has("next")).then_some("a node aborted it"),
                silence: word("silent").map(|_| Duration::from_millis(500)),
                loss: loss.as_ref(),
                ..Stage::default()
            },
            finished: word("done").map_or(0, |done| done.parse().unwrap()),
            statements: (0..)
                .zip(HOSTS.into_iter().zip(&says))
                .map(statement)
                .collect(),
            waiting: word("spare").into_iter().collect(),
            has_room: has("room"),
            barred: word("drained"),
            have_all_answered: has("all"),
            are_losses_known: has("late"),
            are_too_few: has("few"),
            has_several_labels: !has("alone"),
            is_watcher_seated: !has("dead"),
            is_of_a_dead_run: has("dead"),
        };
        let review = Run::from_state(&state).review(&tally, Time(second * 1000));
        if review.outcome.is_none() {
            let again = Run::from_state(&review.state).review(&tally, Time(u64::MAX));
            assert_eq!(
                again.state, review.state,
                "the watcher would never rest: {passes}"
            );
        }
        (state, outcome) = (review.state, review.outcome);
    }
    let run = Run::from_state(&state);
    let cause = run.cause().map(|cause| {
        format!(
            "{} {}",
            cause.kind.name(),
            cause.host.as_deref().unwrap_or("-")
        )
    });
    let mut text = format!(
        "{}, {} used",
        cause.unwrap_or("no cause".into()),
        run.restarts
    );
    text.extend(run.hosts.bad().map(|host| format!(", {host} is bad")));
    match outcome {
        Some(Outcome::Succeeded) => text += ", succeeded",
        Some(Outcome::Failed(why)) => text += &format!(", failed: {why}"),
        None => {}
    }
    (run, text)
}

fn worker(rank: u32, text: &str) -> WorkerEnd {
    let (end, after) = text.split_once('@').unwrap_or((text, "1"));
    let (exit_code, exception) = match end {
        "own" => (Some(1), Some("ValueError: x")),
        "peer" => (Some(1), Some("DistNetworkError: y")),
        "timeout" => (Some(1), Some("DistStoreError: Timed out")),
        "busy" => (None, Some("KeyError: z")),
        _ => (end.parse().ok(), None),
    };
    WorkerEnd {
        rank: Some(rank),
        exit_code,
        signal: end.starts_with("SIG").then(|| end.into()),
        exceptions: exception.into_iter().map(str::to_owned).collect(),
        is_stopped: end == "stopped",
        has_left_group: false,
        place: (end == "away").then(|| "load".into()),
        age: ELAPSED - Duration::from_secs(after.parse().unwrap()),
    }
}

fn check(max_restarts: u32, table: &[(&str, &str)]) {
    for (passes, expected) in table {
        assert_eq!(decided(max_restarts, passes).1, *expected, "{passes}");
    }
}

#[test]
#[rustfmt::skip]
fn an_attempt_has_one_cause_once_all_who_could_know_have_spoken() {
    check(9, &[
        ("a=peer",                         "no cause, 0 used"),
        ("a=peer late",                    "no cause, 0 used"),
        ("b=own",                          "no cause, 0 used"),
        ("b=own late",                     "worker_failed b, 1 used"),
        ("a=peer; a=peer c=SIGKILL@2 all", "worker_failed c, 1 used"),
        ("a=7@3 b=7@2 c=7@4 all",          "worker_failed b, 1 used"),
        ("a=peer b=busy all",              "worker_failed b, 1 used"),
        ("b=own; a=peer all",              "worker_failed b, 1 used"),
        ("b=own all; b=own all silent=c",  "worker_failed b, 1 used"),
        ("b=own; b=own left=c all",        "worker_failed b, 1 used"),
        ("b=peer+busy all",                "worker_failed b, 1 used"),
        ("a=SIGABRT b=stopped all",        "worker_failed b, 1 used"),
        ("a=timeout b=peer c=away all",    "worker_failed c, 1 used"),
        ("a=peer c=away all",              "worker_failed a, 1 used"),
        ("a=timeout b=away; a=timeout b=away c=away all",
                                           "worker_failed a, 1 used"),
        ("a=peer c=0@2 all",               "worker_failed c, 1 used"),
        ("a=0 b=own@2 all",                "worker_failed b, 1 used"),
        ("a=0 all",                        "node_left -, 0 used"),
        ("b=busy all",                     "node_left -, 0 used"),
    ]);
}

#[test]
#[rustfmt::skip]
fn only_a_workers_failure_costs_a_restart() {
    check(9, &[
        ("a=peer; a=peer silent=b all",             "node_lost b, 0 used"),
        ("a=3; a=3 silent=b all",                   "node_lost b, 0 used"),
        ("b=SIGTERM; b=SIGTERM left=b",             "node_left b, 0 used"),
        ("left=b; left=b a=own all",                "node_left b, 0 used"),
        ("runs spare=s",                            "no cause, 0 used"),
        ("runs spare=s room; a=peer b=SIGTERM all", "grew s, 0 used"),
        ("runs drained=b; a=peer all",              "drained b, 0 used"),
        ("done=3",                                  "no cause, 0 used, succeeded"),
    ]);
}

#[test]
#[rustfmt::skip]
fn all_hosts_spend_one_budget() {
    check(2, &[
        ("a=7 all; next; silent=b; next; c=8 all",
         "worker_failed c, 2 used, c is bad"),
        ("a=7 all; next; b=8 all; next; c=own all",
         "worker_failed c, 2 used, b is bad, failed: rank 2 (c) exited with 1: ValueError: x; the job has used up its 2 restarts"),
        ("a=7 all; next; b=8 all; next; a=peer silent=c all few",
         "node_lost c, 2 used, b is bad"),
        ("a=7 all; next; b=8 all; next; silent=a dead all",
         "node_lost a, 0 used"),
        ("a=7 all; next spare=s; silent=a dead all",
         "node_lost a, 1 used"),
        ("a=7 all few done=2",
         "worker_failed a, 1 used, failed: rank 0 (a) exited with 7; 2 of its nodes have finished, so too few are left to restart"),
        ("silent=a all few done=2 dead",
         "node_lost a, 0 used"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_stall_costs_a_restart_and_counts_against_the_culprits_host() {
    check(9, &[
        ("stall=b a=peer c=own late",        "stalled b, 1 used"),
        ("stall=b all; next; stall=b all",   "stalled b, 2 used, b is bad"),
        ("stall=b all; next; b=7 all",       "worker_failed b, 2 used, b is bad"),
        ("stall all; next; stall all",       "stalled -, 2 used"),
        ("stall=b silent=b all",             "node_lost b, 0 used"),
    ]);
    check(0, &[("stall=b all", "stalled b, 0 used, failed: all wait in call 1; --max-restarts is 0")]);
}

#[test]
fn a_relaunch_does_not_inherit_the_budget_that_dead_nodes_gave() {
    assert_eq!(decided(9, "a=7 all; next; a=0 dead").0.max_restarts, None);
}

#[test]
#[rustfmt::skip]
fn without_restarts_a_lost_node_is_replaced_only_at_once() {
    check(0, &[
        ("a=7 all",                 "worker_failed a, 0 used, failed: rank 0 (a) exited with 7; --max-restarts is 0"),
        ("a=peer silent=b all",     "node_lost b, 0 used"),
        ("left=b all few",          "node_left b, 0 used"),
        ("a=7; a=7 all dead",       "worker_failed a, 0 used"),
        ("a=peer silent=b all few", "node_lost b, 0 used, failed: b is gone; too few nodes are left, and with \
                                     --max-restarts 0 the job waits for no others"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_bad_host_makes_no_job_grow() {
    check(9, &[
        ("b=7 all; next; silent=c; next; b=7 all",       "worker_failed b, 2 used, b is bad"),
        ("b=7 all alone; next; b=7 all alone",           "worker_failed b, 2 used"),
        ("b=7 all; next; b=7 all; next spare=b room",    "no cause, 2 used, b is bad"),
        ("b=7 all; next; b=7 all; next spare=s room",    "grew s, 2 used, b is bad"),
    ]);
}

#[test]
fn the_time_between_attempts_is_lost_and_a_new_run_keeps_only_the_last_attempt() {
    let (mut run, _) = decided(
        9,
        "runs; a=7; a=7 all; next; silent=b; silent=b; silent=b; next",
    );
    let times = Vec::from_iter(
        run.entries()
            .map(|entry| (entry.attempt, entry.began, entry.ended)),
    );
    assert_eq!(
        times,
        [(2, Time(4000), Some(Time(5000))), (3, Time(8000), None)]
    );
    assert_eq!(run.lost_ms, 5500);
    assert_eq!(
        run.causes,
        [(CauseKind::WorkerFailed, 1), (CauseKind::NodeLost, 1)].into()
    );

    let last = run.current.clone();
    run.follow(
        &Stage {
            run: 1,
            ..Stage::default()
        },
        Time(0),
    );
    let expected = Run {
        number: 1,
        launched: Some(Time(1001)),
        previous: last,
        ..Run::default()
    };
    assert_eq!(run, expected);
}
