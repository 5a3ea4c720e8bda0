//! The recipes, appends and queues, as loads for the growth tables. Every reply is checked.

use std::sync::Arc;
use std::time::Instant;

use rankstore::{Delivery, FanIn, Group, Ledger, Store, StoreExt};

#[derive(Clone, Copy)]
pub enum Workload {
    Finishes,
    Groups,
    Senders,
    Appends,
    Drain,
}

/// Sixteen bytes.
fn item(number: usize) -> String {
    format!("{number:016}")
}

impl Workload {
    /// Each with its smaller size, and its heading.
    pub const ALL: [(Self, usize, &str); 5] = [
        (Self::Finishes, 5000, "finishes that leave a gap"),
        (Self::Groups, 200, "groups with distinct names"),
        (Self::Senders, 1000, "`FanIn` senders"),
        (Self::Appends, 1000, "appends to one key"),
        (Self::Drain, 2500, "items drained from a queue"),
    ];

    /// Gives `None` if it needs queues, and the store has none.
    pub async fn seconds(self, store: Arc<dyn Store>, size: usize) -> Option<f64> {
        if let Self::Drain = self {
            let queues = store.as_queues()?;
            for number in 0..size {
                (queues.queue_push("q", item(number).as_bytes()).await).unwrap();
            }
        }
        let started = Instant::now();
        match self {
            Self::Finishes => finishes(&store, size as u64).await,
            Self::Groups => groups(&store, size).await,
            Self::Senders => senders(&store, size).await,
            Self::Appends => appends(&*store, size).await,
            Self::Drain => drain(&*store, size).await,
        }
        let seconds = started.elapsed().as_secs_f64();
        store.close().await.unwrap();
        Some(seconds)
    }
}

async fn finishes(store: &Arc<dyn Store>, count: u64) {
    let ledger = Ledger::start(Arc::clone(store), "l", 2 * count)
        .await
        .unwrap();
    for number in 0..count {
        ledger.finish(&[2 * number]).await.unwrap();
    }
    let unfinished = ledger.checkpoint().await.unwrap().unfinished().flatten();
    assert!(unfinished.eq((0..count).map(|number| 2 * number + 1)));
}

/// Each has one rank, and leaves its last keys in the store.
async fn groups(store: &Arc<dyn Store>, count: usize) {
    for name in (0..count).map(item) {
        let mut group = Group::join(Arc::clone(store), &name, 0, 1).await.unwrap();
        assert_eq!(group.all_gather(name.as_bytes()).await.unwrap(), [name]);
    }
}

/// They come one by one, while the server waits.
async fn senders(store: &Arc<dyn Store>, count: usize) {
    let names = Vec::from_iter((0..count).map(item));
    let rounds = FanIn::new(Arc::clone(store), "f", count as u32).unwrap();
    let sending = async {
        for name in &names {
            let delivery = rounds.send(0, name, &[("v", name.as_bytes())]).await;
            assert_eq!(delivery.unwrap(), Delivery::Sent);
            // Or on a store that never has to wait, the server would see them all at once.
            tokio::task::yield_now().await;
        }
    };
    let serving = rounds.serve(0, |all| {
        Ok(all
            .values()
            .flat_map(|values| values["v"].to_vec())
            .collect())
    });
    let served = tokio::join!(serving, sending).0.unwrap();
    assert!(served.senders == names && served.value == names.concat());
    assert!(rounds.recv(0).await.unwrap() == served);
}

async fn appends(store: &dyn Store, count: usize) {
    let appending = store.as_appending().unwrap();
    for bytes in (0..count).map(item) {
        appending.append("k", bytes.as_bytes()).await.unwrap();
    }
    assert!(store.get("k").await.unwrap() == String::from_iter((0..count).map(item)));
}

async fn drain(store: &dyn Store, count: usize) {
    let queues = store.as_queues().unwrap();
    for number in 0..count {
        assert_eq!(
            queues.queue_try_pop("q").await.unwrap().unwrap(),
            item(number)
        );
    }
    assert_eq!(queues.queue_try_pop("q").await.unwrap(), None);
}
