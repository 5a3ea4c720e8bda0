//! A ledger with a ttl, with and without leases.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use parking_lot::Mutex;
use store_coord::Ledger;
use store_core::{ErrorKind, Result};
use test_support::assert_fails;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::LIMIT;
use crate::leases::LeaseTable;
use crate::link::Link;
use crate::probe::{Mishap, Probe};

const TTL: Duration = Duration::from_secs(4);
const NEVER: Duration = Duration::from_secs(2000);
const NONE: [u64; 0] = [];

struct World {
    probe: Arc<Probe>,
    leases: Option<LeaseTable>,
    rng: Mutex<Rng>,
}

impl World {
    /// Odd seeds have leases.
    async fn new(seed: u64, probe: Arc<Probe>, items: u64) -> Self {
        let leases = (seed % 2 == 1).then(LeaseTable::default);
        let options = Ledger::options().with_ttl(TTL);
        options.start(probe.clone(), "l", items).await.unwrap();
        let rng = Mutex::new(Rng::with_seed(seed));
        Self { probe, leases, rng }
    }

    async fn worker(&self) -> (Ledger, Arc<Link>) {
        let link = Link::new(
            self.probe.clone(),
            self.leases.clone(),
            self.rng.lock().fork(),
        );
        (Ledger::join(link.clone(), "l").await.unwrap(), link)
    }
}

async fn until_ok<T, Call: Future<Output = Result<T>>>(call: impl Fn() -> Call) -> T {
    use ErrorKind::*;
    loop {
        match call().await.map_err(|error| (error.kind(), error)) {
            Ok(value) => return value,
            Err((ConnectionLost | Unreachable | Timeout, _)) => sleep(TTL / 20).await,
            Err((_, error)) => panic!("{error}"),
        }
    }
}

#[derive(Default)]
struct Tally {
    /// By workers that never fail alone, and not given back.
    taken: BTreeSet<u64>,
    worked_on: BTreeSet<u64>,
}

