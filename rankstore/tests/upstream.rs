//! The suite, through two servers on one upstream and through two levels of relays. Its fault cases run through
//! servers that share one address.

use std::any::Any;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use conformance_tests::{Deviation, Fixture, Hook, Limit, ProxiedServer, Suite, unique_name};
use rankstore::{Server, StoreUrl};
use test_support::{ALL_CAPABILITIES, EtcdCluster, Peer, RedisService};

fn in_front_of(upstream: &str) -> Server {
    let builder = Server::builder().upstream(rankstore::registry(), upstream.parse().unwrap());
    builder.bind("127.0.0.1:0").unwrap()
}

/// An empty store's URL, and what keeps that alive.
type Upstream = (String, Box<dyn Any + Send + Sync>);

/// Handles take the two servers in turn.
fn suite(name: &str, upstream: impl Fn() -> Upstream + Send + Sync + 'static) -> Suite {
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
    through_servers(name, Suite::new(name, fresh_store)).without_hooks(Hook::ALL)
}

/// The address turns to the next of the servers at every cut.
fn fault_suite(name: &str, replicas: usize, upstream: fn() -> Upstream) -> Suite {
    let start = move || {
        let (url, kept) = upstream();
        let servers = Vec::from_iter((0..replicas).map(|_| in_front_of(&url)));
        let addresses = servers.iter().map(Server::local_addr).collect();
        Ok(((servers, kept), addresses))
    };
    let fresh_store = move || async move {
        let servers = ProxiedServer::start_replicas(start).await?;
        let url = format!("tcp://{}", servers.address());
        Ok(Fixture::from_url(rankstore::registry(), &url)?.with_faults(servers))
    };
    through_servers(name, Suite::new(name, fresh_store))
        .networked()
        .only_group("faults")
}

fn through_servers(name: &str, suite: Suite) -> Suite {
    let lacking = |capability: &&str| {
        *capability == "Leasing" || (name == "upstream_file" && *capability == "Queues")
    };
    suite
        .deviating(Deviation::LenientIntegers)
        .deviating(Deviation::WrappingAdd)
        .expecting(&Vec::from_iter(
            ALL_CAPABILITIES
                .into_iter()
                .filter(|capability| !lacking(capability)),
        ))
        .without_limits(&[Limit::KeysPerCall])
}

fn in_memory() -> Upstream {
    (format!("hash://{}", unique_name()), Box::new(()))
}

fn in_folder(scheme: &str) -> Upstream {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("{scheme}://{}/store", folder.path().display());
    (url, Box::new(folder))
}

fn behind_a_relay() -> Upstream {
    let root = Server::builder().bind("127.0.0.1:0").unwrap();
    let middle = in_front_of(&root.url());
    (middle.url(), Box::new((middle, root)))
}

/// Each case has a Redis of its own, since a count searches all that others have left.
fn on_redis(program: PathBuf) -> Suite {
    suite("upstream_redis", move || {
        let redis = RedisService::single(&program);
        (redis.url.clone(), Box::new(redis))
    })
}

fn on_etcd(program: PathBuf) -> Suite {
    let shared = OnceLock::new();
    suite("upstream_etcd", move || {
        let etcd = shared.get_or_init(|| EtcdCluster::start(&program, 1, &[]));
        (
            format!("{}prefix={}", etcd.url(), unique_name()),
            Box::new(()),
        )
    })
}

fn main() -> std::process::ExitCode {
    conformance_tests::main([
        suite("upstream_hash", in_memory),
        suite("upstream_file", || in_folder("file")),
        suite("upstream_sqlite", || in_folder("sqlite")),
        Peer::Redis.suite(on_redis),
        Peer::Etcd.suite(on_etcd),
        // The suites on relays are variants of `upstream_hash` and `upstream_replicas`, which run under a prefix.
        suite("upstream_relays", behind_a_relay).without_prefix(),
        fault_suite("upstream_one_server", 1, in_memory),
        fault_suite("upstream_replicas", 2, || in_folder("sqlite")),
        fault_suite("upstream_replicated_relays", 2, behind_a_relay).without_prefix(),
    ])
}
