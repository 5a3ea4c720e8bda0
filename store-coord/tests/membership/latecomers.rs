//! Members who use a generation's store after the next generation has formed, or as the last to leave.

use std::sync::Arc;
use std::time::Duration;

use store_coord::{Generation, Group, Membership};
use store_core::{ErrorKind, Result, Store, StoreExt};
use store_hash::HashStore;
use test_support::assert_fails;
use tokio::time::sleep;

use crate::cluster::{Cluster, TTL};
use crate::rules::pair;
use crate::simulate;
use test_support::world::Health;

const CALLS: u64 = 6;

async fn call(generation: &Generation, which: u64) -> Result<()> {
    let store = generation.store();
    match which {
        0 => store.add("ticket", 1).await.map(drop),
        1 => store.set("late", b"").await,
        2 => store.try_get("ticket").await.map(drop),
        3 => store.compare_set("owner", b"", b"me").await.map(drop),
        4 => store.check(&["ticket"]).await.map(drop),
        _ => Group::join(store, "alone", 0, 1).await?.barrier().await,
    }
}

fn keys_of_generations(cluster: &Cluster) -> Vec<String> {
    let data = cluster.world.data.lock();
    let keys = data.keys.keys().filter(|key| key.contains("/store/"));
    keys.cloned().collect()
}

#[test]
fn a_member_frozen_at_any_point_until_it_is_replaced_gets_aborted_and_leaves_no_key() {
    simulate(240, async |seed, rng| {
        let mut cluster = Cluster::new(seed, 1..=2);
        let [mut survivor, mut frozen] = [(); 2].map(|()| {
            let membership = cluster.membership().1;
            membership.with_rejoin(Duration::ZERO)
        });
        let (mut own, stale) = tokio::try_join!(survivor.join(), frozen.join()).unwrap();
        let (link, has_thawed) = (&cluster.links["m1"], std::cell::Cell::new(false));
        let calling = async {
            loop {
                let outcome = call(&stale, seed / 2 % CALLS).await;
                if has_thawed.get() || outcome.is_err() {
                    return outcome;
                }
            }
        };
        let (outcome, ()) = tokio::join!(calling, async {
            sleep(Duration::from_millis(rng.u64(..400))).await;
            link.process.send_replace(Health::Stalled);
            // Otherwise joining again ends it, long before anybody is found silent.
            if rng.bool() {
                own.ended().await;
            }
            for _ in 0..rng.u32(1..4) {
                own = survivor.join().await.unwrap();
            }
            sleep(Duration::from_millis([0, 200][rng.usize(..2)])).await;
            has_thawed.set(true);
            link.process.send_replace(Health::Up);
        });
        assert_fails(outcome, ErrorKind::Aborted, "generation 1 has ended");
        if rng.bool() {
            frozen.leave().await.unwrap();
        }
        sleep(TTL).await;
        assert_eq!(keys_of_generations(&cluster), [""; 0]);
    });
}

#[test]
fn queues_and_leases_are_aborted_though_the_members_task_is_blocked() {
    let runtime = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().build().unwrap()
    };
    for which in 0..6 {
        let (blocked, running) = (runtime(), runtime());
        let base: Arc<dyn Store> = Arc::new(HashStore::new());
        let [mut survivor, mut other] = [(); 2].map(|()| {
            let membership = Membership::new(base.clone(), "set", 1..=2).unwrap();
            membership.with_rejoin(Duration::ZERO)
        });
        let store = std::thread::scope(|scope| {
            let joining = scope.spawn(|| {
                // Whoever makes the record is the watcher, which must be the one that runs.
                let made = blocked.block_on(base.wait(&["membership/v1/record/set"]));
                made.and_then(|()| blocked.block_on(other.join()))
            });
            let waiting = async {
                survivor.join().await.unwrap();
                while !joining.is_finished() {
                    sleep(Duration::from_millis(1)).await;
                }
            };
            running.block_on(waiting);
            joining.join().unwrap().unwrap().store()
        });
        running.block_on(async {
            let (queues, leasing) = (store.as_queues().unwrap(), store.as_leasing().unwrap());
            queues.queue_push("work", b"item").await.unwrap();
            assert_eq!(survivor.join().await.unwrap().size(), 1);
            let outcome = match which {
                0 => queues.queue_try_pop("work").await.map(drop),
                1 => queues.queue_pop_for("work", Duration::ZERO).await.map(drop),
                2 => queues.queue_len("work").await.map(drop),
                3 => queues.queue_push("work", b"late").await,
                4 => leasing.acquire_lease("leader", b"", TTL).await.map(drop),
                _ => store.get_for("absent", Duration::ZERO).await.map(drop),
            };
            assert_fails(outcome, ErrorKind::Aborted, "joined again");
        });
    }
}

#[test]
fn a_healthy_members_calls_cost_few_further_requests() {
    simulate(2, async |seed, _| {
        let mut cluster = Cluster::new(seed, 2..=2);
        let [(_first, own), _second] = pair(&mut cluster).await;
        let requests = || std::mem::take(&mut *cluster.world.cost.lock()).0;
        let (_, started) = (requests(), tokio::time::Instant::now());
        for count in 1..=1000 {
            assert_eq!(own.store().add("ticket", 1).await.unwrap(), count);
        }
        let busy = requests();
        sleep(started.elapsed()).await;
        let idle = requests();
        assert!(busy < idle + 1100, "{busy}, and {idle} at rest");
    });
}

#[test]
fn the_last_member_to_go_deletes_the_generations_store() {
    simulate(32, async |seed, _| {
        let mut cluster = Cluster::new(seed, 2..=2);
        let [(mut first, own), (mut second, _)] = pair(&mut cluster).await;
        own.store().set("k", b"v").await.unwrap();
        match seed / 2 % 4 {
            0 => {
                second.leave().await.unwrap();
                sleep(TTL).await;
                assert_eq!(own.store().get("k").await.unwrap(), "v");
            }
            1 => drop(second),
            2 => {
                cluster.kill("m1");
                own.ended().await;
            }
            _ => drop(tokio::spawn(async move { second.leave().await })),
        }
        match seed / 8 % 2 {
            0 => first.leave().await.unwrap(),
            _ => drop(first),
        }
        sleep(TTL).await;
        assert_eq!(keys_of_generations(&cluster), [""; 0]);
    });
}
