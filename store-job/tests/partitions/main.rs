//! A job's agents under seeded partitions, on a clock that jumps ahead.

mod fleet;

use std::time::Duration;

use fastrand::Rng;
use fleet::{Fleet, Mishap, Pair, STORE, TTL};
use store_job::{CauseKind, JobReport, JobState};
use test_support::world::{Health, simulate};
use tokio::time::sleep;

/// Often within a step or two of the protocol, and often about a `ttl`.
fn a_while(rng: &mut Rng) -> Duration {
    let longest = [100, 1000, 6000, 6000, 15_000][rng.usize(..5)];
    Duration::from_millis(rng.u64(..longest))
}

fn any_fault(rng: &mut Rng) -> Health {
    [Health::Stalled, Health::Cut][rng.usize(..2)]
}

/// Two sides, or all against the store, or any links at all.
fn any_partition(agents: usize, rng: &mut Rng) -> Vec<Pair> {
    let sides = Vec::from_iter((0..=agents).map(|_| rng.bool()));
    let pairs = (0..=agents).flat_map(|high| (0..high).map(move |low| (low, high)));
    match rng.u8(..5) {
        0 => pairs
            .filter(|(low, high)| sides[*low] != sides[*high])
            .collect(),
        1 => pairs.filter(|(low, _)| *low == STORE).collect(),
        2 => pairs
            .filter(|(low, high)| *low == STORE && sides[*high])
            .collect(),
        3 => pairs.filter(|_| rng.bool()).collect(),
        _ => Vec::new(),
    }
}

/// Waits until the first attempt runs, and all its nodes have heard of the spares.
async fn settle(fleet: &Fleet) -> u64 {
    fleet.until_whole(2 * TTL).await;
    sleep(6 * TTL).await;
    fleet.until_whole(6 * TTL).await
}

/// Every attempt is there, all that have ended have a cause, and only true crashes have cost a restart.
async fn check_history(fleet: &Fleet, attempts: u64) {
    sleep(TTL).await;
    let report = JobReport::read(&fleet.store.connect().0, "job")
        .await
        .unwrap();
    let entries = report.history.attempts();
    assert!(
        entries.len() as u64 >= attempts
            && (1..)
                .zip(entries)
                .all(|(number, entry)| entry.attempt == number),
        "{entries:?}"
    );
    let mut charged = 0;
    for entry in &entries[..entries.len() - 1] {
        let cause = entry.cause.clone().unwrap();
        if cause.kind == CauseKind::WorkerFailed {
            assert!(
                fleet
                    .state
                    .lock()
                    .crashes
                    .contains(&(entry.attempt, cause.host.unwrap()))
            );
            charged += 1;
        }
    }
    assert!(report.summary.restarts().0 <= charged, "{entries:?}");
}

#[test]
fn each_crash_of_a_connected_job_costs_one_restart() {
    simulate(20, async |seed, rng| {
        let fleet = Fleet::new(seed, 3..=3, 3);
        settle(&fleet).await;
        fleet.state.lock().time_to_stop = Some(TTL * rng.u32(..3));
        for _ in 0..4 {
            let crashing = [rng.usize(1..=3), rng.usize(1..=3)];
            (fleet.state.lock().mishaps).extend(crashing.map(|agent| (agent, Mishap::Crash)));
            sleep(4 * TTL).await;
        }
        check_history(&fleet, 5).await;
        let report = JobReport::read(&fleet.store.connect().0, "job")
            .await
            .unwrap();
        assert_eq!((fleet.whole(), report.summary.restarts().0), (Some(5), 4));
    });
}

#[test]
fn no_schedule_of_partitions_has_workers_of_two_attempts_running_and_the_job_recovers() {
    simulate(200, async |seed, rng| {
        let (min, max, agents) = [
            (1, 1, 2),
            (1, 1, 3),
            (1, 2, 3),
            (2, 2, 3),
            (2, 2, 4),
            (2, 3, 5),
        ][rng.usize(..6)];
        let (fleet, mut may_leave) = (Fleet::new(seed, min..=max, agents), true);
        settle(&fleet).await;
        for _ in 0..rng.u32(1..12) {
            fleet.partition(any_partition(agents, rng), any_fault(rng));
            let mishap = match rng.u8(..8) {
                0 => Some(Mishap::Crash),
                1 => std::mem::take(&mut may_leave).then_some(Mishap::Signal),
                _ => None,
            };
            (fleet.state.lock().mishaps)
                .extend(mishap.map(|mishap| (rng.usize(1..=agents), mishap)));
            sleep(a_while(rng)).await;
        }
        fleet.mend();
        fleet.state.lock().mishaps.clear();
        sleep(6 * TTL).await;
        let attempts = fleet.until_whole(30 * TTL).await;
        assert_eq!(fleet.state.lock().overlaps.first(), None);
        check_history(&fleet, attempts).await;
    });
}

