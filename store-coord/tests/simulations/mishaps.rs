//! One request of a call is slow, cut or unanswered. Each test tries every request in turn.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use store_coord::{Delivery, FanIn, Group, Ledger};
use store_core::{ErrorKind, Result, Store};
use tokio::time::sleep;

use crate::probe::{Mishap, Probe};
use crate::{form, killed_after};

/// So that [`LONG`] is split.
const LIMIT: usize = 300;
const LONG: [u8; 1000] = [7; 1000];
const SLOW: Mishap = Mishap::Delay(Duration::from_secs(100));
const MOMENT: Duration = Duration::from_secs(10);

fn two_handles() -> (Arc<Probe>, Arc<Probe>) {
    let probe = Probe::new(true, LIMIT);
    (probe.handle(), probe)
}

fn rounds(probe: &Arc<Probe>) -> FanIn {
    let rounds = FanIn::new(probe.clone(), "f", 1).unwrap();
    rounds.with_rounds_kept(1)
}

async fn complete(rounds: &FanIn, round: u64) {
    let _: Delivery = rounds.send(round, "quick", &[]).await.unwrap();
    rounds.serve(round, |_| Ok(LONG.into())).await.unwrap();
}

async fn assert_none_with(probe: &Probe, text: &str, step: usize) {
    let mut keys = probe.keys().await;
    keys.retain(|key| key.contains(text));
    assert_eq!(keys, [""; 0], "step {step}");
}

