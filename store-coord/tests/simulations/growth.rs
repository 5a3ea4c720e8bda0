//! Ten times the work costs about ten times the requests, keys and bytes.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use store_coord::{Delivery, FanIn, Group, Ledger, Member};

use crate::probe::{Cost, Mishap, Probe};
use crate::{LIMIT, form};

async fn assert_linear(few: u32, cost_of: impl AsyncFn(u32) -> Cost) {
    let (small, large) = (cost_of(few).await, cost_of(10 * few).await);
    // Bytes have more room, because numbers get longer.
    let is_linear = large.requests <= 11 * small.requests
        && large.keys <= 11 * small.keys
        && large.bytes <= 14 * small.bytes;
    assert!(is_linear, "{small:?}, then {large:?}");
}

#[tokio::test]
async fn finishes_that_each_leave_a_gap() {
    assert_linear(4000, async |finishes| {
        let (probe, finishes) = (Probe::new(true, LIMIT), u64::from(finishes));
        let ledger = Ledger::start(probe.clone(), "l", 2 * finishes)
            .await
            .unwrap();
        for item in 0..finishes {
            ledger.finish(&[2 * item]).await.unwrap();
        }
        let unfinished = ledger.checkpoint().await.unwrap().unfinished().flatten();
        assert!(unfinished.eq((0..finishes).map(|item| 2 * item + 1)));
        *probe.cost.lock()
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn scattered_items_that_a_worker_holds_and_then_gives_back() {
    assert_linear(200, async |claims| {
        let (probe, claims) = (Probe::new(true, LIMIT), u64::from(claims));
        let options = Ledger::options().with_ttl(Duration::from_secs(10));
        let first = options.start(probe.clone(), "l", 2 * claims).await.unwrap();
        let second = Ledger::join(probe.clone(), "l").await.unwrap();
        for (worker, item) in [&first, &second].into_iter().cycle().zip(0..2 * claims) {
            assert_eq!(worker.claim(1).await.unwrap(), [item]);
        }
        for item in 0..claims {
            first.release(&[2 * item]).await.unwrap();
        }
        *probe.cost.lock()
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn groups_with_distinct_names() {
    assert_linear(300, async |groups| {
        let probe = Probe::new(true, LIMIT);
        for name in 0..groups {
            let mut group = Group::join(probe.clone(), &name.to_string(), 0, 1)
                .await
                .unwrap();
            group.barrier().await.unwrap();
            group.close().await.unwrap();
        }
        assert_eq!(probe.keys().await.len(), 0);
        *probe.cost.lock()
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn senders_of_whom_some_die_and_some_are_slow() {
    assert_linear(300, async |senders| {
        let probe = Probe::new(true, LIMIT);
        let server = FanIn::new(probe.clone(), "f", senders).unwrap();
        let slow = join_all((0..senders).map(async |sender| {
            let handle = probe.handle();
            let rounds = FanIn::new(handle.clone(), "f", 1).unwrap();
            // Between drawing its ticket and writing it.
            handle.plan(2, Mishap::Delay(Duration::from_secs(100)));
            let delivery = rounds.send(0, &format!("slow {sender}"), &[]).await;
            assert_eq!(delivery.unwrap(), Delivery::Missed);
            handle.cost.lock().bytes
        }));
        let quick = async {
            tokio::time::sleep(Duration::from_millis(1)).await;
            for sender in 0..senders {
                let delivery = server.send(0, &sender.to_string(), &[]).await;
                assert_eq!(delivery.unwrap(), Delivery::Sent);
            }
        };
        let (slow, (), result) = tokio::join!(slow, quick, server.serve(0, |_| Ok(vec![])));
        assert_eq!(result.unwrap().senders.len(), senders as usize);
        let mut cost = *probe.cost.lock();
        cost.bytes += slow.iter().sum::<usize>();
        cost
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_huge_world_that_never_comes_costs_little_and_is_swept() {
    let (probe, size) = (Probe::new(true, LIMIT), 1 << 20);
    let present = [0, 70_000, size - 1];
    join_all(present.map(async |rank| {
        let member = Member::new(rank, size).unwrap();
        let member = member.with_timeout(Duration::from_secs(1));
        let error = member.join(probe.clone(), "g").await.unwrap_err();
        let absent = (0..size).filter(|rank| !present.contains(rank));
        assert!(absent.eq(error.missing_ranks().iter().copied()), "{error}");
    }))
    .await;
    let mut group = Group::join(probe.clone(), "g", 0, 1).await.unwrap();
    group.close().await.unwrap();
    let cost = *probe.cost.lock();
    assert!(cost.keys < 100_000, "{cost:?}");
    let keys = probe.keys().await;
    assert!(keys.iter().all(|key| key.contains("/claim/")), "{keys:?}");
}

fn searching_for(seconds: u64) -> Arc<Probe> {
    let probe = Probe::new(true, LIMIT);
    probe.search_time.set(Duration::from_secs(seconds)).unwrap();
    probe
}

#[tokio::test(start_paused = true)]
async fn only_the_end_of_a_large_group_costs_a_search_and_a_slow_one_is_given_up() {
    for (size, seconds, searches) in [(255, 0, 0), (256, 0, 1), (256, 100, 1)] {
        let probe = searching_for(seconds);
        let run = async || {
            let mut groups = form(probe.clone(), size).await;
            join_all(
                groups
                    .iter_mut()
                    .map(async |group| group.barrier().await.unwrap()),
            )
            .await;
            groups
        };
        drop(run().await);
        assert_eq!(*probe.searches.lock(), 0);
        let mut groups = run().await;
        assert_eq!(*probe.searches.lock(), searches);
        let mut last = groups.pop().unwrap();
        for group in &mut groups {
            group.close().await.unwrap();
        }
        *probe.cost.lock() = Cost::default();
        last.close().await.unwrap();
        assert_eq!(*probe.searches.lock(), 2 * searches);
        let cost = *probe.cost.lock();
        assert_eq!(cost.requests < 100, (size, seconds) == (256, 0), "{cost:?}");
        assert_eq!(probe.keys().await, [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_ledgers_run_goes_in_one_search_and_a_slow_one_is_given_up() {
    for seconds in [0, 100] {
        let probe = searching_for(seconds);
        let ledger = Ledger::start(probe.clone(), "l", 100).await.unwrap();
        for item in 0..100 {
            ledger.finish(&[item]).await.unwrap();
        }
        *probe.cost.lock() = Cost::default();
        Ledger::start(probe.clone(), "l", 100).await.unwrap();
        let cost = *probe.cost.lock();
        assert_eq!(cost.requests < 100, seconds == 0, "{cost:?}");
        assert_eq!(*probe.searches.lock(), 1);
        assert_eq!(probe.keys().await.len(), 2);
    }
}
