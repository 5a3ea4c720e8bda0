//! What ten times the keys, waiters or timed-out waiters cost, on each backend.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankstore::{Store, StoreExt};
use test_support::{EtcdCluster, Peer, RedisService, Served};

use crate::load::together;
use crate::report::median;

const FEW: [usize; 3] = [5000, 300, 300];

/// The seconds that each of the three takes, at `scale` times its smaller size.
async fn costs(store: Arc<dyn Store>, scale: usize) -> [f64; 3] {
    let [keys, awaited, never] = [0, 1, 2]
        .map(|load| Vec::from_iter((0..FEW[load] * scale).map(|key| format!("{load}/{key}"))));
    let set_all = async |keys: &[String]| {
        let pairs = Vec::from_iter(keys.iter().map(|key| (&**key, key.as_bytes())));
        store.multi_set(&pairs).await.unwrap();
    };
    let started = Instant::now();
    set_all(&keys).await;
    assert!(store.multi_get(&keys).await.unwrap() == keys);
    let of_keys = started.elapsed();

    let started = Instant::now();
    let waiters = together(awaited.iter().cloned().map(|key| {
        let store = Arc::clone(&store);
        async move { assert_eq!(store.get(&key).await.unwrap(), key) }
    }));
    let setting = async {
        // Their first looks are ahead of these.
        tokio::task::yield_now().await;
        for key in &awaited {
            store.set(key, key.as_bytes()).await.unwrap();
        }
    };
    tokio::join!(biased; waiters, setting);
    let of_waiters = started.elapsed();

    // A hundred at a time, so that what earlier ones left behind would slow the later.
    let started = Instant::now();
    for keys in never.chunks(100) {
        together(keys.iter().cloned().map(|key| {
            let store = Arc::clone(&store);
            async move {
                let waited = store.wait_for(&[&key], Duration::from_millis(1)).await;
                assert_eq!(waited.unwrap_err().missing_keys(), [key]);
            }
        }))
        .await;
    }
    [of_keys, of_waiters, started.elapsed()].map(|time| time.as_secs_f64())
}

pub fn report(runs: usize) {
    println!(
        "\n| Cost of ten times the | {} keys | {} waiters | {} timed-out waiters |\n|---|---|---|---|",
        FEW[0], FEW[1], FEW[2]
    );
    let (folder, served) = (tempfile::tempdir().unwrap(), Served::by(bench::rankstore()));
    let redis = RedisService::single(&Peer::Redis.locate().unwrap());
    let etcd = EtcdCluster::start(&Peer::Etcd.locate().unwrap(), 1, &[]);
    for scheme in ["hash", "tcp", "file", "sqlite", "redis", "etcd"] {
        let fresh_url = || match (scheme, fastrand::u64(..)) {
            ("hash", _) => "hash://".into(),
            ("tcp", name) => format!("{}?prefix={name}", served.url),
            ("redis", name) => format!("{}prefix={name}", redis.url),
            ("etcd", name) => format!("{}prefix={name}", etcd.url()),
            (_, name) => format!("{scheme}://{}/{name}", folder.path().display()),
        };
        let at = |scale| {
            crate::run(async { costs(rankstore::open(&fresh_url()).await.unwrap(), scale).await })
        };
        let pairs = Vec::from_iter((0..runs).map(|_| (at(1), at(10))));
        let factors = [0, 1, 2].map(|load| {
            format!(
                "{:.0}x",
                median(pairs.iter().map(|(few, many)| many[load] / few[load]))
            )
        });
        println!("| `{scheme}://` | {} |", factors.join(" | "));
    }
}
