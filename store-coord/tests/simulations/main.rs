//! Costs and seeded schedules, in one process and on a clock that jumps ahead when all wait.

mod growth;
mod leases;
mod ledger_ttl;
mod link;
mod mishaps;
#[path = "../probe/mod.rs"]
mod probe;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join_all, poll_immediate};
use probe::{Cost, Probe};
use store_coord::{Checkpoint, Delivery, FanIn, Group, Ledger, Member};
use store_core::{ErrorKind, Result, Store};
use store_hash::HashStore;

const LIMIT: usize = 1 << 20;

async fn form(store: Arc<dyn Store>, size: u32) -> Vec<Group> {
    let joins = (0..size).map(|rank| tokio::spawn(Group::join(store.clone(), "g", rank, size)));
    join_all(joins)
        .await
        .into_iter()
        .map(|group| group.unwrap().unwrap())
        .collect()
}

async fn num_keys(store: &dyn Store) -> u64 {
    store.as_key_counting().unwrap().num_keys().await.unwrap()
}

async fn costs(size: u32) -> Vec<(&'static str, Cost)> {
    let probe = Probe::new(true, LIMIT);
    let mut costs = Vec::new();
    let mut note = |what| costs.push((what, std::mem::take(&mut *probe.cost.lock())));
    let mut groups = form(probe.clone(), size).await;
    note("join");
    join_all(
        groups
            .iter_mut()
            .map(async |group| group.barrier().await.unwrap()),
    )
    .await;
    note("barrier");
    join_all(
        groups
            .iter_mut()
            .map(async |group| group.all_gather(&[0; 128]).await.unwrap()),
    )
    .await;
    note("all_gather");
    let absent = Vec::from_iter(0..size / 2);
    join_all(groups[absent.len()..].iter_mut().map(async |group| {
        assert_eq!(group.barrier().await.unwrap_err().missing_ranks(), absent);
    }))
    .await;
    note("barrier that times out");
    join_all((size / 2..size).map(async |rank| {
        let error = Group::join(probe.clone(), "g", rank, size)
            .await
            .unwrap_err();
        assert_eq!(error.missing_ranks(), absent);
    }))
    .await;
    note("join that times out");
    costs
}

