//! Concurrent histories of every backend, judged by the Porcupine checker.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use rankstore::{HashStore, Result, Server, Store};
use test_support::{
    Call, Certificates, EtcdCluster, History, Peer, Proxy, RedisService, Tests, Torch,
    TorchServers, patiently, perform,
};

const SEEDS: u64 = 30;
const HANDLES: usize = 3;

/// The handles take the URLs in `url` in turn. `roughen` is called once the handles are open.
async fn check(url: &str, roughen: impl FnOnce()) {
    let urls = url.split(' ').cycle().take(HANDLES);
    let handles = join_all(urls.map(async |url| rankstore::open(url).await.unwrap())).await;
    roughen();
    let mut answered = 0;
    for seed in 0..SEEDS {
        let history = History::record(&handles, seed).await;
        assert!(history.is_linearizable(), "seed {seed}: {history:?}");
        answered += history.answered();
    }
    assert!(
        answered > SEEDS as usize * History::CALLS * 3 / 4,
        "only {answered} calls were answered"
    );
}

fn check_through_rough_proxies(scheme: &str, servers: &[SocketAddr], options: &str) {
    patiently(async {
        let proxies = join_all(servers.iter().map(|server| Proxy::start(*server))).await;
        let hosts =
            Vec::from_iter(proxies.iter().map(|proxy| proxy.address().to_string())).join(",");
        let roughen = || {
            proxies
                .iter()
                .zip(1..)
                .for_each(|(proxy, seed)| proxy.roughen(seed))
        };
        check(&format!("{scheme}://{hosts}?{options}"), roughen).await;
        assert!(proxies.iter().map(Proxy::rough_cuts).sum::<usize>() > 10);
    });
}

fn in_front_of(upstream: &str) -> Server {
    let builder = Server::builder().upstream(rankstore::registry(), upstream.parse().unwrap());
    builder.bind("127.0.0.1:0").unwrap()
}

fn check_through_two_servers(upstream: &str) {
    let [first, second] = [upstream; 2].map(in_front_of);
    patiently(check(
        &format!("{} {}?protocol=c10d", first.url(), second.url()),
        || {},
    ));
}

/// The calls of one handle. Each add has a key of its own, and each push an item of its own.
#[derive(Default)]
struct Ledger {
    /// Each with whether it was acknowledged. If not, its outcome is unknown.
    added: Vec<(String, bool)>,
    pushed: Vec<(String, bool)>,
    popped: Vec<String>,
    unknown_pops: usize,
}

fn unless_unknown<T>(outcome: Result<T>) -> Option<T> {
    match outcome {
        Err(error) if error.outcome_unknown() => None,
        outcome => Some(outcome.unwrap()),
    }
}

/// Its queue is its own, so that no other handle's doubt can excuse a loss.
async fn add_push_and_pop(store: &dyn Store, queue: &str, seed: u64) -> Ledger {
    let (queues, mut ledger) = (store.as_queues().unwrap(), Ledger::default());
    let mut rng = fastrand::Rng::with_seed(seed);
    for call in 0..200 {
        let name = format!("{queue}/{call}");
        match rng.u8(..3) {
            0 => {
                let sum = unless_unknown(store.add(&name, 1).await);
                assert!(sum.is_none_or(|sum| sum == 1), "{name} became {sum:?}");
                ledger.added.push((name, sum.is_some()));
            }
            1 => {
                let pushed = unless_unknown(queues.queue_push(queue, name.as_bytes()).await);
                ledger.pushed.push((name, pushed.is_some()));
            }
            _ => match unless_unknown(queues.queue_try_pop(queue).await) {
                Some(item) => (ledger.popped).extend(item.map(|item| text(&item))),
                None => ledger.unknown_pops += 1,
            },
        }
    }
    ledger
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.to_vec()).unwrap()
}

async fn audit(upstream: &dyn Store, queue: &str, mut ledger: Ledger) {
    for (key, is_acknowledged) in &ledger.added {
        match upstream.try_get(key).await.unwrap() {
            Some(sum) => assert_eq!(sum, "1", "an add to {key} was doubled"),
            None => assert!(!is_acknowledged, "an add to {key} was lost"),
        }
    }
    let queues = upstream.as_queues().unwrap();
    while let Some(item) = queues.queue_try_pop(queue).await.unwrap() {
        ledger.popped.push(text(&item));
    }
    let mut seen = HashSet::new();
    for item in &ledger.popped {
        assert!(seen.insert(item), "{item} came twice");
    }
    (ledger.pushed).retain(|(item, is_acknowledged)| *is_acknowledged && !seen.contains(item));
    assert!(
        ledger.pushed.len() <= ledger.unknown_pops,
        "{:?} are lost, and only {} pops were in doubt",
        ledger.pushed,
        ledger.unknown_pops
    );
}

fn replicas_double_nothing_and_lose_nothing_silently() {
    const UPSTREAM: &str = "hash://audited";
    let replicas = [UPSTREAM; 2].map(in_front_of);
    patiently(async {
        let balancer = Proxy::balancing(&replicas.each_ref().map(Server::local_addr)).await;
        let url = format!("tcp://{}", balancer.address());
        let upstream = rankstore::open(UPSTREAM).await.unwrap();
        balancer.roughen(1);
        join_all((0..SEEDS).map(async |seed| {
            let (store, queue) = (rankstore::open(&url).await.unwrap(), format!("q{seed}"));
            let ledger = add_push_and_pop(&*store, &queue, seed).await;
            audit(&*upstream, &queue, ledger).await;
        }))
        .await;
        assert!(balancer.rough_cuts() > 50);
    });
}