#[test]
fn no_partition_ends_an_attempt_that_none_could_follow() {
    simulate(100, async |seed, rng| {
        let size = rng.u32(1..=3);
        let fleet = Fleet::new(seed, size..=size, size as usize);
        settle(&fleet).await;
        for _ in 0..6 {
            fleet.partition(any_partition(size as usize, rng), any_fault(rng));
            sleep(2 * a_while(rng)).await;
        }
        fleet.mend();
        sleep(3 * TTL).await;
        assert_eq!(fleet.whole(), Some(1));
    });
}

#[test]
fn an_outage_of_the_store_alone_pauses_nobody() {
    simulate(60, async |seed, rng| {
        let (min, max, agents) =
            [(1, 1, 1), (1, 1, 2), (2, 2, 2), (1, 2, 4), (3, 3, 4)][rng.usize(..5)];
        let fleet = Fleet::new(seed, min..=max, agents);
        let attempt = settle(&fleet).await;
        for _ in 0..3 {
            sleep(a_while(rng)).await;
            fleet.store.health.send_replace(any_fault(rng));
            sleep(4 * a_while(rng)).await;
            if rng.bool() {
                *fleet.store.data.lock() = Default::default();
            }
            fleet.store.health.send_replace(Health::Up);
            sleep(3 * TTL).await;
        }
        let pauses = fleet.state.lock().pauses;
        assert_eq!((fleet.whole(), pauses), (Some(attempt), 0));
    });
}

#[test]
fn a_silent_node_is_named_and_is_replaced_as_soon_as_a_spare_comes() {
    simulate(20, async |seed, rng| {
        let fleet = Fleet::new(seed, 2..=2, 2);
        settle(&fleet).await;
        let (lost, other) = [(1, 2), (2, 1)][rng.usize(..2)];
        fleet.partition([(STORE, lost), (1, 2), (lost, 3)], any_fault(rng));
        sleep(5 * TTL).await;
        let report = JobReport::read(&fleet.store.connect().0, "job")
            .await
            .unwrap();
        let alive = Vec::from_iter(report.nodes.iter().map(|node| node.is_alive));
        assert_eq!(
            (report.summary.attempt, report.summary.state, alive),
            (1, JobState::Running, vec![lost == 2, lost == 1])
        );
        let workers = fleet.state.lock().workers.clone();
        assert!(workers[&lost].are_paused && !workers[&other].are_paused);

        fleet.start(3);
        sleep(5 * TTL).await;
        let state = fleet.state.lock();
        assert_eq!(
            (state.workers[&3].attempt, state.workers[&3].rank),
            (2, workers[&lost].rank)
        );
        assert_eq!(state.overlaps.first(), None);
    });
}

#[test]
fn a_signalled_node_winds_up_unpaused_before_a_spare_gets_its_rank() {
    simulate(20, async |seed, rng| {
        let size = rng.u32(1..=2);
        let fleet = Fleet::new(seed, size..=size, size as usize + 1);
        settle(&fleet).await;
        let signalled = *fleet.state.lock().workers.keys().next_back().unwrap();
        let time_to_stop = TTL * rng.u32(..2);
        fleet.state.lock().time_to_stop = Some(time_to_stop);
        fleet.state.lock().mishaps.insert(signalled, Mishap::Signal);
        sleep(time_to_stop + TTL / 8).await;
        fleet.state.lock().time_to_stop = Some(Duration::ZERO);
        sleep(TTL * 3 / 4).await;
        let attempts = Vec::from_iter(fleet.state.lock().workers.values().map(|own| own.attempt));
        assert_eq!(
            attempts,
            [if size == 1 { 2 } else { 1 }],
            "the other node has its grace"
        );
        sleep(TTL).await;
        let pauses = fleet.state.lock().pauses;
        assert_eq!((fleet.whole(), pauses), (Some(2), 0));
    });
}
