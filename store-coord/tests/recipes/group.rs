use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use store_coord::{Group, Member};
use store_core::{ErrorKind, Result};
use test_support::{RedisService, assert_fails};

use crate::Site;

async fn join(site: &Site, name: &str, rank: u32, size: u32) -> Result<Group> {
    Group::join(site.open().await, name, rank, size).await
}

async fn form(site: &Site, name: &str, size: u32) -> Vec<Group> {
    let groups = join_all((0..size).map(|rank| join(site, name, rank, size))).await;
    groups.into_iter().map(Result::unwrap).collect()
}

pub(crate) async fn every_call_gives_its_result(site: &Site) {
    let mut groups = form(site, "g", 4).await;
    assert!(groups.iter().all(|group| group.id() == groups[0].id()));
    join_all(groups.iter_mut().map(async |group| {
        let all = ["", "1", "22", "333"];
        let (rank, own) = (group.rank(), all[group.rank() as usize].as_bytes());
        for root in [0, 2] {
            group.barrier().await.unwrap();
            assert_eq!(
                group.broadcast(root, own).await.unwrap(),
                all[root as usize]
            );
            let gathered = group.gather(root, own).await.unwrap();
            assert_eq!(gathered.is_some(), rank == root);
            assert!(gathered.is_none_or(|values| values == all));
            assert_eq!(group.all_gather(own).await.unwrap(), all);
        }
        assert_fails(
            group.gather(4, own).await,
            ErrorKind::InvalidArgument,
            "root 4",
        );
    }))
    .await;
}

pub(crate) async fn a_timeout_names_the_missing_on_every_rank(site: &Site) {
    let names = |absent: u32, outcome: Result<()>| {
        assert_eq!(
            outcome.as_ref().unwrap_err().missing_ranks(),
            [absent],
            "{outcome:?}"
        );
        assert_fails(
            outcome,
            ErrorKind::Timeout,
            &format!("rank {absent} is missing"),
        );
    };
    let at_the_join = [5, 0].map(async |absent| {
        let stores = join_all((0..8).map(|_| site.open())).await;
        let others = (0..8).zip(stores).filter(|(rank, _)| *rank != absent);
        join_all(others.map(async |(rank, store)| {
            let member = Member::new(rank, 8)
                .unwrap()
                .with_timeout(Duration::from_secs(4));
            names(
                absent,
                member
                    .join(store, &format!("join {absent}"))
                    .await
                    .map(drop),
            );
        }))
        .await;
    });
    let at_a_barrier = [5, 0].map(async |absent| {
        let mut groups = form(site, &format!("barrier {absent}"), 8).await;
        let others = groups.iter_mut().filter(|group| group.rank() != absent);
        join_all(others.map(async |group| {
            group.set_timeout(Duration::from_millis(1500));
            // Seven ranks coming twice are not eight.
            for _ in 0..2 {
                names(absent, group.barrier().await);
            }
            group.set_timeout(Duration::MAX);
        }))
        .await;
        join_all(
            groups
                .iter_mut()
                .map(async |group| group.barrier().await.unwrap()),
        )
        .await;
    });
    tokio::join!(join_all(at_the_join), join_all(at_a_barrier));
}

pub(crate) async fn a_rerun_reads_nothing_of_the_dead_run(site: &Site) {
    for (run, size) in [3, 3, 4, 2].into_iter().enumerate() {
        let mut groups = form(site, "g", size).await;
        let id = [run as u8; 128];
        let ids = join_all(groups.iter_mut().map(|group| group.broadcast(0, &id))).await;
        assert!(ids.into_iter().all(|found| found.unwrap() == id[..]));
        // It dies with a value of its next call in the store.
        groups[0].set_timeout(Duration::ZERO);
        groups[0].broadcast(0, b"dead").await.unwrap_err();
    }
}

pub(crate) async fn ranks_that_disagree_are_told(site: &Site) {
    let (first, second) = tokio::join!(join(site, "g", 0, 2), join(site, "g", 2, 3));
    assert_fails(first, ErrorKind::Disagreement, "rank 2 says 3");
    assert_fails(second, ErrorKind::Disagreement, "rank 0 says 2");
    assert_fails(
        join(site, "g", 2, 2).await,
        ErrorKind::InvalidArgument,
        "rank 2 is out of range",
    );

    let [first, second] = &mut form(site, "g", 2).await[..] else {
        unreachable!()
    };
    let outcomes = tokio::join!(first.barrier(), second.all_gather(b""));
    assert_fails(
        outcomes.0,
        ErrorKind::Disagreement,
        "rank 1 called all_gather",
    );
    assert_fails(outcomes.1, ErrorKind::Disagreement, "rank 0 called barrier");
    tokio::try_join!(first.barrier(), second.barrier()).unwrap();
}

