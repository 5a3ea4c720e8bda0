use std::collections::BTreeSet;

use futures_util::future::join_all;
use parking_lot::Mutex;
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
        assert_eq!(counting.num_keys().await.unwrap(), 5, "the log is folded");
    }
}
