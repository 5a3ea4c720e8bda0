//! Slow ranks, in simulated training.

use serde_json::json;

use super::super::pace::{Pace, slow_ranks};
use super::super::probe::{Counts, Groups};
use super::super::snapshot::Reading;
use super::records;

/// Each rank computes for `length(rank, step)` seconds, and then all meet. It gives the slow ranks, with their shares
/// in percent. Each host's clock is off by another hour.
fn slow(
    recorder: &str,
    size: u32,
    steps: u64,
    mut length: impl FnMut(u32, u64) -> f64,
) -> Vec<(u32, u32)> {
    let (mut entries, mut now) = (vec![Vec::new(); size as usize], 0.0);
    for step in 0..steps {
        let arrivals = Vec::from_iter((0..size).map(|rank| now + length(rank, step)));
        let began = std::mem::replace(
            &mut now,
            arrivals.iter().copied().fold(0.0, f64::max) + 0.001,
        );
        for (rank, arrival) in arrivals.into_iter().enumerate() {
            let clock = |seconds: f64| ((seconds + 3600.0 * rank as f64) * 1e9) as u64;
            // A GPU's call is recorded as the step begins.
            let (created, duration) = if recorder == "gloo" {
                (arrival, None)
            } else {
                (began, Some(1e3 * (now - arrival)))
            };
            entries[rank].push(json!({
                "process_group": ["0", ""], "collective_seq_id": step, "retired": true, "duration_ms": duration,
                "time_created_ns": clock(created), "time_discovered_completed_ns": clock(now),
            }));
        }
    }
    let groups = Groups {
        ranks: [("0".into(), (0..size).collect())].into(),
        recorders: Vec::new(),
    };
    let paces = (0..).zip(entries).map(|(rank, entries)| {
        let (counts, records) = (&Counts::default(), &[records(recorder, entries)]);
        Pace::of(
            rank,
            Reading {
                world_size: size,
                counts,
                groups: &groups,
                position: None,
                records,
            },
        )
        .unwrap()
    });
    let slow = slow_ranks(&Vec::from_iter(paces)).into_iter();
    slow.map(|slow| (slow.rank, (100.0 * slow.share).round() as u32))
        .collect()
}

#[test]
fn a_rank_that_is_a_tenth_slower_is_named_with_what_it_costs() {
    for (recorder, size) in [("gloo", 2), ("gloo", 3), ("nccl2", 16)] {
        let mut rng = fastrand::Rng::with_seed(size.into());
        let length = |rank, step| {
            let checkpoint = if (rank, step) == (0, 70) { 30.0 } else { 0.0 };
            checkpoint + if rank == 1 { 0.11 } else { 0.1 } + 0.002 * rng.f64()
        };
        assert_eq!(
            slow(recorder, size, 100, length),
            [(1, 9)],
            "{recorder}, {size} ranks"
        );
    }
}

#[test]
fn a_rank_is_named_soon_after_it_slows_down_and_no_longer_once_it_has_recovered() {
    let slow_in = |steps: std::ops::Range<u64>| {
        slow("gloo", 3, 1000, |rank, step| {
            if rank == 2 && steps.contains(&step) {
                0.2
            } else {
                0.1
            }
        })
    };
    assert_eq!(
        (slow_in(860..1000), slow_in(0..860)),
        (vec![(2, 50)], vec![])
    );
}

#[test]
fn equal_ranks_are_not_named_however_uneven_their_steps() {
    for seed in 0..60 {
        let (mut rng, size) = (
            fastrand::Rng::with_seed(seed),
            [2, 3, 40][seed as usize % 3],
        );
        let length = |rank, step| match (rank, step % 50) {
            (0, 0) => 5.0,
            _ => 0.2 * rng.f64(),
        };
        assert_eq!(slow("gloo", size, 40 + 2 * seed, length), [], "seed {seed}");
    }
}
