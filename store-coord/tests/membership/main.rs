//! The membership protocol under seeded faults, on a clock that jumps ahead. Even seeds have leases.

mod cluster;
mod latecomers;
mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cluster::{Cluster, TTL};
use fastrand::Rng;
use test_support::world::{Health, simulate};
use tokio::time::sleep;

/// Often within a step or two of the protocol, and sometimes past a `ttl`.
fn a_while(rng: &mut Rng) -> Duration {
    let longest = [30, 300, 3000, 10_000][rng.usize(..4)];
    Duration::from_millis(rng.u64(..longest))
}

fn any_member(cluster: &Cluster, rng: &mut Rng) -> String {
    cluster
        .links
        .keys()
        .nth(rng.usize(..cluster.links.len()))
        .unwrap()
        .clone()
}

fn assert_one_list_for_each_number(cluster: &Cluster) {
    let mut sizes = BTreeMap::new();
    for ((number, rank), holders) in &cluster.seen.lock().seats {
        assert_eq!(
            holders.len(),
            1,
            "rank {rank} of generation {number}: {holders:?}"
        );
        assert_eq!(*sizes.entry(number).or_insert(holders[0].1), holders[0].1);
    }
}

#[test]
fn under_any_faults_lists_agree_no_healthy_member_is_blamed_and_a_generation_forms() {
    simulate(300, async |seed, rng| {
        let (mut cluster, mut troubled) = (Cluster::new(seed, 3..=4), BTreeSet::new());
        cluster.start(5);
        for _ in 0..rng.u32(1..8) {
            sleep(a_while(rng)).await;
            let (member, fault) = (
                any_member(&cluster, rng),
                [Health::Stalled, Health::Cut][rng.usize(..2)],
            );
            match rng.u8(..5) {
                0 | 1 => {
                    cluster.kill(&member);
                    cluster.start(1);
                    troubled.insert(member);
                }
                2 => {
                    let (link, duration) = (cluster.links[&member].clone(), a_while(rng));
                    link.health.send_replace(fault);
                    tokio::spawn(async move {
                        sleep(duration).await;
                        link.health.send_replace(Health::Up);
                    });
                    troubled.insert(member);
                }
                3 => {
                    cluster.world.health.send_replace(fault);
                    sleep(a_while(rng)).await;
                    cluster.world.health.send_replace(Health::Up);
                }
                _ => {
                    let generation = cluster.seen.lock().current.get(&member).cloned();
                    tokio::spawn(async move { generation?.abort("a test").await.ok() });
                }
            }
        }
        sleep(Duration::from_secs(10) + 2 * TTL).await;
        let formed = cluster.until_whole(4 * TTL).await;
        sleep(2 * TTL).await;
        assert_eq!(cluster.whole(), Some(formed));
        assert_one_list_for_each_number(&cluster);
        for cause in cluster.seen.lock().endings.iter().map(ToString::to_string) {
            let blamed = cause.split(';').filter(|part| part.contains("silent"));
            for label in blamed
                .flat_map(|part| part.split('(').skip(1))
                .filter_map(|rest| rest.split(')').next())
            {
                assert!(troubled.contains(label), "{cause}");
            }
        }
    });
}

#[test]
fn a_lost_member_is_named_to_all_and_replaced_in_time_and_the_others_keep_their_ranks() {
    simulate(60, async |seed, rng| {
        let mut cluster = Cluster::new(seed, 3..=3);
        cluster.start(3);
        let (_, mut labels) = cluster.until_whole(TTL).await;
        assert_eq!(labels, ["m0", "m1", "m2"]);
        cluster.start(1);
        sleep(TTL + a_while(rng)).await;
        let rank = rng.usize(..3);
        cluster.kill(&labels[rank]);
        let cause = format!("rank {rank} (m{rank}) has been silent for 3s");
        labels[rank] = "m3".into();
        assert_eq!(
            cluster.until_whole(TTL + Duration::from_secs(2)).await,
            (2, labels)
        );
        let endings = &cluster.seen.lock().endings;
        assert_eq!(endings.len(), 2);
        assert!(
            endings
                .iter()
                .all(|error| error.to_string().contains(&cause)
                    && error.missing_ranks() == [rank as u32])
        );
    });
}

