//! One rule at a time, with leases and without.

use std::time::Duration;

use store_coord::{Generation, Group, Membership};
use store_core::{ErrorKind, StoreExt};
use test_support::assert_fails;
use tokio::time::{Instant, sleep};

use crate::cluster::{Cluster, TTL};
use crate::simulate;
use test_support::world::Health;

pub async fn pair(cluster: &mut Cluster) -> [(Membership, Generation); 2] {
    let [mut first, mut second] = [(); 2].map(|()| cluster.membership().1);
    let generations = tokio::try_join!(first.join(), second.join()).unwrap();
    [(first, generations.0), (second, generations.1)]
}

#[test]
fn calls_on_its_store_fail_with_the_first_cause() {
    simulate(2, async |seed, _| {
        let [(_first, own), (_second, other)] = pair(&mut Cluster::new(seed, 2..=2)).await;
        assert_eq!(own.members().await.unwrap(), ["m0", "m1"]);
        let store = own.store();
        let (waited, grouped, aborted) = tokio::join!(
            store.get("never"),
            Group::join(own.store(), "g", 0, 2),
            other.abort("the loss is NaN")
        );
        aborted.and(own.abort("too late").await).unwrap();
        for outcome in [
            waited.map(drop),
            grouped.map(drop),
            store.set("k", b"").await,
            Err(own.ended().await),
        ] {
            assert_fails(
                outcome,
                ErrorKind::Aborted,
                "rank 1 (m1) aborted it: the loss is NaN",
            );
        }
    });
}

#[test]
fn dropping_or_joining_again_ends_it_and_leaving_does_not() {
    simulate(8, async |seed, _| {
        let mut cluster = Cluster::new(seed, 1..=2);
        let [(mut first, old), (mut second, _)] = pair(&mut cluster).await;
        old.store().set("k", b"").await.unwrap();
        let rejoining = async {
            assert_fails::<()>(
                Err(old.ended().await),
                ErrorKind::Aborted,
                "rank 1 (m1) joined again",
            );
            first.join().await
        };
        let (own, _) = tokio::try_join!(rejoining, second.join()).unwrap();
        assert_eq!(
            (own.number(), own.store().try_get("k").await.unwrap()),
            (2, None)
        );
        drop(second);
        let cause = own.ended().await;
        assert!(
            cause.to_string().contains("rank 1 (m1) was dropped") && cause.missing_ranks() == [1]
        );
        assert_eq!(first.join().await.unwrap().size(), 1);
        first.leave().await.unwrap();

        // Whichever of them is the watcher.
        let mut members = pair(&mut cluster).await;
        members.rotate_left(seed as usize / 2 % 2);
        let [(mut leaver, _), (_stayer, own)] = members;
        leaver.leave().await.unwrap();
        sleep(4 * TTL).await;
        own.store().set("k", b"").await.unwrap();
        assert_fails(leaver.join().await, ErrorKind::Closed, "has left");
    });
}

#[test]
fn it_settles_below_the_maximum_counts_newcomers_and_shrinks_in_order() {
    simulate(4, async |seed, _| {
        let (mut cluster, started) = (Cluster::new(seed, 2..=4), Instant::now());
        cluster.start(2);
        sleep(Duration::from_secs(4)).await;
        cluster.start(1);
        assert_eq!(cluster.until_whole(3 * TTL).await.1, ["m0", "m1", "m2"]);
        assert!(started.elapsed() >= Duration::from_secs(9));
        cluster.start(1);
        sleep(3 * TTL).await;
        assert_eq!(cluster.seen.lock().current["m0"].waiting(), 1);
        cluster.kill("m3");
        cluster.kill("m0");
        assert_eq!(
            cluster.until_whole(3 * TTL).await,
            (2, vec!["m1".into(), "m2".into()])
        );
    });
}

