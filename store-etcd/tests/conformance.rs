//! The suite on a cluster of three, each member behind a proxy.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use conformance_tests::{Faults, Fixture, Limit, Suite, unique_name};
use futures_util::future::{join_all, select_all};
use store_core::{Result, async_trait};
use test_support::{ALL_CAPABILITIES, EtcdCluster, Peer, Proxy};

struct Proxies {
    program: PathBuf,
    proxies: Vec<Proxy>,
    replacement: Mutex<Option<EtcdCluster>>,
}

#[async_trait]
impl Faults for Proxies {
    async fn cut_connections(&self) -> Result<()> {
        join_all(self.proxies.iter().map(Proxy::cut)).await;
        Ok(())
    }

    async fn stall(&self) -> Result<()> {
        self.proxies
            .iter()
            .for_each(|proxy| proxy.set_stalled(true));
        Ok(())
    }

    async fn resume(&self) -> Result<()> {
        self.proxies
            .iter()
            .for_each(|proxy| proxy.set_stalled(false));
        Ok(())
    }

    async fn restart_empty(&self) -> Result<()> {
        let cluster = tokio::task::block_in_place(|| EtcdCluster::start(&self.program, 3, &[]));
        for (proxy, member) in self.proxies.iter().zip(&cluster.members) {
            proxy.redirect(member.address());
        }
        *self.replacement.lock().unwrap() = Some(cluster);
        self.cut_connections().await
    }

    async fn cut_replies_after(&self, len: usize) -> Result<()> {
        let cuts = self.proxies.iter();
        select_all(cuts.map(|proxy| Box::pin(proxy.cut_replies_after(len)))).await;
        Ok(())
    }

    async fn silence_connections(&self) -> Result<()> {
        self.proxies.iter().for_each(Proxy::silence);
        Ok(())
    }
}

fn suite(program: PathBuf) -> Suite {
    let shared = Arc::new(OnceLock::new());
    let suite = Suite::new("etcd", move || {
        let (program, shared) = (program.clone(), Arc::clone(&shared));
        async move {
            let cluster = shared.get_or_init(|| EtcdCluster::start(&program, 3, &[]));
            let proxies = join_all(cluster.members.iter().map(|m| Proxy::start(m.address()))).await;
            let hosts = Vec::from_iter(proxies.iter().map(|proxy| proxy.address().to_string()));
            let registry = test_support::registry(&[store_etcd::register]);
            let url = format!("etcd://{}?namespace={}", hosts.join(","), unique_name());
            Ok(Fixture::from_url(registry, &url)?.with_faults(Proxies {
                program,
                proxies,
                replacement: Mutex::default(),
            }))
        }
    });
    suite
        .networked()
        .without_limits(&[Limit::KeysPerCall])
        .expecting(&ALL_CAPABILITIES)
}

fn main() -> std::process::ExitCode {
    conformance_tests::main([Peer::Etcd.suite(suite)])
}
