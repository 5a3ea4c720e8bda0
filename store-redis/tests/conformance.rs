//! The suite on each shape of Redis.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use conformance_tests::{Fixture, Hook, Limit, ProxiedServer, Suite};
use test_support::{ALL_CAPABILITIES, Peer, RedisService};

/// Services take seconds to form, so a case that is over leaves its own to the next.
type Idle = Arc<Mutex<Vec<Arc<RedisService>>>>;

struct Loan(Arc<RedisService>, Idle);

impl Drop for Loan {
    fn drop(&mut self) {
        self.1.lock().unwrap().push(Arc::clone(&self.0));
    }
}

fn on_redis(suite: Suite) -> Suite {
    suite
        .networked()
        .without_limits(&[Limit::KeysPerCall])
        .expecting(&ALL_CAPABILITIES)
}

fn suite(name: &str, start: fn(&Path) -> RedisService, program: PathBuf) -> Suite {
    let idle = Idle::default();
    let suite = Suite::new(name, move || {
        let reused = idle.lock().unwrap().pop();
        let service = reused.unwrap_or_else(|| Arc::new(start(&program)));
        for master in &service.masters {
            master.until("FLUSHALL", "OK");
        }
        let registry = test_support::registry(&[store_redis::register]);
        let fixture = Fixture::from_url(registry, &service.url).map(|fixture| {
            let fixture = fixture.with_faults(service.faults());
            fixture.holding(Loan(service, Arc::clone(&idle)))
        });
        std::future::ready(fixture)
    });
    on_redis(suite).without_hooks(&[Hook::CutReplies, Hook::SilenceConnections])
}

/// Behind a proxy, which can cut a reply short. Sentinel and Cluster would steer clients round it.
fn proxied_suite(program: PathBuf) -> Suite {
    let start = move || {
        let service = RedisService::single(&program);
        let address = service.masters[0].daemon.address();
        Ok((service, address))
    };
    let suite = Suite::new("single", move || {
        let starting = ProxiedServer::start(start.clone());
        async move {
            let server = starting.await?;
            let registry = test_support::registry(&[store_redis::register]);
            let url = format!("redis://{}", server.address());
            Ok(Fixture::from_url(registry, &url)?.with_faults(server))
        }
    });
    on_redis(suite)
}

fn main() -> std::process::ExitCode {
    let suite = |name, start| Peer::Redis.suite(|program| suite(name, start, program));
    conformance_tests::main([
        Peer::Redis.suite(proxied_suite),
        suite("tls", RedisService::with_tls),
        suite("sentinel", |program| {
            RedisService::with_sentinels(program, 60_000)
        }),
        suite("cluster", |program| RedisService::cluster(program, false)),
    ])
}
