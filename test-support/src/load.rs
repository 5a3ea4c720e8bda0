//! What must hold while a replicated store is disrupted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use store_core::{ErrorKind, Queues, Registry, Store, StoreExt};
use tokio::sync::watch;

use crate::Proxy;

const HANDLES: usize = 4;
const WAITERS: usize = 200;
/// How many adds show that a counter is running.
const STRIDE: i64 = 20;

/// Whether the disruption may lose acknowledged writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Every acknowledged write must be there afterwards.
    None,
    /// As in Redis's failover.
    Possible,
}

/// Runs counters and waiters on `url` from before `disrupt` until after it. No add may apply twice,
/// and every waiter must get the value that is set afterwards.
pub async fn under_load(registry: &Registry, url: &str, loss: Loss, disrupt: impl FnOnce()) {
    let opening = (0..HANDLES).map(|_| async { registry.open(url).await.unwrap() });
    let handles = join_all(opening).await;
    let is_over = Arc::new(AtomicBool::new(false));
    let (mut counters, mut progress) = (Vec::new(), Vec::new());
    // Enough names to have one on each of a cluster's masters.
    for (number, store) in handles.iter().cycle().take(3 * HANDLES).enumerate() {
        let (report, acknowledged) = watch::channel(0);
        let (store, key) = (Arc::clone(store), format!("counter {number}"));
        counters.push(tokio::spawn(count(
            store,
            key,
            loss,
            report,
            Arc::clone(&is_over),
        )));
        progress.push(acknowledged);
    }
    let waiters =
        (handles.iter().cycle().take(WAITERS).cloned().enumerate()).map(|(number, store)| {
            tokio::spawn(async move { store.get(&format!("late {number}")).await })
        });
    let waiters = Vec::from_iter(waiters);
    let mut all_advance = async || {
        for acknowledged in &mut progress {
            let goal = *acknowledged.borrow() + STRIDE;
            acknowledged
                .wait_for(|count| *count >= goal)
                .await
                .expect("a counter failed");
        }
    };

    all_advance().await;
    tokio::task::block_in_place(disrupt);
    all_advance().await;
    is_over.store(true, Ordering::Relaxed);
    for counter in counters {
        counter.await.unwrap();
    }
    for (number, waiter) in waiters.into_iter().enumerate() {
        let value = number.to_string();
        let setter = &handles[(number + 1) % HANDLES];
        setter
            .set(&format!("late {number}"), value.as_bytes())
            .await
            .unwrap();
        assert_eq!(waiter.await.unwrap().unwrap(), value);
    }
}

async fn count(
    store: Arc<dyn Store>,
    key: String,
    loss: Loss,
    report: watch::Sender<i64>,
    is_over: Arc<AtomicBool>,
) {
    let (mut acknowledged, mut unknown, mut last_sum) = (0, 0, 0);
    while !is_over.load(Ordering::Relaxed) {
        match store.add(&key, 1).await {
            Ok(sum) => {
                acknowledged += 1;
                // Checked at each step, so that a loss cannot hide a repeat.
                assert!(
                    sum <= last_sum + 1 + unknown,
                    "{key} went from {last_sum} to {sum}"
                );
                assert!(
                    sum <= acknowledged + unknown,
                    "{key} is {sum} after {acknowledged}"
                );
                assert!(
                    loss == Loss::Possible || sum >= acknowledged,
                    "{key} fell to {sum}"
                );
                last_sum = sum;
                report.send_replace(acknowledged);
            }
            Err(error) if error.outcome_unknown() => unknown += 1,
            Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionLost, "{error}"),
        }
    }
}

/// Lets each kind of write be applied, loses its answer and cuts the connection. The handle must
/// send it again, and learn the first outcome. `store` goes through `proxy`, and `observer` does not.
pub async fn lose_an_answer(proxy: &Proxy, store: &dyn Store, observer: &dyn Store) {
    let [queues, observed] =
        [store, observer].map(|store| store.capability::<dyn Queues>().unwrap());
    for item in ["first", "second"] {
        queues.queue_push("q", item.as_bytes()).await.unwrap();
    }
    store.set("doomed", b"").await.unwrap();

    let value = async |key| observer.try_get(key).await.unwrap();
    let added = async || value("n").await.is_some();
    assert_eq!(
        unanswered(proxy, store.add("n", 5), added).await.unwrap(),
        5
    );
    assert_eq!(value("n").await.unwrap(), "5");

    // A second copy would undo the observer's write.
    let overwritten = async || {
        let is_set = value("k").await.is_some();
        is_set && observer.set("k", b"later").await.is_ok()
    };
    unanswered(proxy, store.set("k", b"earlier"), overwritten)
        .await
        .unwrap();
    assert_eq!(value("k").await.unwrap(), "later");

    let deleting = store.as_key_deletion().unwrap().delete_key("doomed");
    let deleted = async || value("doomed").await.is_none();
    assert!(unanswered(proxy, deleting, deleted).await.unwrap());

    let popped = async || observed.queue_len("q").await.unwrap() == 1;
    let item = unanswered(proxy, queues.queue_try_pop("q"), popped).await;
    assert_eq!(item.unwrap().unwrap(), "first");
    assert_eq!(
        observed.queue_try_pop("q").await.unwrap().unwrap(),
        "second"
    );
}

/// A write may take several exchanges, so each is let through only once the one before is known not
/// to have been it.
async fn unanswered<T>(
    proxy: &Proxy,
    write: impl Future<Output = T>,
    is_applied: impl AsyncFn() -> bool,
) -> T {
    let held = proxy.hold_next_reply();
    let interfering = async {
        held.await;
        while !is_applied().await {
            proxy.hold_next_reply().await;
        }
        proxy.lose_held_reply().await;
    };
    tokio::join!(write, interfering).0
}