pub(crate) async fn the_newer_claim_to_a_rank_wins(site: &Site) {
    let (waiting, is_waiting) = tokio::sync::watch::channel(0);
    let older = Member::new(1, 2)
        .unwrap()
        .with_progress(move |arrived| _ = waiting.send(arrived));
    let older = tokio::spawn(older.join(site.open().await, "g"));
    is_waiting
        .clone()
        .wait_for(|arrived| *arrived == 1)
        .await
        .unwrap();
    let leading = async {
        assert_fails(
            older.await.unwrap(),
            ErrorKind::Superseded,
            "claimed rank 1",
        );
        join(site, "g", 0, 2).await
    };
    let (mut leader, mut newer) = tokio::try_join!(leading, join(site, "g", 1, 2)).unwrap();
    tokio::try_join!(leader.barrier(), newer.barrier()).unwrap();

    let newest = form(site, "g", 2).await;
    assert_fails(
        newer.barrier().await,
        ErrorKind::Superseded,
        "claimed rank 1",
    );
    for mut group in newest {
        group.close().await.unwrap();
    }
    assert_fails(
        leader.barrier().await,
        ErrorKind::Superseded,
        "claimed rank 0",
    );
}

pub(crate) async fn a_result_past_the_value_limit_is_split(site: &Site) {
    let value = |rank: u32| vec![rank as u8; [9 << 20, 700_000, 0][rank as usize]];
    join_all(form(site, "g", 3).await.iter_mut().map(async |group| {
        let all = group.all_gather(&value(group.rank())).await.unwrap();
        assert!(all == [0, 1, 2].map(value));
    }))
    .await;
}

pub(crate) async fn subsets_do_not_interfere(site: &Site) {
    let subsets = [("a", 4), ("a/g", 2), ("", 3), ("b", 1)].map(async |(name, size)| {
        for _ in 0..2 {
            join_all(form(site, name, size).await.iter_mut().map(async |group| {
                let all = group.all_gather(name.as_bytes()).await.unwrap();
                assert_eq!(all, vec![name; size as usize]);
            }))
            .await;
        }
    });
    join_all(subsets).await;
}

pub(crate) async fn a_dead_run_and_one_that_leaves_keep_no_key(site: &Site) {
    for is_orderly in [false, true] {
        join_all(form(site, "g", 3).await.into_iter().map(async |mut group| {
            for _ in 0..6 {
                group.barrier().await.unwrap();
            }
            if is_orderly {
                group.close().await.unwrap();
            }
        }))
        .await;
    }
    if let Some(listing) = site.open().await.as_key_listing() {
        assert_eq!(listing.list_keys("").await.unwrap(), [""; 0]);
    }
}

/// A scan costs as much as the server has keys, whoever they belong to.
pub(crate) async fn joins_on_redis_scan_nothing(redis: &RedisService) {
    let (site, mut sizes) = (Site::Url(redis.url.clone()), Vec::new());
    for _ in 0..3 {
        let mut groups = form(&site, "g", 2).await;
        try_join_all(groups.iter_mut().map(Group::barrier))
            .await
            .unwrap();
        let commands: String = redis.masters[0].run("INFO commandstats");
        assert!(commands.contains("cmdstat_eval"), "{commands}");
        assert!(
            !commands.contains("scan:") && !commands.contains("keys:"),
            "{commands}"
        );
        sizes.push(redis.masters[0].run::<u64>("EVAL return#redis.call('keys','*group/*') 0"));
        let () = redis.masters[0].run("CONFIG RESETSTAT");
    }
    assert!(sizes[0] > 0 && sizes == [sizes[0]; 3], "{sizes:?}");
}

pub async fn a_timeout_names_the_limit_that_keeps_a_rank_out(redis: &RedisService) {
    let (site, server) = (Site::Url(redis.url.clone()), &redis.masters[0]);
    let store = site.open().await;
    // So that it has both of its connections.
    let waited = store.wait_for(&["k"], Duration::from_millis(100)).await;
    assert_fails(waited, ErrorKind::Timeout, "k");
    server.run::<()>("CONFIG SET maxclients 2");
    let member = Member::new(0, 2)
        .unwrap()
        .with_timeout(Duration::from_secs(6));
    tokio::select! {
        opened = site.open() => panic!("there is no room for {opened:?}"),
        joined = member.join(store, "g") => {
            let text = assert_fails(joined, ErrorKind::Timeout, "rank 1 is missing");
            assert!(text.contains("reached maxclients"), "{text}");
        }
    }
}
