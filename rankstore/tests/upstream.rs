//! The suite, through two servers on one upstream and through two levels of relays.

use std::any::Any;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use conformance_tests::{Deviation, Fixture, Suite, unique_name};
use rankstore::{Server, StoreUrl};
use test_support::{ALL_CAPABILITIES, EtcdCluster, Peer, RedisService};

fn in_front_of(upstream: &str) -> Server {
    let builder = Server::builder().upstream(rankstore::registry(), upstream.parse().unwrap());
    builder.bind("127.0.0.1:0").unwrap()
}

/// `upstream` gives an empty store's URL, and what keeps that alive. Handles take the two servers in turn.
fn suite(
    name: &str,
    upstream: impl Fn() -> (String, Box<dyn Any + Send + Sync>) + Send + Sync + 'static,
) -> Suite {
    let fresh_store = move || {
        let (url, kept) = upstream();
        let (servers, opened) = ([in_front_of(&url), in_front_of(&url)], AtomicUsize::new(0));
        let urls = servers
            .each_ref()
            .map(|server| server.url().parse::<StoreUrl>().unwrap());
        let open = move |timeout| {
            let url = urls[opened.fetch_add(1, Ordering::Relaxed) % 2]
                .clone()
                .with_timeout(timeout);
            async move { rankstore::registry().open_url(url).await }
        };
        std::future::ready(Ok(Fixture::new(open).holding((servers, kept))))
    };
    let lacking =
        |capability: &&str| *capability == "Leasing" || (name == "file" && *capability == "Queues");
    Suite::new(name, fresh_store)
        .deviating(Deviation::LenientIntegers)
        .deviating(Deviation::WrappingAdd)
        .expecting(&Vec::from_iter(
            ALL_CAPABILITIES
                .into_iter()
                .filter(|capability| !lacking(capability)),
        ))
        .without_prefix()
}

fn in_folder(scheme: &'static str) -> Suite {
    suite(scheme, move || {
        let folder = tempfile::tempdir().unwrap();
        (
            format!("{scheme}://{}/store", folder.path().display()),
            Box::new(folder),
        )
    })
}

/// Each case has a Redis of its own, since a count searches all that others have left.
fn on_redis(program: PathBuf) -> Suite {
    suite("redis", move || {
        let redis = RedisService::single(&program);
        (redis.url.clone(), Box::new(redis))
    })
}

fn on_etcd(program: PathBuf) -> Suite {
    let shared = OnceLock::new();
    suite("etcd", move || {
        let etcd = shared.get_or_init(|| EtcdCluster::start(&program, 1, &[]));
        (
            format!("{}prefix={}", etcd.url(), unique_name()),
            Box::new(()),
        )
    })
}

fn main() -> std::process::ExitCode {
    conformance_tests::main([
        suite("hash", || {
            (format!("hash://{}", unique_name()), Box::new(()))
        }),
        in_folder("file"),
        in_folder("sqlite"),
        Peer::Redis.suite(on_redis),
        Peer::Etcd.suite(on_etcd),
        suite("relays", || {
            let root = Server::builder().bind("127.0.0.1:0").unwrap();
            let middle = in_front_of(&root.url());
            (middle.url(), Box::new((middle, root)))
        }),
    ])
}
