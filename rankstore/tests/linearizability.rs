//! Concurrent histories of every backend, judged by the Porcupine checker.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use futures_util::future::join_all;
use porcupine_rs::{CheckResult, Model, Operation};
use rankstore::{Bytes, ErrorKind, HashStore, Result, Server, Store};
use test_support::{
    Certificates, EtcdCluster, PATIENCE, Peer, Proxy, RedisService, Tests, Torch, TorchServers,
    patiently,
};

const SEEDS: u64 = 30;
const HANDLES: usize = 3;
const TASKS: usize = 6;
const CALLS: usize = 12;

/// Values are numbers, so that every call makes sense on any of them.
#[derive(Clone, Copy, Debug)]
enum Call {
    Get,
    Set(i64),
    Add(i64),
    /// An expected 0 stands for a missing key.
    CompareSet(i64, i64),
    Delete,
    Push(i64),
    Pop,
}

/// One key and one queue.
#[derive(Clone)]
struct Specification;

impl Model for Specification {
    type State = (i64, Vec<i64>);
    /// With the reply, unless the outcome is unknown. A reply of 0 stands for none.
    type Op = (Call, Option<i64>);
    type Metadata = ();

    fn partition_operations(history: &[Operation<Self>]) -> Vec<Vec<Operation<Self>>> {
        let is_on_queue = |done: &Operation<Self>| matches!(done.op.0, Call::Push(_) | Call::Pop);
        <[_; 2]>::from(history.iter().cloned().partition::<Vec<_>, _>(is_on_queue)).into()
    }

    fn init() -> Self::State {
        (0, Vec::new())
    }

    fn step(state: &Self::State, &(call, reply): &Self::Op) -> (bool, Self::State) {
        let (value, mut queue) = state.clone();
        let (value, due) = match call {
            Call::Get => (value, value),
            Call::Set(new) => (new, 0),
            Call::Add(delta) => (value + delta, value + delta),
            Call::CompareSet(expected, new) if expected == value => (new, new),
            Call::CompareSet(..) => (value, value),
            Call::Delete => (0, (value != 0).into()),
            Call::Push(item) => {
                queue.push(item);
                (value, 0)
            }
            Call::Pop if queue.is_empty() => (value, 0),
            Call::Pop => (value, queue.remove(0)),
        };
        (reply.is_none_or(|reply| reply == due), (value, queue))
    }
}

async fn perform(store: Arc<dyn Store>, seed: u64, call: Call) -> Result<i64> {
    let (key, queue) = (format!("key {seed}"), format!("queue {seed}"));
    let text = |number: i64| {
        if number == 0 {
            Vec::new()
        } else {
            number.to_string().into_bytes()
        }
    };
    let number = |value: Option<Bytes>| {
        value.map_or(0, |value| str::from_utf8(&value).unwrap().parse().unwrap())
    };
    Ok(match call {
        Call::Get => number(store.try_get(&key).await?),
        Call::Set(new) => store.set(&key, &text(new)).await.map(|()| 0)?,
        Call::Add(delta) => store.add(&key, delta).await?,
        Call::CompareSet(expected, new) => {
            number(store.compare_set(&key, &text(expected), &text(new)).await?)
        }
        Call::Delete => store
            .as_key_deletion()
            .unwrap()
            .delete_key(&key)
            .await?
            .into(),
        Call::Push(item) => store
            .as_queues()
            .unwrap()
            .queue_push(&queue, &text(item))
            .await
            .map(|()| 0)?,
        Call::Pop => number(store.as_queues().unwrap().queue_try_pop(&queue).await?),
    })
}

async fn record<Performing>(
    handles: &[Arc<dyn Store>],
    seed: u64,
    perform: impl Fn(Arc<dyn Store>, u64, Call) -> Performing + Clone + Send + 'static,
) -> Vec<Operation<Specification>>
where
    Performing: Future<Output = Result<i64>> + Send,
{
    let clock = Arc::new(AtomicI64::new(0));
    let tasks = handles
        .iter()
        .cycle()
        .take(TASKS)
        .zip(0..)
        .map(|(store, task)| {
            let (store, clock, perform) = (Arc::clone(store), Arc::clone(&clock), perform.clone());
            tokio::spawn(async move {
                let (mut rng, mut last_seen, mut history) =
                    (Rng::with_seed(seed * 100 + task), 0, Vec::new());
                for _ in 0..CALLS {
                    let fresh = rng.i64(1..1 << 40);
                    let call = match rng.u8(..if store.as_queues().is_some() { 11 } else { 8 }) {
                        0 | 1 => Call::Get,
                        2 => Call::Set(fresh),
                        3 | 4 => Call::Add(fresh),
                        5 | 6 => Call::CompareSet(last_seen, fresh),
                        7 => Call::Delete,
                        8 => Call::Push(fresh),
                        _ => Call::Pop,
                    };
                    let call_time = clock.fetch_add(1, Ordering::SeqCst);
                    let (reply, return_time) = match perform(Arc::clone(&store), seed, call).await {
                        Ok(reply) => (Some(reply), clock.fetch_add(1, Ordering::SeqCst)),
                        // It may be applied at any later time, or after all that was seen, as good as never.
                        Err(error) if error.outcome_unknown() => (None, i64::MAX),
                        Err(error) if error.kind() == ErrorKind::ConnectionLost => continue,
                        Err(error) => panic!("{call:?}: {error}"),
                    };
                    if matches!(call, Call::Get | Call::Add(_) | Call::CompareSet(..)) {
                        last_seen = reply.unwrap_or(0);
                    }
                    history.push(Operation {
                        client_id: Some(task as u32),
                        call_time,
                        return_time,
                        op: (call, reply),
                        metadata: None,
                    });
                }
                history
            })
        });
    join_all(tasks)
        .await
        .into_iter()
        .flat_map(|history| history.unwrap())
        .collect()
}

fn verdict(history: &[Operation<Specification>]) -> CheckResult {
    porcupine_rs::check_operations_timeout(history, PATIENCE)
}

/// `roughen` is called once the handles are open.
async fn check(url: &str, roughen: impl FnOnce()) {
    let handles = join_all((0..HANDLES).map(async |_| rankstore::open(url).await.unwrap())).await;
    roughen();
    let mut answered = 0;
    for seed in 0..SEEDS {
        let history = record(&handles, seed, perform).await;
        let calls = Vec::from_iter(
            history
                .iter()
                .map(|done| (done.call_time, done.return_time, done.op)),
        );
        assert_eq!(verdict(&history), CheckResult::Ok, "seed {seed}: {calls:?}");
        answered += history.iter().filter(|done| done.op.1.is_some()).count();
    }
    assert!(
        answered > SEEDS as usize * TASKS * CALLS * 3 / 4,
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
            verdict(&patiently(record(&handles, seed, flawed))) == CheckResult::Illegal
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
    tests.add("tcp", || {
        let server = Server::builder().bind("127.0.0.1:0").unwrap();
        check_through_rough_proxies("tcp", &[server.local_addr()], "");
    });
    tests.add("tcp_with_tls", || {
        let files = Certificates::generate();
        let server = Server::builder()
            .tls(&files.ca, &files.cert, &files.key)
            .bind("127.0.0.1:0")
            .unwrap();
        check_through_rough_proxies("tcp", &[server.local_addr()], &files.options());
    });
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
    tests.main()
}