/// Works until all is finished. It drops some claims, gives some items back, and is slow with some.
async fn work(ledger: Ledger, tally: &Mutex<Tally>, is_sound: bool, mut rng: Rng, seed: u64) {
    loop {
        let count = rng.usize(1..60);
        let patience = [NEVER, Duration::from_millis(rng.u64(..80))][usize::from(rng.u8(..5) == 0)];
        let Ok(mut items) = timeout(patience, until_ok(|| ledger.claim(count))).await else {
            continue;
        };
        if items.is_empty() {
            let worked_on = tally.lock().worked_on.len() as u64;
            return assert_eq!(worked_on, ledger.items(), "seed {seed}");
        }
        let is_own = |item: &u64| !is_sound || tally.lock().taken.insert(*item);
        assert!(items.iter().all(is_own), "seed {seed}: {items:?} again");
        rng.shuffle(&mut items);
        if rng.u8(..4) == 0 {
            let back = items.split_off(rng.usize(..=items.len()));
            (tally.lock().taken).retain(|item| !is_sound || !back.contains(item));
            until_ok(|| ledger.release(&back)).await;
        }
        for part in items.chunks(rng.usize(15..60)) {
            sleep([TTL / 50, TTL / 50, TTL / 3, 2 * TTL][rng.usize(..4)]).await;
            tally.lock().worked_on.extend(part);
            until_ok(|| ledger.finish(part)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn kills_freezes_and_outages_at_any_step_lose_no_item_and_take_none_from_the_living() {
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        // With the lower limit, what a worker holds is split.
        let probe = Probe::new(rng.u8(..4) > 0, [LIMIT, 170][rng.usize(..2)]);
        let world = World::new(seed, probe.clone(), rng.u64(..400)).await;
        let workers = join_all((0..rng.u32(2..7)).map(|_| world.worker())).await;
        let (tally, sound) = (Arc::new(Mutex::default()), rng.usize(1..3));
        let (mut survivors, mut others) = (JoinSet::new(), JoinSet::new());
        let (mut sound_links, mut doomed_links) = (Vec::new(), Vec::new());
        for (index, (ledger, link)) in workers.into_iter().enumerate() {
            let (tally, own_rng) = (Arc::clone(&tally), rng.fork());
            let working = async move { work(ledger, &tally, index < sound, own_rng, seed).await };
            let (step, pause) = (rng.usize(..[12, 150][index % 2]), TTL * rng.u32(1..12) / 2);
            if index < sound {
                survivors.spawn(working);
                sound_links.push(link);
            } else if rng.bool() {
                others.spawn(working);
                let killed = Arc::clone(&link);
                others.spawn(async move { killed.cut_after(step).await });
                doomed_links.push(link);
            } else {
                survivors.spawn(working);
                others.spawn(async move {
                    link.cut_after(step).await;
                    sleep(pause).await;
                    link.mend();
                });
            }
        }
        // Not if a frozen worker may come back meanwhile, since that one would rightly take over.
        let (start, length) = (TTL * rng.u32(..40) / 10, TTL * rng.u32(1..40) / 10);
        if survivors.len() == sound {
            others.spawn(async move {
                sleep(start).await;
                let all = sound_links.iter().chain(&doomed_links);
                join_all(all.map(|link| link.cut_after(0))).await;
                sleep(length).await;
                sound_links.iter().for_each(|link| link.mend());
            });
        }
        if seed % 5 == 0 {
            *probe.flakiness.lock() = Some(rng.fork());
        }
        let ended = timeout(NEVER, survivors.join_all()).await;
        assert!(ended.is_ok(), "seed {seed}");
        let ledger = Ledger::join(probe, "l").await.unwrap();
        let finished = ledger.checkpoint().await.unwrap().watermark();
        assert_eq!(finished, ledger.items(), "seed {seed}");
    }
}

/// Both workers have the `trouble` for a while, and the waiter gets over it first.
async fn takes_no_items(trouble: impl AsyncFn(&Link)) {
    for seed in 0..60 {
        let world = World::new(seed, Probe::new(true, LIMIT), 2).await;
        let ((holder, late), (waiter, early)) = (world.worker().await, world.worker().await);
        assert_eq!(holder.claim(2).await.unwrap(), [0, 1]);
        let (items, ()) = tokio::join!(until_ok(|| waiter.claim(2)), async {
            sleep(2 * TTL).await;
            tokio::join!(trouble(&late), trouble(&early));
            sleep(TTL * seed as u32 / 16).await;
            early.mend();
            sleep(TTL / 8).await;
            late.mend();
            sleep(3 * TTL).await;
            holder.finish(&[0, 1]).await.unwrap();
        });
        assert_eq!(items, NONE, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_any_length_takes_no_items() {
    takes_no_items(async |link| link.cut_after(0).await).await;
}

#[tokio::test(start_paused = true)]
async fn writes_that_are_held_while_reads_pass_take_no_items() {
    takes_no_items(async |link| link.hold_writes()).await;
}

#[tokio::test(start_paused = true)]
async fn of_many_scattered_items_only_those_given_back_or_of_the_dead_come_again() {
    for seed in 0..4 {
        let mut rng = Rng::with_seed(seed);
        let world = World::new(
            seed,
            Probe::new(true, [LIMIT, 170][seed as usize / 2]),
            1200,
        )
        .await;
        let ((holder, link), (other, _)) = (world.worker().await, world.worker().await);
        let (mut held, mut released) = (Vec::new(), BTreeSet::new());
        for _ in 0..600 {
            held.extend(holder.claim(1).await.unwrap());
            other.finish(&other.claim(1).await.unwrap()).await.unwrap();
            let item = held.swap_remove(rng.usize(..held.len()));
            match rng.u8(..8) {
                0 => holder.finish(&[item]).await.unwrap(),
                1 => {
                    holder.release(&[item]).await.unwrap();
                    released.insert(item);
                }
                _ => held.push(item),
            }
        }
        let come_again = async || {
            let mut all = BTreeSet::new();
            while let Ok(items) = timeout(9 * TTL, other.claim(999)).await.map(Result::unwrap)
                && !items.is_empty()
            {
                other.finish(&items).await.unwrap();
                all.extend(items);
            }
            all
        };
        assert_eq!(come_again().await, released, "seed {seed}");
        link.cut_after(0).await;
        assert_eq!(come_again().await, BTreeSet::from_iter(held), "seed {seed}");
        let keys = world.probe.keys().await;
        assert!(!keys.iter().any(|key| key.contains("/held/")), "{keys:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn closing_on_a_store_that_does_not_answer_takes_a_ttl() {
    let world = World::new(0, Probe::new(true, LIMIT), 2).await;
    let (worker, link) = world.worker().await;
    assert_eq!(worker.claim(1).await.unwrap(), [0]);
    link.hold_writes();
    let closed = timeout(2 * TTL, worker.close()).await.unwrap();
    assert_fails(closed, ErrorKind::Timeout, "timed out");
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_was_written_off_goes_on_and_is_trusted_again() {
    for seed in 0..8 {
        let world = World::new(seed, Probe::new(seed < 4, LIMIT), 2).await;
        let ((frozen, link), (other, _)) = (world.worker().await, world.worker().await);
        assert_eq!(frozen.claim(2).await.unwrap(), [0, 1]);
        link.cut_after(0).await;
        assert_eq!(other.claim(2).await.unwrap(), [0, 1]);
        link.mend();
        frozen.finish(&[0]).await.unwrap();
        frozen.release(&[1]).await.unwrap();
        other.release(&[0, 1]).await.unwrap();
        assert_eq!(frozen.claim(2).await.unwrap(), [1]);
        assert!(timeout(5 * TTL, other.claim(1)).await.is_err());
        frozen.finish(&[1]).await.unwrap();
        assert_eq!(other.claim(1).await.unwrap(), NONE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_fails_or_is_dropped_at_any_step_loses_nothing_though_its_worker_idles() {
    for (step, mishap) in (0..6).flat_map(|step| [(step, Mishap::Cut), (step, Mishap::Silence)]) {
        let world = World::new(0, Probe::new(true, LIMIT), 3).await;
        let handle = world.probe.handle();
        let idle = Ledger::join(handle.clone(), "l").await.unwrap();
        handle.plan(step, mishap);
        let claimed = timeout(TTL / 10, idle.claim(3)).await;
        assert!(!matches!(claimed, Ok(Ok(_))), "step {step}");
        let (other, _) = world.worker().await;
        let items = timeout(NEVER, other.claim(3)).await.unwrap();
        assert_eq!(items.unwrap(), [0, 1, 2], "step {step}");
    }
}

#[tokio::test(start_paused = true)]
async fn workers_that_wait_while_they_hold_items_are_told() {
    let world = World::new(0, Probe::new(true, LIMIT), 3).await;
    let workers = join_all((0..3).map(async |_| world.worker().await.0)).await;
    for (worker, item) in workers.iter().zip(0..) {
        assert_eq!(worker.claim(1).await.unwrap(), [item]);
    }
    workers[0].finish(&[2]).await.unwrap();
    let (none_left, ()) = tokio::join!(workers[2].claim(1), async {
        let (first, second) = tokio::join!(workers[0].claim(1), workers[1].claim(1));
        assert_fails(first, ErrorKind::Timeout, "holds 1 itself, from item 0");
        assert_fails(second, ErrorKind::Timeout, "holds 1 itself, from item 1");
        // The third holds nothing that is unfinished, and so has no deadline.
        sleep(NEVER).await;
        workers[0].finish(&[0, 1]).await.unwrap();
    });
    assert_eq!(none_left.unwrap(), NONE);
}

#[tokio::test(start_paused = true)]
async fn a_new_run_ends_the_waits_of_the_last_and_leaves_none_of_its_keys() {
    for seed in 0..40 {
        let world = World::new(seed, Probe::new(true, LIMIT), 2).await;
        let [(dead, link), (holder, _), (waiter, _)] = [
            world.worker().await,
            world.worker().await,
            world.worker().await,
        ];
        assert_eq!(dead.claim(1).await.unwrap(), [0]);
        assert_eq!(holder.claim(1).await.unwrap(), [1]);
        link.cut_after(0).await;
        let (waited, _) = tokio::join!(waiter.claim(1), async {
            sleep(Duration::from_millis(seed * 13)).await;
            Ledger::start(world.probe.clone(), "l", 1).await.unwrap()
        });
        assert_fails(waited, ErrorKind::Superseded, "started again");
        sleep(2 * TTL).await;
        let keys = world.probe.keys().await;
        assert_eq!(keys.len(), 2, "seed {seed}: {keys:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn twice_the_workers_cost_twice_as_much_and_leave_no_keys_though_half_die() {
    for seed in 0..2 {
        let cost_of = async |size: u64| {
            let world = World::new(seed, Probe::new(true, LIMIT), size).await;
            let workers = join_all((0..size).map(|_| world.worker())).await;
            let held = join_all(workers.iter().map(|(ledger, _)| ledger.claim(1))).await;
            let working = workers
                .iter()
                .zip(held)
                .map(async |((ledger, link), items)| {
                    let mut items = items.unwrap();
                    match items[0] {
                        0 => sleep(10 * TTL).await,
                        item if item % 2 == 1 => return link.cut_after(0).await,
                        _ => {}
                    }
                    while !items.is_empty() {
                        ledger.finish(&items).await.unwrap();
                        items = ledger.claim(1).await.unwrap();
                    }
                    ledger.close().await.unwrap();
                });
            join_all(working).await;
            let mut keys = world.probe.keys().await;
            keys.retain(|key| key.contains("/held/") || key.contains("/alive/"));
            assert_eq!(keys, [""; 0]);
            *world.probe.cost.lock()
        };
        let (small, large) = (cost_of(128).await, cost_of(256).await);
        let is_linear = large.requests < small.requests * 5 / 2
            && large.keys < small.keys * 5 / 2
            && large.bytes < small.bytes * 5 / 2;
        assert!(is_linear, "{small:?}, then {large:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn items_that_others_finish_do_not_pile_up_with_their_claimer() {
    let cost_of = async |claims: u64| {
        let world = World::new(0, Probe::new(true, LIMIT), 2 * claims).await;
        let join = async || Ledger::join(world.probe.clone(), "l").await.unwrap();
        let (dealer, other) = (join().await, join().await);
        for _ in 0..claims {
            let items = [
                dealer.claim(1).await.unwrap(),
                other.claim(1).await.unwrap(),
            ];
            other.finish(&items.concat()).await.unwrap();
        }
        world.probe.cost.lock().bytes
    };
    let (small, large) = (cost_of(300).await, cost_of(1200).await);
    assert!(large < 6 * small, "{small}, then {large}");
}

#[test]
fn a_worker_whose_runtime_is_gone_says_so() {
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let ledger = runtime().block_on(async {
        let options = Ledger::options().with_ttl(TTL);
        let ledger = options
            .start(Probe::new(true, LIMIT), "l", 1)
            .await
            .unwrap();
        assert_eq!(ledger.claim(1).await.unwrap(), [0]);
        ledger
    });
    let claimed = runtime().block_on(ledger.claim(1));
    assert_fails(claimed, ErrorKind::Closed, "has shut down");
}