#[tokio::test(start_paused = true)]
async fn a_send_whose_round_expires_is_missed_and_leaves_nothing() {
    for step in 0..7 {
        let (slow, probe) = two_handles();
        slow.plan(step, SLOW);
        let sending = async { rounds(&slow).send(0, "slow", &[("v", &LONG)]).await };
        let (delivery, ()) = tokio::join!(sending, async {
            sleep(MOMENT).await;
            complete(&rounds(&probe), 0).await;
            complete(&rounds(&probe), 1).await;
        });
        assert_eq!(delivery.unwrap(), Delivery::Missed, "step {step}");
        assert_none_with(&probe, "/f/0/", step).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_whose_round_expires_leaves_nothing() {
    for step in 0..40 {
        let (slow, probe) = two_handles();
        let _: Delivery = rounds(&probe).send(0, "a", &[]).await.unwrap();
        slow.plan(step, SLOW);
        let serving = async { rounds(&slow).serve(0, |_| Ok(LONG.into())).await };
        let (served, ()) = tokio::join!(serving, async {
            sleep(MOMENT).await;
            for round in 0..3 {
                complete(&rounds(&probe), round).await;
            }
        });
        if let Err(error) = served {
            assert_eq!(error.kind(), ErrorKind::Expired, "step {step}: {error}");
        }
        assert_none_with(&probe, "/f/0/", step).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_was_replaced_midway_gives_the_result_that_stands() {
    for step in 0..20 {
        let (slow, probe) = two_handles();
        let _: Delivery = rounds(&probe).send(0, "a", &[]).await.unwrap();
        slow.plan(step, SLOW);
        let serve = async |probe, value| rounds(probe).serve(0, |_| Ok(vec![value])).await.unwrap();
        let (older, newer) = tokio::join!(serve(&slow, 1), async {
            sleep(MOMENT).await;
            serve(&probe, 2).await
        });
        assert_eq!(older, newer, "step {step}");
        assert_eq!(newer.senders, ["a"], "step {step}");
        assert_eq!(rounds(&probe).recv(0).await.unwrap(), newer, "step {step}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_sends_of_a_round_that_is_never_served_go_when_it_expires() {
    for step in 0..14 {
        let (slow, probe) = two_handles();
        slow.plan(step, SLOW);
        let sending = async { rounds(&slow).send(5, "a", &[("v", &LONG)]).await };
        let (delivery, ()) = tokio::join!(sending, async {
            sleep(MOMENT).await;
            assert_eq!(rounds(&probe).open_round().await.unwrap(), 0);
            complete(&rounds(&probe), 1 << 40).await;
            complete(&rounds(&probe), 1 << 41).await;
        });
        let _: Delivery = delivery.unwrap();
        assert_none_with(&probe, "/f/5/", step).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_items_of_a_claim_that_is_dropped_or_cannot_be_confirmed_go_to_the_next() {
    for (step, mishap) in [(0, SLOW), (1, SLOW), (1, Mishap::Cut), (1, Mishap::Silence)] {
        let probe = Probe::new(true, LIMIT);
        let ledger = Ledger::start(probe.clone(), "l", 6).await.unwrap();
        probe.plan(step, mishap);
        let claimed = tokio::time::timeout(MOMENT, ledger.claim(3)).await;
        assert!(!matches!(claimed, Ok(Ok(_))));
        for items in [&[0, 1][..], &[2], &[3, 4], &[5], &[]] {
            assert_eq!(ledger.claim(2).await.unwrap(), items, "{step} {mishap:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn closing_after_a_call_that_the_store_left_unanswered_takes_seconds() {
    let probe = Probe::new(true, LIMIT);
    let mut group = form(probe.clone(), 1).await.remove(0);
    probe.plan(0, Mishap::Silence);
    group.barrier().await.unwrap_err();
    probe.plan(0, Mishap::Silence);
    let closed = tokio::time::timeout(MOMENT, group.close()).await.unwrap();
    assert_eq!(closed.unwrap_err().kind(), ErrorKind::Timeout);
}

#[tokio::test(start_paused = true)]
async fn a_result_that_goes_while_it_is_read_has_expired() {
    for step in 0..8 {
        let (slow, probe) = two_handles();
        complete(&rounds(&probe), 0).await;
        // Shorter than the pause between a reader's looks at what is kept.
        slow.plan(step, Mishap::Delay(Duration::from_millis(100)));
        let (received, ()) = tokio::join!(async { rounds(&slow).recv(0).await }, async {
            sleep(Duration::from_millis(10)).await;
            complete(&rounds(&probe), 1).await;
        });
        match received {
            Ok(result) => assert_eq!(result.value, LONG[..]),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Expired, "step {step}: {error}"),
        }
    }
}

fn scattered() -> Vec<u64> {
    Vec::from_iter((0..200).step_by(2))
}

/// Its next finish folds a log that has been folded once before.
async fn about_to_fold(probe: &Arc<Probe>) -> Ledger {
    let ledger = Ledger::start(probe.clone(), "l", 200).await.unwrap();
    ledger.finish(&scattered()).await.unwrap();
    // The first summary takes a number too.
    for _ in 0..253 {
        ledger.finish(&[1]).await.unwrap();
    }
    ledger
}

/// Those of a finish that folds, except most of the reads and deletions of single entries.
fn steps_of_a_fold() -> impl Iterator<Item = usize> {
    (0..16).chain(132..156).chain(270..290)
}

#[tokio::test(start_paused = true)]
async fn a_worker_of_a_ledger_that_starts_again_leaves_nothing() {
    for step in steps_of_a_fold() {
        let (slow, probe) = two_handles();
        about_to_fold(&probe).await;
        let worker = Ledger::join(slow.clone(), "l").await.unwrap();
        slow.plan(step, SLOW);
        let working = async {
            worker.finish(&scattered()).await?;
            worker.claim(1).await?;
            worker.checkpoint().await
        };
        let (worked, _) = tokio::join!(working, async {
            sleep(MOMENT).await;
            Ledger::start(probe.clone(), "l", 200).await.unwrap()
        });
        assert_eq!(worked.unwrap_err().kind(), ErrorKind::Superseded, "{step}");
        let keys = probe.keys().await;
        assert_eq!(keys.len(), 2, "step {step}: {keys:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fold_that_is_overtaken_or_cut_short_loses_and_leaves_nothing() {
    for (step, mishap) in steps_of_a_fold().flat_map(|step| [(step, SLOW), (step, Mishap::Silence)])
    {
        let (slow, probe) = two_handles();
        let ledger = about_to_fold(&probe).await;
        let other = Ledger::join(slow.clone(), "l").await.unwrap();
        slow.plan(step, mishap);
        let working = async {
            other.finish(&[3]).await?;
            other.checkpoint().await
        };
        let (overtaken, ()) = tokio::join!(working, async {
            sleep(MOMENT).await;
            for _ in 0..130 {
                ledger.finish(&[5]).await.unwrap();
            }
        });
        match overtaken {
            Ok(checkpoint) => assert!(checkpoint.watermark() >= 5, "step {step}"),
            Err(error) => assert!(matches!(mishap, Mishap::Silence), "step {step}: {error}"),
        }
        // Only its very first request comes before the entry is written.
        let gaps = 97 + usize::from(matches!((step, mishap), (0, Mishap::Silence)));
        assert_eq!(
            ledger.checkpoint().await.unwrap().unfinished().count(),
            gaps
        );
        Ledger::start(probe.clone(), "l", 200).await.unwrap();
        let keys = probe.keys().await;
        assert_eq!(keys.len(), 2, "step {step}, {mishap:?}: {keys:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_start_that_goes_while_it_is_read_gives_way_to_the_next() {
    for step in 0..8 {
        let (slow, probe) = two_handles();
        let ledger = Ledger::start(Probe::new(true, 1 << 20), "l", 200)
            .await
            .unwrap();
        ledger.finish(&scattered()).await.unwrap();
        let saved = ledger.checkpoint().await.unwrap();
        Ledger::resume(probe.clone(), "l", &saved).await.unwrap();
        slow.plan(step, SLOW);
        let (joined, _) = tokio::join!(Ledger::join(slow, "l"), async {
            sleep(MOMENT).await;
            Ledger::resume(probe.clone(), "l", &saved).await.unwrap()
        });
        assert_eq!(joined.unwrap().items(), 200);
    }
}

async fn gather(probe: &Arc<Probe>, rank: u32, calls: usize) -> Result<Group> {
    let mut group = Group::join(probe.clone(), "g", rank, 2).await?;
    for _ in 0..calls {
        assert_eq!(group.all_gather(&LONG).await?, [&LONG[..]; 2]);
    }
    Ok(group)
}

async fn run_in_order(probe: &Arc<Probe>) {
    let ranks = [0, 1].map(async |rank| gather(probe, rank, 1).await?.close().await);
    for outcome in join_all(ranks).await {
        outcome.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_rank_whose_group_forms_again_is_superseded_and_leaves_nothing() {
    for (step, slow_rank) in (1..100).flat_map(|step| [(step, 0), (step, 1)]) {
        let (slow, probe) = two_handles();
        slow.plan(step, SLOW);
        let older = async |probe, rank| {
            let mut group = gather(probe, rank, 3).await?;
            // It gets here if the slow request was one that it did not need.
            sleep(MOMENT).await;
            group.barrier().await
        };
        let (slow, quick, mut newer) = tokio::join!(
            older(&slow, slow_rank),
            older(&probe, 1 - slow_rank),
            async {
                // Before a slow sweep is given up.
                sleep(Duration::from_millis(500)).await;
                tokio::try_join!(gather(&probe, 0, 1), gather(&probe, 1, 1)).unwrap()
            }
        );
        for error in [slow.unwrap_err(), quick.unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Superseded, "step {step}: {error}");
        }
        tokio::try_join!(newer.0.close(), newer.1.close()).unwrap();
        assert_none_with(&probe, "", step).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_keys_of_runs_killed_at_any_step_go_without_a_listing() {
    for seed in 0..150 {
        let (mut rng, probe) = (Rng::with_seed(seed as u64), Probe::new(true, LIMIT));
        for _ in 0..rng.u32(1..4) {
            let steps = rng.u32(..400);
            let ranks = [0, 1]
                .map(|rank| killed_after(steps + rng.u32(..20), gather(&probe, rank, usize::MAX)));
            join_all(ranks).await;
            if rng.bool() {
                gather(&probe, rng.u32(..2), 0).await.unwrap_err();
            }
        }
        run_in_order(&probe).await;
        assert_none_with(&probe, "", seed).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rank_that_leaves_slowly_does_not_hold_up_the_next_join() {
    let delay = Duration::from_millis(50);
    for (step, pause) in (0..12).flat_map(|step| [(step, 0), (step, 10)]) {
        let (slow, probe) = two_handles();
        let mut groups = tokio::try_join!(gather(&probe, 0, 1), gather(&slow, 1, 1)).unwrap();
        groups.0.close().await.unwrap();
        slow.plan(step, Mishap::Delay(delay));
        let started = tokio::time::Instant::now();
        let (first, second) = tokio::join!(
            async {
                sleep(Duration::from_millis(pause)).await;
                gather(&probe, 0, 1).await
            },
            async {
                groups.1.close().await?;
                gather(&slow, 1, 1).await
            }
        );
        // The clock is simulated. A rank that sat in a lost generation would take a second.
        assert!(started.elapsed() < 4 * delay, "step {step}");
        let (mut first, mut second) = (first.unwrap(), second.unwrap());
        tokio::try_join!(first.close(), second.close()).unwrap();
        assert_none_with(&probe, "", step).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rank_that_waits_to_join_outlasts_the_deletion_of_the_current_roster() {
    let (probe, key) = (Probe::new(true, LIMIT), "group/v1/1/g/current");
    let (first, second) = tokio::join!(gather(&probe, 0, 1), async {
        sleep(MOMENT).await;
        // A rank of an earlier group empties the key before it deletes it, and may die in between.
        probe.set(key, b"").await.unwrap();
        sleep(6 * MOMENT).await;
        gather(&probe, 1, 1).await
    });
    assert_eq!((first.unwrap().rank(), second.unwrap().rank()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_host_leaves_last_whenever_it_begins_to() {
    for pause in [0, 15, 30] {
        let started = tokio::time::Instant::now();
        let groups = form(Probe::new(true, LIMIT), 3).await;
        join_all(groups.into_iter().map(async |mut group| {
            if group.rank() == 0 {
                sleep(Duration::from_secs(pause)).await;
                group.leave_last().await.unwrap();
                assert!(started.elapsed() >= 2 * MOMENT);
            } else {
                sleep(group.rank() * MOMENT).await;
                group.close().await.unwrap();
            }
        }))
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rank_that_has_closed_cannot_leave_last() {
    let mut group = form(Probe::new(true, LIMIT), 2).await.remove(0);
    group.close().await.unwrap();
    assert_eq!(
        group.leave_last().await.unwrap_err().kind(),
        ErrorKind::Closed
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_that_fails_once_it_may_have_written_says_so() {
    let mut wrong = Vec::new();
    // Each with the number of reads that come before its first write, and of its requests.
    for (call, reads, requests) in [
        ("finish", 0, 3),
        ("claim", 0, 2),
        ("start", 1, 3),
        ("send", 1, 4),
        ("set_fan_in", 0, 1),
        ("barrier", 1, 2),
    ] {
        for (step, mishap) in
            (reads..requests).flat_map(|step| [(step, Mishap::Cut), (step, Mishap::Silence)])
        {
            let probe = Probe::new(true, LIMIT);
            let ledger = Ledger::start(probe.clone(), "l", 9).await.unwrap();
            let mut groups = form(probe.clone(), 2).await;
            probe.plan(step, mishap);
            let outcome = match call {
                "finish" => ledger.finish(&[1]).await,
                "claim" => ledger.claim(1).await.map(drop),
                "start" => Ledger::start(probe.clone(), "l", 9).await.map(drop),
                "send" => rounds(&probe).send(0, "a", &[]).await.map(drop),
                "set_fan_in" => rounds(&probe).set_fan_in(2).await,
                _ => groups[1].barrier().await,
            };
            if !outcome.unwrap_err().outcome_unknown() {
                wrong.push((call, step, mishap));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:?}");
}