fn check_through_a_random_balancer() {
    let replicas = ["hash://balanced"; 2].map(in_front_of);
    patiently(async {
        let balancer = Proxy::balancing(&replicas.each_ref().map(Server::local_addr)).await;
        let url = format!("tcp://{}", balancer.address());
        check(&url, || balancer.roughen(1)).await;
        assert!(balancer.rough_cuts() > 10);
    });
}

fn broken_stores_are_rejected() {
    type Flawed =
        fn(Arc<dyn Store>, u64, Call) -> futures_util::future::BoxFuture<'static, Result<i64>>;
    static CACHE: Mutex<Option<i64>> = Mutex::new(None);
    let flaws: [(&str, Flawed); 3] = [
        ("an add that is not atomic", |store, seed, call| {
            Box::pin(async move {
                let Call::Add(delta) = call else {
                    return perform(store, seed, call).await;
                };
                let sum = perform(store.clone(), seed, Call::Get).await? + delta;
                tokio::task::yield_now().await;
                perform(store, seed, Call::Set(sum)).await.map(|_| sum)
            })
        }),
        ("a read from a stale cache", |store, seed, call| {
            Box::pin(async move {
                let reply = perform(store, seed, call).await?;
                Ok(if let Call::Get = call {
                    CACHE.lock().unwrap().replace(reply).unwrap_or(reply)
                } else {
                    reply
                })
            })
        }),
        ("a push that is sent twice", |store, seed, call| {
            Box::pin(async move {
                if let Call::Push(_) = call {
                    perform(store.clone(), seed, call).await?;
                }
                perform(store, seed, call).await
            })
        }),
    ];
    for (flaw, flawed) in flaws {
        let is_rejected = |seed| {
            let handles: [Arc<dyn Store>; 1] = [Arc::new(HashStore::new())];
            !patiently(History::record_with(&handles, seed, flawed)).is_linearizable()
        };
        assert!((0..SEEDS).any(is_rejected), "{flaw} went unnoticed");
    }
}

fn main() -> ExitCode {
    let mut tests = Tests::default();
    tests.add("broken_stores_are_rejected", broken_stores_are_rejected);
    tests.add("hash", || patiently(check("hash://linearizability", || {})));
    for scheme in ["file", "sqlite"] {
        tests.add(scheme, move || {
            let folder = tempfile::tempdir().unwrap();
            patiently(check(
                &format!("{scheme}://{}/store", folder.path().display()),
                || {},
            ));
        });
    }
    for protocol in ["native", "c10d"] {
        tests.add(&format!("tcp_{protocol}"), move || {
            let server = Server::builder().bind("127.0.0.1:0").unwrap();
            check_through_rough_proxies(
                "tcp",
                &[server.local_addr()],
                &format!("protocol={protocol}"),
            );
        });
        tests.add(&format!("tcp_{protocol}_with_tls"), move || {
            let files = Certificates::generate();
            let server = Server::builder().tls(&files.ca, &files.cert, &files.key);
            let server = server.bind("127.0.0.1:0").unwrap();
            let options = format!("protocol={protocol}&{}", files.options());
            check_through_rough_proxies("tcp", &[server.local_addr()], &options);
        });
    }
    tests.add_with("pytorch", Peer::Torch, |python| {
        let (_server, address) = TorchServers::new(Torch(python), true).start();
        check_through_rough_proxies("tcp", &[address], "");
    });
    tests.add_with("redis", Peer::Redis, |program| {
        let redis = RedisService::single(&program);
        check_through_rough_proxies("redis", &[redis.masters[0].daemon.address()], "");
    });
    tests.add_with("etcd", Peer::Etcd, |program| {
        let etcd = EtcdCluster::start(&program, 3, &[]);
        check_through_rough_proxies(
            "etcd",
            &Vec::from_iter(etcd.members.iter().map(|member| member.address())),
            "",
        );
    });
    tests.add("two_servers_on_hash", || {
        check_through_two_servers("hash://upstream")
    });
    for scheme in ["file", "sqlite"] {
        tests.add(&format!("two_servers_on_{scheme}"), move || {
            let folder = tempfile::tempdir().unwrap();
            check_through_two_servers(&format!("{scheme}://{}/store", folder.path().display()));
        });
    }
    tests.add_with("two_servers_on_redis", Peer::Redis, |program| {
        check_through_two_servers(&RedisService::single(&program).url)
    });
    tests.add_with("two_servers_on_etcd", Peer::Etcd, |program| {
        check_through_two_servers(&EtcdCluster::start(&program, 1, &[]).url())
    });
    tests.add(
        "replicas_double_nothing_and_lose_nothing_silently",
        replicas_double_nothing_and_lose_nothing_silently,
    );
    tests.add(
        "replicas_behind_a_random_balancer",
        check_through_a_random_balancer,
    );
    tests.add("two_levels_of_relays", || {
        let root = Server::builder().bind("127.0.0.1:0").unwrap();
        check_through_two_servers(&in_front_of(&root.url()).url());
    });
    tests.main()
}
