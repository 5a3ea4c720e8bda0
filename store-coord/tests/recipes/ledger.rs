use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::json;
use store_coord::{Checkpoint, Ledger};
use store_core::ErrorKind;
use test_support::assert_fails;

use crate::Site;

pub(crate) async fn a_resume_hands_out_exactly_the_unfinished(site: &Site) {
    let (store, other) = (site.open().await, site.open().await);
    let (old, worker) = tokio::try_join!(
        Ledger::join(other, "l"),
        Ledger::start(store.clone(), "l", 9)
    )
    .unwrap();
    assert_eq!(old.claim(2).await.unwrap(), [0, 1]);
    assert_eq!(worker.claim(4).await.unwrap(), [2, 3, 4, 5]);
    old.finish(&[1]).await.unwrap();
    worker.finish(&[5, 3, 4, 4]).await.unwrap();
    assert_fails(
        worker.finish(&[2, 9]).await,
        ErrorKind::InvalidArgument,
        "item 9",
    );
    let saved = serde_json::to_string(&worker.checkpoint().await.unwrap()).unwrap();
    assert_eq!(
        saved,
        r#"{"version":1,"items":9,"watermark":0,"finished":[[1,2],[3,6]]}"#
    );

    let checkpoint: Checkpoint = serde_json::from_str(&saved).unwrap();
    let resumed = Ledger::resume(store, "l", &checkpoint).await.unwrap();
    assert_fails(
        old.finish(&[0]).await,
        ErrorKind::Superseded,
        "started again",
    );
    assert_fails(old.claim(1).await, ErrorKind::Superseded, "started again");
    assert_fails(
        old.checkpoint().await,
        ErrorKind::Superseded,
        "started again",
    );
    let worker = Ledger::join(site.open().await, "l").await.unwrap();
    assert_eq!(worker.claim(1).await.unwrap(), [0]);
    worker.finish(&[0]).await.unwrap();
    assert_eq!(resumed.claim(2).await.unwrap(), [2, 6]);
    assert_eq!(worker.claim(usize::MAX).await.unwrap(), [7, 8]);
    assert_eq!(worker.claim(1).await.unwrap(), [0; 0]);
    assert_eq!(resumed.checkpoint().await.unwrap().watermark(), 2);
}

pub(crate) async fn checkpoints_are_taken_while_workers_run(site: &Site) {
    let store = site.open().await;
    let ledger = Ledger::start(store.clone(), "l", 900).await.unwrap();
    let [claimed, finished] = [(); 2].map(|()| Mutex::new(BTreeSet::new()));
    let workers = join_all((0..4).map(async |_| {
        let worker = Ledger::join(site.open().await, "l").await.unwrap();
        while let items @ [_, ..] = &worker.claim(3).await.unwrap()[..] {
            assert!(items.iter().all(|item| claimed.lock().insert(*item)));
            worker.finish(items).await.unwrap();
            finished.lock().extend(items);
        }
    }));
    let checkers = join_all((0..2).map(async |_| {
        while finished.lock().len() < 900 {
            let before = finished.lock().clone();
            let unfinished =
                BTreeSet::from_iter(ledger.checkpoint().await.unwrap().unfinished().flatten());
            assert!(before.is_disjoint(&unfinished));
            assert!(
                (0..900).all(|item| unfinished.contains(&item) || claimed.lock().contains(&item))
            );
        }
    }));
    tokio::join!(workers, checkers);
    assert_eq!(ledger.checkpoint().await.unwrap().watermark(), 900);
    if let Some(counting) = store.as_key_counting() {
        assert!(
            counting.num_keys().await.unwrap() < 140,
            "the log is folded"
        );
    }
}

/// As JSON they take 2.3 MB, and a value on etcd at most 1,472 KiB.
pub(crate) async fn a_resume_from_150_000_gaps_ends_with_none(site: &Site) {
    let finished = Vec::from_iter((0..150_000).map(|gap| [2 * gap + 1, 2 * gap + 2]));
    let saved = json!({"version": 1, "items": 300_000, "watermark": 0, "finished": finished});
    let checkpoint = serde_json::from_value(saved).unwrap();
    let ledger = Ledger::resume(site.open().await, "l", &checkpoint)
        .await
        .unwrap();
    // The second is too long for one value by itself.
    for count in [20_000, 130_000] {
        let items = ledger.claim(count).await.unwrap();
        ledger.finish(&items).await.unwrap();
    }
    assert_eq!(ledger.checkpoint().await.unwrap().watermark(), 300_000);
}

pub(crate) async fn with_a_ttl_items_that_are_given_back_come_again(site: &Site) {
    let store = site.open().await;
    let with_ttl = |seconds| Ledger::options().with_ttl(Duration::from_secs(seconds));
    let refused = with_ttl(0).start(store.clone(), "l", 9).await;
    assert_fails(refused, ErrorKind::InvalidArgument, "a ttl of 0ns");
    let plain = Ledger::start(store.clone(), "l", 9).await.unwrap();
    assert_fails(plain.release(&[0]).await, ErrorKind::InvalidArgument, "ttl");
    plain.finish(&[1]).await.unwrap();
    let saved = plain.checkpoint().await.unwrap();

    // So long that nobody is written off.
    let ledger = with_ttl(3600).resume(store, "l", &saved).await.unwrap();
    let join = async || Ledger::join(site.open().await, "l").await.unwrap();
    let (closing, dropped) = (join().await, join().await);
    assert_eq!(closing.claim(3).await.unwrap(), [0, 2, 3]);
    assert_eq!(dropped.claim(2).await.unwrap(), [4, 5]);
    assert_eq!(ledger.claim(9).await.unwrap(), [6, 7, 8]);
    let refused = ledger.release(&[9]).await;
    assert_fails(refused, ErrorKind::InvalidArgument, "item 9");
    ledger.release(&[4, 7]).await.unwrap();
    assert_eq!(closing.claim(9).await.unwrap(), [7]);
    closing.finish(&[2]).await.unwrap();
    closing.close().await.unwrap();
    assert_fails(closing.claim(1).await, ErrorKind::Closed, "closed");
    assert_eq!(ledger.claim(9).await.unwrap(), [0, 3, 7]);
    drop(dropped);
    assert_eq!(ledger.claim(9).await.unwrap(), [4, 5]);
    ledger.finish(&[0, 3, 4, 5, 6, 7, 8]).await.unwrap();
    for ledger in [&ledger, &ledger, &join().await] {
        assert_eq!(ledger.claim(1).await.unwrap(), [0; 0]);
    }
}
