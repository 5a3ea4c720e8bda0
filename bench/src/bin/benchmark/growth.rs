//! What ten times the load costs, on each backend.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankstore::{Store, StoreExt};
use test_support::{EtcdCluster, Peer, RedisService, Served};

use crate::load::together;
use crate::report::median;
use crate::workloads::Workload;

const FEW: [usize; 3] = [5000, 300, 300];
const SCHEMES: [&str; 6] = ["hash", "tcp", "file", "sqlite", "redis", "etcd"];
/// Its requests are so much slower that it gets this share of each [`Workload`].
const ETCD_DIVISOR: usize = 5;
/// A cell of the second table is not measured again once it has taken this long.
const TIME_FOR_REPEATS: Duration = Duration::from_secs(3);

/// The seconds that each load takes, at these sizes.
async fn costs(store: Arc<dyn Store>, sizes: [usize; 3]) -> [f64; 5] {
    let [keys, awaited, never] =
        [0, 1, 2].map(|load| Vec::from_iter((0..sizes[load]).map(|key| format!("{load}/{key}"))));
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

    let started = Instant::now();
    let crowd = together(awaited.iter().map(|_| {
        let store = Arc::clone(&store);
        async move { assert_eq!(store.get("one").await.unwrap(), "one") }
    }));
    let setting = async {
        tokio::task::yield_now().await;
        store.set("one", b"one").await.unwrap();
    };
    tokio::join!(biased; crowd, setting);
    let of_crowd = started.elapsed();

    let time_out = async |at_once| {
        let started = Instant::now();
        for keys in never.chunks(at_once) {
            together(keys.iter().cloned().map(|key| {
                let store = Arc::clone(&store);
                async move {
                    let waited = store.wait_for(&[&key], Duration::from_millis(1)).await;
                    assert_eq!(waited.unwrap_err().missing_keys(), [key]);
                }
            }))
            .await;
        }
        started.elapsed()
    };
    // In turns, what earlier ones left behind would slow the later. At once, a scan of all would show.
    let (in_turns, at_once) = (time_out(100).await, time_out(never.len()).await);
    [of_keys, of_waiters, of_crowd, in_turns, at_once].map(|time| time.as_secs_f64())
}

/// Every load is divided by `divisor`, for a quick check of the benchmark itself.
pub fn report(runs: usize, divisor: NonZeroUsize) {
    let (folder, served) = (tempfile::tempdir().unwrap(), Served::by(bench::rankstore()));
    let redis = RedisService::single(&Peer::Redis.locate().unwrap());
    let etcd = EtcdCluster::start(&Peer::Etcd.locate().unwrap(), 1, &[]);
    let open_fresh = async |scheme| {
        let url = match (scheme, fastrand::u64(..)) {
            ("hash", _) => "hash://".into(),
            ("tcp", name) => format!("{}?prefix={name}", served.url),
            ("redis", name) => format!("{}prefix={name}", redis.url),
            ("etcd", name) => format!("{}prefix={name}", etcd.url()),
            (_, name) => format!("{scheme}://{}/{name}", folder.path().display()),
        };
        rankstore::open(&url).await.unwrap()
    };
    let divided = |size: usize| size.div_ceil(divisor.get());

    let few = FEW.map(divided);
    println!(
        "\n| Cost of ten times the | {0} keys | {1} waiters | {1} on one key | {2} timed-out waiters | {2} that time out at once |\n|---|---|---|---|---|---|",
        few[0], few[1], few[2]
    );
    for scheme in SCHEMES {
        let at = |scale: usize| {
            crate::run(async {
                costs(open_fresh(scheme).await, few.map(|size| size * scale)).await
            })
        };
        let pairs = Vec::from_iter((0..runs).map(|_| (at(1), at(10))));
        let factors = [0, 1, 2, 3, 4].map(|load| {
            format!(
                "{:.0}x",
                median(pairs.iter().map(|(few, many)| many[load] / few[load]))
            )
        });
        println!("| `{scheme}://` | {} |", factors.join(" | "));
    }

    let headings = Workload::ALL.map(|(_, size, name)| format!("{} {name}", divided(size)));
    println!(
        "\n| Cost of ten times the | {} |\n|---|---|---|---|---|---|",
        headings.join(" | ")
    );
    for scheme in SCHEMES {
        let (share, note) = match scheme {
            "etcd" => (ETCD_DIVISOR, format!(", from 1/{ETCD_DIVISOR} of each")),
            _ => (1, String::new()),
        };
        let factors = Workload::ALL.map(|(workload, size, _)| {
            let at = |scale| {
                let size = scale * divided(size / share);
                crate::run(async { workload.seconds(open_fresh(scheme).await, size).await })
            };
            let started = Instant::now();
            let runs =
                (0..runs).take_while(|&run| run == 0 || started.elapsed() < TIME_FOR_REPEATS);
            match Option::<Vec<_>>::from_iter(runs.map(|_| Some(at(10)? / at(1)?))) {
                Some(factors) => format!("{:.0}x", median(factors.into_iter())),
                None => "no queues".into(),
            }
        });
        println!("| `{scheme}://`{note} | {} |", factors.join(" | "));
    }
}
