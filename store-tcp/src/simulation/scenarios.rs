use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use store_core::{ErrorKind, Result, Store, StoreExt};
use test_support::History;
use tokio::time::{Instant, sleep, timeout};

use super::network::{Faults, Network};
use crate::Barrier;
use crate::status::Status;

const SEEDS: u64 = 200;
const HANDLES: usize = 3;

/// Gives what the scenario gave, with its simulated time and its faults.
fn run<T>(seed: u64, scenario: &impl AsyncFn(&Network, u64) -> T) -> (T, Duration, Faults) {
    // The client's pauses have jitter.
    fastrand::seed(seed);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    let simulating = async {
        let (network, started) = (Network::install(seed), Instant::now());
        let outcome = timeout(Duration::from_secs(36_000), scenario(&network, seed)).await;
        (
            outcome.expect("it hangs"),
            started.elapsed(),
            network.uninstall(),
        )
    };
    catch_unwind(AssertUnwindSafe(|| runtime.block_on(simulating)))
        .unwrap_or_else(|_| panic!("the simulation failed with RANKSTORE_TEST_SEED={seed}"))
}

fn simulate<T: Debug + PartialEq>(scenario: impl AsyncFn(&Network, u64) -> T) -> Vec<T> {
    if let Ok(seed) = std::env::var("RANKSTORE_TEST_SEED") {
        return vec![run(seed.parse().unwrap(), &scenario).0];
    }
    let runs = Vec::from_iter((0..SEEDS).map(|seed| run(seed, &scenario)));
    for seed in (0..SEEDS).step_by(20) {
        assert_eq!(
            run(seed, &scenario),
            runs[seed as usize],
            "seed {seed} does not repeat its run"
        );
    }
    let kinds: [fn(&Faults) -> usize; 3] = [|f| f.cuts, |f| f.silences, |f| f.late_deliveries];
    assert!(
        kinds
            .iter()
            .all(|kind| runs.iter().map(|run| kind(&run.2)).sum::<usize>() > 10)
    );
    runs.into_iter().map(|run| run.0).collect()
}

async fn open(protocol: &str) -> Arc<dyn Store> {
    let url = format!("tcp://10.0.0.9:1?protocol={protocol}&reconnect=2m&timeout=1h");
    test_support::registry(&[crate::register])
        .open(&url)
        .await
        .unwrap()
}

async fn open_and_roughen(network: &Network, protocol: &str) -> Vec<Arc<dyn Store>> {
    let handles = join_all((0..HANDLES).map(|_| open(protocol))).await;
    network.set_rough(true);
    handles
}

async fn status(network: &Network) -> Status {
    network.set_rough(false);
    Status::of(&*open("native").await).await.unwrap()
}

#[test]
fn native_histories_are_linearizable_and_every_call_is_answered() {
    simulate(async |network, seed| {
        let history = History::record(&open_and_roughen(network, "native").await, seed).await;
        assert!(history.is_linearizable(), "{history:?}");
        assert_eq!(history.answered(), History::CALLS);
        format!("{history:?}")
    });
}

#[test]
fn c10d_histories_are_linearizable_with_writes_in_doubt() {
    let answered = simulate(async |network, seed| {
        let history = History::record(&open_and_roughen(network, "c10d").await, seed).await;
        assert!(history.is_linearizable(), "{history:?}");
        history.answered()
    });
    assert!(answered.iter().any(|answered| *answered < History::CALLS));
}

#[test]
fn after_a_restart_handles_fail_and_write_nothing() {
    simulate(async |network, seed| {
        let handles = open_and_roughen(network, "native").await;
        let restarting = async {
            sleep(Duration::from_millis(seed)).await;
            network.restart();
        };
        let (history, ()) = tokio::join!(History::record(&handles, seed), restarting);
        assert!(history.is_linearizable(), "{history:?}");
        for store in &handles {
            assert_eq!(
                store.add("n", 1).await.unwrap_err().kind(),
                ErrorKind::StoreReset
            );
        }
        let status = status(network).await;
        assert_eq!((status.keys, status.queues), (0, 0));
        history.answered()
    });
}

#[test]
fn bytes_that_come_after_a_session_has_ended_are_not_applied() {
    simulate(async |network, _| {
        let (watcher, handles) = (
            open("native").await,
            join_all((0..8).map(|_| open("native"))).await,
        );
        network.set_rough(true);
        let adding = handles
            .iter()
            .map(async |store| store.add("n", 1).await.and(store.close().await));
        try_join_all(adding).await.unwrap();
        sleep(Duration::from_secs(1)).await;
        assert_eq!(watcher.get("n").await.unwrap(), "8");
    });
}

/// Each round passes an item and a long value to the next rank, and meets at a barrier.
async fn ring_member(store: &dyn Store, rank: usize) -> Result<()> {
    let (queues, barrier) = (
        store.as_queues().unwrap(),
        store.extension::<dyn Barrier>()?,
    );
    let (inbox, outbox) = (format!("to {rank}"), format!("to {}", (rank + 1) % HANDLES));
    for round in 0..4_u8 {
        let (own, next) = (
            format!("{round}/{rank}"),
            format!("{round}/{}", (rank + 1) % HANDLES),
        );
        let giving_up = async {
            let waited = store.wait_for(&["never"], Duration::from_millis(5)).await;
            assert_eq!(waited.unwrap_err().kind(), ErrorKind::Timeout);
            queues.queue_push(&outbox, &[round]).await?;
            store.set(&own, &[round; 5000]).await
        };
        let (item, value, ()) =
            tokio::try_join!(queues.queue_pop(&inbox), store.get(&next), giving_up)?;
        assert!(item == [round][..] && value == [round; 5000][..]);
        let step = format!("step {round}");
        barrier
            .barrier(&step, HANDLES as u32, Duration::MAX)
            .await?;
        assert_eq!(store.get(&step).await?, HANDLES.to_string());
    }
    assert_eq!(queues.queue_len(&inbox).await?, 0);
    store.close().await
}

#[test]
fn waits_pops_and_barriers_carry_on_and_leave_nothing_behind() {
    simulate(async |network, _| {
        let handles = open_and_roughen(network, "native").await;
        let members = handles
            .iter()
            .enumerate()
            .map(|(rank, store)| ring_member(&**store, rank));
        try_join_all(members).await.unwrap();
        sleep(Duration::from_secs(600)).await;
        let status = status(network).await;
        // The one session is that which asks.
        assert_eq!((status.sessions, status.memory.waits), (1, 0));
        format!("{status:?}")
    });
}