#[test]
fn outages_and_lost_writes_end_no_generation_and_a_later_death_is_noticed() {
    simulate(100, async |seed, rng| {
        let mut cluster = Cluster::new(seed, 3..=3);
        cluster.start(3);
        sleep(Duration::from_millis(rng.u64(..200))).await;
        let earlier = cluster.world.data.lock().clone();
        let formed = cluster.until_whole(TTL).await;
        cluster.start(1);
        for _ in 0..3 {
            sleep(a_while(rng)).await;
            cluster
                .world
                .health
                .send_replace([Health::Stalled, Health::Cut][rng.usize(..2)]);
            sleep([Duration::ZERO, a_while(rng), 3 * TTL][rng.usize(..3)]).await;
            match rng.u8(..3) {
                0 => *cluster.world.data.lock() = earlier.clone(),
                1 => *cluster.world.data.lock() = Default::default(),
                _ => {}
            }
            cluster.world.health.send_replace(Health::Up);
            sleep(TTL).await;
        }
        sleep(3 * TTL).await;
        assert_eq!(
            (cluster.whole(), cluster.seen.lock().endings.len()),
            (Some(formed), 0)
        );
        cluster.kill("m1");
        assert_eq!(
            cluster.until_whole(2 * TTL).await,
            (2, ["m0", "m3", "m2"].map(String::from).into())
        );
    });
}

#[test]
fn writes_that_are_held_while_reads_pass_end_no_generation_and_a_later_death_is_noticed() {
    simulate(60, async |seed, rng| {
        let mut cluster = Cluster::new(seed, 3..=3);
        cluster.start(3);
        let formed = cluster.until_whole(TTL).await;
        cluster.start(1);
        for _ in 0..3 {
            sleep(a_while(rng)).await;
            cluster.world.holds_writes.send_replace(true);
            sleep(TTL * rng.u32(..30) / 10).await;
            cluster.world.holds_writes.send_replace(false);
        }
        sleep(3 * TTL).await;
        assert_eq!(cluster.whole(), Some(formed));
        cluster.kill("m1");
        assert_eq!(cluster.until_whole(2 * TTL).await.0, 2);
    });
}

#[test]
fn a_rerun_right_after_a_crash_at_any_step_has_none_of_the_dead() {
    simulate(200, async |seed, rng| {
        let mut cluster = Cluster::new(seed, 2..=3);
        cluster.start(rng.usize(1..5));
        sleep(a_while(rng)).await;
        let dead = Vec::from_iter(cluster.links.keys().cloned());
        dead.iter().for_each(|label| cluster.kill(label));
        // What was on its way has arrived.
        sleep(Duration::from_millis(20)).await;
        let ended_before = cluster.seen.lock().endings.len();
        cluster.start(3);
        let (_, labels) = cluster.until_whole(2 * TTL + Duration::from_secs(3)).await;
        assert!(labels.len() == 3 && cluster.seen.lock().endings.len() == ended_before);
        assert_one_list_for_each_number(&cluster);
    });
}

#[test]
fn a_thousand_generations_leave_the_store_as_large_as_ten() {
    simulate(2, async |seed, rng| {
        let (mut cluster, mut sizes) = (Cluster::new(seed, 3..=3), Vec::new());
        cluster.start(4);
        for number in 1..=1000 {
            let (formed, labels) = cluster.until_whole(2 * TTL).await;
            assert_eq!(formed, number);
            let (member, generation) = (
                &labels[rng.usize(1..3)],
                cluster.seen.lock().current[&labels[0]].clone(),
            );
            generation.store().set("key", b"value").await.unwrap();
            if number % 100 == 10 {
                sleep(TTL).await;
                sizes.push(cluster.world.size());
                cluster.kill(member);
                cluster.start(1);
            } else {
                generation.abort("again").await.unwrap();
            }
            generation.ended().await;
        }
        let (first, last) = (sizes[0], sizes[sizes.len() - 1]);
        assert!(
            last.0 <= first.0 + 2 && last.1 <= first.1 * 5 / 4,
            "{sizes:?}"
        );
    });
}

#[test]
fn twice_the_members_cost_about_twice_as_much() {
    simulate(2, async |seed, _| {
        let costs = async |size: u32| {
            let mut cluster = Cluster::new(seed, size..=size);
            let world = cluster.world.clone();
            let cost = || std::mem::take(&mut *world.cost.lock());
            cluster.start(size as usize + 1);
            let (_, labels) = cluster.until_whole(TTL).await;
            let forming = cost();
            sleep(4 * TTL).await;
            let resting = cost();
            cluster.kill(&labels[0]);
            cluster.until_whole(2 * TTL).await;
            [forming, resting, cost()]
        };
        for (small, large) in costs(100).await.into_iter().zip(costs(200).await) {
            assert!(
                large.0 < small.0 * 5 / 2 && large.1 < small.1 * 5 / 2,
                "{small:?}, then {large:?}"
            );
        }
    });
}