#[tokio::test(start_paused = true)]
async fn twice_the_ranks_cost_twice_the_requests_and_keys() {
    for ((what, small), (_, large)) in costs(256).await.into_iter().zip(costs(512).await) {
        // Rank 0 skips a few steps that the others take.
        let at_most_twice = |small, large| large <= 2 * small + 4;
        let doubles =
            at_most_twice(small.requests, large.requests) && at_most_twice(small.keys, large.keys);
        assert!(doubles, "{what}: {small:?}, then {large:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_barriers_and_many_joins_leave_the_key_count_flat() {
    let store: Arc<dyn Store> = Arc::new(HashStore::new());
    let mut counts = BTreeSet::new();
    for barriers in [10, 10_000, 10, 10] {
        join_all(form(store.clone(), 3).await.iter_mut().map(async |group| {
            for barrier in 0..barriers {
                // The first is late, so that the others time out and leave reports.
                if (barrier, group.rank()) == (0, 1) {
                    tokio::time::sleep(Duration::from_secs(1000)).await;
                }
                while group.barrier().await.is_err() {}
            }
        }))
        .await;
        counts.insert(num_keys(&*store).await);
    }
    assert_eq!(counts.len(), 1, "{counts:?}");
}

/// Polls `run` so often, and then drops it, as a kill would.
async fn killed_after(steps: u32, run: impl Future) {
    let mut run = Box::pin(run);
    for _ in 0..steps {
        if poll_immediate(&mut run).await.is_some() {
            return;
        }
        tokio::task::yield_now().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rerun_reads_nothing_of_runs_killed_at_any_step_in_any_order_of_starting() {
    for seed in 0..1500 {
        let mut rng = Rng::with_seed(seed);
        let store: Arc<dyn Store> = match seed % 2 {
            0 => Probe::new(false, LIMIT),
            _ => Arc::new(HashStore::new()),
        };
        let gather = async |value: &str, rank, size| {
            Group::join(store.clone(), "g", rank, size)
                .await?
                .all_gather(value.as_bytes())
                .await
        };
        for _ in 0..rng.u32(1..3) {
            let size = rng.u32(3..5);
            let ranks =
                (0..size).map(|rank| killed_after(rng.u32(..50), gather("dead", rank, size)));
            join_all(Vec::from_iter(ranks)).await;
        }
        let absent = Vec::from_iter((0..4).filter(|_| seed % 3 == 0 && rng.bool()));
        let starts = (0..4).map(|rank| (rank, [0, 0, 1, 5000][rng.usize(..4)]));
        let present = Vec::from_iter(starts.filter(|(rank, _)| !absent.contains(rank)));
        join_all(present.into_iter().map(async |(rank, delay)| {
            tokio::time::sleep(Duration::from_millis(delay)).await;
            match gather("live", rank, 4).await {
                Ok(values) => assert!(values == ["live"; 4] && absent.is_empty(), "seed {seed}"),
                Err(error) => assert!(
                    error.missing_ranks() == absent && !absent.is_empty(),
                    "seed {seed}: {error}"
                ),
            }
        }))
        .await;
    }
}

async fn until_ok<T>(mut call: impl AsyncFnMut() -> Result<T>) -> T {
    loop {
        match call().await {
            Ok(value) => return value,
            Err(error) => assert!(
                matches!(error.kind(), ErrorKind::ConnectionLost | ErrorKind::Timeout),
                "{error}"
            ),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn calls_repeated_after_lost_writes_count_once() {
    for seed in 0..100 {
        let probe = Probe::new(true, 200);
        let mut groups = form(probe.clone(), 4).await;
        *probe.flakiness.lock() = Some(Rng::with_seed(seed));
        join_all(groups.iter_mut().map(async |group| {
            for round in 0..5 {
                let value = |rank| [round, rank as u8].repeat(60);
                let own = value(group.rank());
                let all = until_ok(async || group.all_gather(&own).await).await;
                assert_eq!(all, [0, 1, 2, 3].map(value), "seed {seed}");
            }
        }))
        .await;

        let rounds = FanIn::new(probe.clone(), "f", 3).unwrap();
        let sending = join_all(["a", "b", "c"].map(async |sender| {
            let _: Delivery =
                until_ok(async || rounds.send(0, sender, &[("v", &[1; 300])]).await).await;
        }));
        let serving = until_ok(async || rounds.serve(0, |all| Ok(vec![all.len() as u8])).await);
        let (result, _) = tokio::join!(serving, sending);
        assert_eq!(
            (result.senders.concat(), result.value[0]),
            ("abc".into(), 3),
            "seed {seed}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn ranks_that_time_out_and_join_again_all_end_in_one_group() {
    for seed in 0..200 {
        let (mut rng, store) = (Rng::with_seed(seed), Probe::new(false, LIMIT));
        let ranks =
            Vec::from_iter((0..4).map(|rank| (rank, rng.u64(..8) * 500, rng.u64(2..5) * 500)));
        let ids = join_all(ranks.into_iter().map(async |(rank, delay, timeout)| {
            tokio::time::sleep(Duration::from_millis(delay)).await;
            let member = Member::new(rank, 4)
                .unwrap()
                .with_timeout(Duration::from_millis(timeout));
            until_ok(async || member.clone().join(store.clone(), "g").await)
                .await
                .id()
                .to_owned()
        }));
        let ids = tokio::time::timeout(Duration::from_secs(600), ids).await;
        assert_eq!(
            ids.map(|ids| BTreeSet::from_iter(ids).len()),
            Ok(1),
            "seed {seed}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_later_timeout_no_longer_names_a_rank_that_has_come() {
    let [first, second, _] = &mut form(Probe::new(false, LIMIT), 3).await[..] else {
        unreachable!()
    };
    assert_eq!(first.barrier().await.unwrap_err().missing_ranks(), [1, 2]);
    assert_eq!(second.barrier().await.unwrap_err().missing_ranks(), [2]);
    assert_eq!(
        first.all_gather(b"").await.unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
}

#[tokio::test]
async fn over_seeded_schedules_and_resumes_each_item_is_finished_once() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let items = rng.u64(..300);
        let mut ledger = Ledger::start(Probe::new(true, LIMIT), "l", items)
            .await
            .unwrap();
        let mut finished = BTreeSet::new();
        while finished.len() < items as usize {
            // Each run has its own slow item, which never finishes in it unless it is the last.
            let slow = rng.u64(..items + 20);
            let (mut handed_out, mut in_flight) = (Vec::new(), Vec::new());
            let to_do = Vec::from_iter((0..items).filter(|item| !finished.contains(item)));
            for _ in 0..rng.u32(1..150) {
                let claimed = ledger.claim(rng.usize(1..6)).await.unwrap();
                handed_out.extend(claimed.clone());
                in_flight.extend(claimed.into_iter().filter(|item| *item != slow));
                rng.shuffle(&mut in_flight);
                let done = in_flight.split_off(rng.usize(..=in_flight.len()));
                ledger.finish(&done).await.unwrap();
                assert!(
                    done.into_iter().all(|item| finished.insert(item)),
                    "seed {seed}"
                );
            }
            let saved = serde_json::to_vec(&ledger.checkpoint().await.unwrap()).unwrap();
            handed_out.extend(ledger.claim(1000).await.unwrap());
            assert_eq!(handed_out, to_do, "seed {seed}");
            let checkpoint = serde_json::from_slice(&saved).unwrap();
            ledger = Ledger::resume(Probe::new(rng.bool(), LIMIT), "l", &checkpoint)
                .await
                .unwrap();
        }
        assert_eq!(ledger.claim(1).await.unwrap(), [0; 0], "seed {seed}");
    }
}

#[tokio::test]
async fn one_stuck_item_among_ten_million_keeps_checkpoint_and_store_small() {
    let store: Arc<dyn Store> = Arc::new(HashStore::new());
    let ledger = Ledger::start(store.clone(), "l", 10_000_000).await.unwrap();
    while let mut items @ [_, ..] = &ledger.claim(10_000).await.unwrap()[..] {
        if items[0] == 0 {
            items = &items[1..];
        }
        ledger.finish(items).await.unwrap();
        assert!(num_keys(&*store).await < 140);
    }
    let checkpoint = ledger.checkpoint().await.unwrap();
    let saved = serde_json::to_string(&checkpoint).unwrap();
    assert_eq!(
        saved,
        r#"{"version":1,"items":10000000,"watermark":0,"finished":[[1,10000000]]}"#
    );
    Ledger::resume(store.clone(), "l", &checkpoint)
        .await
        .unwrap();
    assert_eq!(num_keys(&*store).await, 2);
}

#[test]
fn a_checkpoint_that_is_newer_or_damaged_is_refused() {
    for (text, complaint) in [
        (r#"{"version":2,"blocks":[]}"#, "version 2"),
        (
            r#"{"version":1,"items":5,"watermark":6,"finished":[]}"#,
            "0..6",
        ),
        (
            r#"{"version":1,"items":5,"watermark":0,"finished":[[3,2]]}"#,
            "3..2",
        ),
        (r#"{"version":1,"items":5,"finished":[]}"#, "watermark"),
    ] {
        let error = serde_json::from_str::<Checkpoint>(text)
            .unwrap_err()
            .to_string();
        assert!(error.contains(complaint), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn ranks_that_waited_together_name_only_the_absent_however_staggered() {
    // With the second, rank 2 dies after the liveness check, and the last rank starts a final generation.
    for (starts, absent) in [([0, 2300, 4600, u64::MAX], 3), ([0, 500, 1000, 5300], 2)] {
        let store = Probe::new(false, LIMIT);
        let present = (0..4).zip(starts).filter(|(_, start)| *start != u64::MAX);
        join_all(present.map(async |(rank, start)| {
            tokio::time::sleep(Duration::from_millis(start)).await;
            let member = Member::new(rank, 4)
                .unwrap()
                .with_timeout(Duration::from_secs(6));
            let joining = member.join(store.clone(), "g");
            if rank == absent {
                tokio::time::timeout(Duration::from_secs(4), joining)
                    .await
                    .unwrap_err();
            } else {
                assert_eq!(
                    joining.await.unwrap_err().missing_ranks(),
                    [absent],
                    "rank {rank}"
                );
            }
        }))
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn rounds_that_never_complete_and_refused_workers_leave_no_keys() {
    let store: Arc<dyn Store> = Arc::new(HashStore::new());
    let rounds = FanIn::new(store.clone(), "f", 2).unwrap();
    let mut ledger = Ledger::start(store.clone(), "l", 9).await.unwrap();
    let mut counts = Vec::new();
    for round in 0..40 {
        for sender in ["a", "b"].iter().take(1 + round as usize % 2) {
            assert_eq!(
                rounds.send(round, sender, &[]).await.unwrap(),
                Delivery::Sent
            );
        }
        assert_eq!(
            rounds.serve(round, |_| Ok(vec![])).await.is_ok(),
            round % 2 == 1
        );
        let next = Ledger::start(store.clone(), "l", 9).await.unwrap();
        let old = std::mem::replace(&mut ledger, next);
        assert!(old.finish(&[1]).await.is_err() && old.claim(1).await.is_err());
        counts.push(num_keys(&*store).await);
    }
    assert_eq!(counts[19], counts[39]);
}