#[test]
fn a_slow_survivors_seat_is_held_for_rejoin_and_one_written_off_is_a_newcomer() {
    simulate(4, async |seed, _| {
        let mut cluster = Cluster::new(seed, 1..=2);
        let [(mut quick, _), (mut slow, _)] = pair(&mut cluster).await;
        let late = async {
            sleep(Duration::from_secs(80)).await;
            slow.join().await
        };
        assert_eq!(tokio::try_join!(quick.join(), late).unwrap().0.size(), 2);
        let alone = quick.join().await.unwrap();
        assert_eq!((alone.number(), alone.size()), (3, 1));
        let growing = async {
            while alone.waiting() == 0 {
                sleep(TTL).await;
            }
            quick.join().await
        };
        let (own, frozen) = tokio::try_join!(growing, slow.join()).unwrap();

        cluster.links["m1"].health.send_replace(Health::Stalled);
        own.ended().await;
        let alone = quick.join().await.unwrap();
        cluster.links["m1"].health.send_replace(Health::Up);
        assert_fails::<()>(
            Err(frozen.ended().await),
            ErrorKind::Aborted,
            "rank 1 (m1) has been silent",
        );
        assert!(tokio::time::timeout(9 * TTL, slow.join()).await.is_err());
        assert_eq!(alone.waiting(), 1);
    });
}

#[test]
fn a_fixed_rank_is_kept_and_has_its_own_spare() {
    simulate(2, async |seed, _| {
        let mut cluster = Cluster::new(seed, 2..=2);
        let [mut one, mut zero, mut spare] =
            [1, 0, 0].map(|rank| cluster.membership().1.with_rank(rank));
        let (first, second) = tokio::try_join!(one.join(), zero.join()).unwrap();
        assert_eq!((first.rank(), second.rank()), (1, 0));
        drop(zero);
        first.ended().await;
        let (first, second) = tokio::try_join!(one.join(), spare.join()).unwrap();
        assert_eq!((first.rank(), second.rank()), (1, 0));
    });
}

#[test]
fn mistakes_are_named() {
    simulate(2, async |seed, _| {
        let mut cluster = Cluster::new(seed, 2..=3);
        let store = cluster.world.connect().0;
        let new = |min, max| Membership::new(store.clone(), "set", min..=max);
        assert_fails(new(3, 2), ErrorKind::InvalidArgument, "3 to 2");
        assert_fails(new(0, 2), ErrorKind::InvalidArgument, "at least one");
        let member = |min, max| new(min, max).unwrap().with_ttl(TTL).with_label("odd");
        assert_fails(
            member(2, 3).with_ttl(Duration::from_millis(1)).join().await,
            ErrorKind::InvalidArgument,
            "from 100ms",
        );
        assert_fails(
            member(2, 3).with_rank(0).join().await,
            ErrorKind::InvalidArgument,
            "one size",
        );
        let mut alone = member(2, 3);
        assert_fails(
            alone.join().await,
            ErrorKind::Timeout,
            "1 of at least 2 members of \"set\" have come: odd",
        );
        alone.leave().await.unwrap();

        cluster.start(3);
        let formed = cluster.until_whole(TTL).await;
        assert_fails(
            member(1, 1).join().await,
            ErrorKind::Disagreement,
            "sizes 1 to 1 and a ttl of 3s, and others have sizes 2 to 3",
        );
        assert_eq!(cluster.whole().as_ref(), Some(&formed));
        // A dead run's sizes bind nobody.
        formed.1.iter().for_each(|label| cluster.kill(label));
        assert_eq!(member(1, 1).join().await.unwrap().size(), 1);
    });
}

#[test]
fn on_a_store_that_came_back_empty_newcomers_give_way_to_those_who_were_there() {
    simulate(4, async |seed, _| {
        let mut cluster = Cluster::new(seed, 1..=1);
        cluster.start(1);
        sleep(3 * TTL).await;
        let formed = cluster.whole().unwrap();
        cluster.links["m0"].health.send_replace(Health::Cut);
        *cluster.world.data.lock() = Default::default();
        cluster.start(1);
        sleep(TTL / 2).await;
        cluster.links["m0"].health.send_replace(Health::Up);
        sleep(4 * TTL).await;
        assert_eq!(cluster.whole(), Some(formed));
        let endings = Vec::from_iter(cluster.seen.lock().endings.iter().map(ToString::to_string));
        assert!(
            matches!(&endings[..], [only] if only.contains("lost its data")),
            "{endings:?}"
        );
    });
}

#[test]
fn a_store_that_loses_its_data_does_not_make_a_leaver_dead() {
    simulate(2, async |seed, _| {
        let mut cluster = Cluster::new(seed, 2..=2);
        let [(_stayer, own), (mut leaver, _)] = pair(&mut cluster).await;
        leaver.leave().await.unwrap();
        sleep(3 * TTL).await;
        *cluster.world.data.lock() = Default::default();
        sleep(6 * TTL).await;
        own.store().set("k", b"").await.unwrap();
    });
}
