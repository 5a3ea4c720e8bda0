//! Each recipe on every backend, on PyTorch's servers, and on a store with no capability.

mod fan_in;
mod group;
mod ledger;
#[path = "../probe/mod.rs"]
mod probe;

use std::any::Any;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use conformance_tests::unique_name;
use store_coord::{Ledger, Membership};
use store_core::Store;
use test_support::{EtcdCluster, Peer, RedisService, Tests, Torch, TorchServers, patiently};

/// Where one test's ranks meet.
enum Site {
    Url(String),
    Bare(Arc<probe::Probe>),
}

impl Site {
    async fn open(&self) -> Arc<dyn Store> {
        let registry = test_support::registry(&[
            store_hash::register,
            store_tcp::register,
            store_file::register_file,
            store_file::register_sqlite,
            store_redis::register,
            store_etcd::register,
        ]);
        match self {
            Self::Url(url) => registry.open(url).await.unwrap(),
            Self::Bare(probe) => Arc::clone(probe) as _,
        }
    }
}

/// A URL that is ready for options, and what keeps it alive.
type Started = (String, Box<dyn Any + Send + Sync>);

fn in_folder(scheme: &str) -> Started {
    let folder = tempfile::tempdir().unwrap();
    (
        format!("{scheme}://{}/store?", folder.path().display()),
        Box::new(folder),
    )
}

fn pytorch(python: &Path, uses_libuv: bool) -> Started {
    let (server, address) = TorchServers::new(Torch(python.into()), uses_libuv).start();
    (format!("tcp://{address}?"), Box::new(server))
}

type Backend = (&'static str, Option<Peer>, fn(&Path) -> Started);

const BACKENDS: [Backend; 9] = [
    ("bare", None, |_| (String::new(), Box::new(()))),
    ("hash", None, |_| ("hash://recipes?".into(), Box::new(()))),
    ("file", None, |_| in_folder("file")),
    ("sqlite", None, |_| in_folder("sqlite")),
    ("tcp", None, |_| {
        let server = store_tcp::Server::builder().bind("127.0.0.1:0").unwrap();
        (format!("{}?", server.url()), Box::new(server))
    }),
    ("pytorch", Some(Peer::Torch), |python| pytorch(python, true)),
    ("pytorch_2_3_legacy", Some(Peer::OldTorch), |python| {
        pytorch(python, false)
    }),
    ("redis_cluster", Some(Peer::Redis), |program| {
        let redis = RedisService::cluster(program, false);
        (redis.url.clone(), Box::new(redis))
    }),
    ("etcd", Some(Peer::Etcd), |program| {
        let etcd = EtcdCluster::start(program, 1, &[]);
        (etcd.url(), Box::new(etcd))
    }),
];

fn add_everywhere(
    tests: &mut Tests,
    started: &[Arc<OnceLock<Started>>],
    name: &str,
    test: fn(&Site),
) {
    for ((backend, peer, start), started) in BACKENDS.into_iter().zip(started.iter().cloned()) {
        let run = move |program: &Path| match &*started.get_or_init(|| start(program)).0 {
            "" => test(&Site::Bare(probe::Probe::new(false, 1 << 20))),
            url => test(&Site::Url(format!("{url}prefix={}", unique_name()))),
        };
        let name = format!("{backend}::{name}");
        match peer {
            Some(peer) => tests.add_with(&name, peer, move |program| run(&program)),
            None => tests.add(&name, move || run(Path::new(""))),
        }
    }
}

async fn the_defaults_work(site: &Site) {
    let store = site.open().await;
    let mut membership = Membership::new(store.clone(), "set", 1..=1).unwrap();
    assert_eq!(membership.join().await.unwrap().size(), 1);
    membership.leave().await.unwrap();
    let options = Ledger::options().with_ttl(Duration::from_secs(11));
    let ledger = options.start(store, "epoch", 1).await.unwrap();
    assert_eq!(ledger.claim(1).await.unwrap(), [0]);
}

fn main() -> std::process::ExitCode {
    let (mut tests, started) = (Tests::default(), BACKENDS.map(|_| Arc::default()));
    macro_rules! add {
        ($($test:path),* $(,)?) => {
            $(add_everywhere(&mut tests, &started, stringify!($test), |site| patiently(async {
                // hash:// lasts only while a handle is open.
                let _open = site.open().await;
                $test(site).await;
            }));)*
        };
    }
    add!(
        group::every_call_gives_its_result,
        group::a_timeout_names_the_missing_on_every_rank,
        group::a_rerun_reads_nothing_of_the_dead_run,
        group::ranks_that_disagree_are_told,
        group::the_newer_claim_to_a_rank_wins,
        group::a_result_past_the_value_limit_is_split,
        group::subsets_do_not_interfere,
        group::a_dead_run_and_one_that_leaves_keep_no_key,
        fan_in::a_resend_counts_once_and_a_late_sender_is_told,
        fan_in::lowering_the_fan_in_completes_the_open_round,
        fan_in::racing_senders_agree_and_old_rounds_go,
        fan_in::a_late_sender_finds_the_open_round,
        ledger::a_resume_hands_out_exactly_the_unfinished,
        ledger::checkpoints_are_taken_while_workers_run,
        ledger::with_a_ttl_items_that_are_given_back_come_again,
    );
    tests.add_with("etcd::ledger::many_gaps", Peer::Etcd, |program| {
        let etcd = EtcdCluster::start(&program, 1, &[]);
        let site = Site::Url(etcd.url());
        patiently(ledger::a_resume_from_150_000_gaps_ends_with_none(&site));
    });
    tests.add_with("etcd::slow_elections", Peer::Etcd, |program| {
        // The first grants no lease under 8 s, and the second none under 11 s.
        let timeouts = ["5000", "7000"];
        std::thread::scope(|scope| {
            for flags in timeouts.map(|timeout| ["--election-timeout", timeout]) {
                let program = &program;
                scope.spawn(move || {
                    let etcd = EtcdCluster::start(program, 1, &flags);
                    patiently(the_defaults_work(&Site::Url(etcd.url())));
                });
            }
        });
    });
    tests.add_with("redis::group::crowded", Peer::Redis, |program| {
        let redis = RedisService::single(&program);
        patiently(group::joins_on_redis_scan_nothing(&redis));
    });
    tests.add_with("redis::group::maxclients", Peer::Redis, |program| {
        let redis = RedisService::single(&program);
        patiently(group::a_timeout_names_the_limit_that_keeps_a_rank_out(
            &redis,
        ));
    });
    tests.main()
}
