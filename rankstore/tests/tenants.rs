//! The suite on one tenant, while another has filled its quota and goes on trying to write.

use std::sync::Arc;
use std::time::Duration;

use conformance_tests::{Deviation, Fixture, Hook, Limit, ProxiedServer, Suite, unique_name};
use rankstore::{ErrorKind, Result, Server, ServerBuilder, Store, Tenants};
use test_support::ALL_CAPABILITIES;
use tokio::task::JoinSet;

fn start(builder: ServerBuilder) -> Server {
    let mut tenants = Tenants::default();
    tenants
        .add("tested", "tested-tested-tested", Some(1 << 30))
        .unwrap();
    tenants
        .add("busy", "busy-busy-busy-busy", Some(128 << 10))
        .unwrap();
    builder.tenants(tenants).bind("127.0.0.1:0").unwrap()
}

async fn write(busy: &Arc<dyn Store>, number: u32) -> Result<()> {
    busy.set(&number.to_string(), &[7; 8 << 10]).await
}

/// The fixture keeps the neighbour writing.
async fn beside_a_full_tenant(address: impl std::fmt::Display) -> Result<Fixture> {
    let busy = rankstore::open(&format!("tcp://:busy-busy-busy-busy@{address}")).await?;
    let mut numbers = 0..100;
    while write(&busy, numbers.next().expect("the quota holds"))
        .await
        .is_ok()
    {}
    assert_eq!(write(&busy, 100).await.unwrap_err().kind(), ErrorKind::Io);
    let mut writing = JoinSet::<()>::new();
    writing.spawn(async move {
        loop {
            let _ = write(&busy, 100).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    });
    let url = format!("tcp://:tested-tested-tested@{address}");
    Ok(Fixture::from_url(rankstore::registry(), &url)?.holding(writing))
}

fn of_a_server(suite: Suite) -> Suite {
    suite
        .deviating(Deviation::LenientIntegers)
        .deviating(Deviation::WrappingAdd)
        .without_limits(&[Limit::KeysPerCall])
        // A prefix would hide the neighbour's keys, if any came through.
        .without_prefix()
}

fn in_memory() -> Suite {
    let fresh_store = || async {
        let server = ProxiedServer::start(|| {
            let server = start(Server::builder());
            let address = server.local_addr();
            Ok((server, address))
        });
        let server = server.await?;
        Ok((beside_a_full_tenant(server.address()).await?).with_faults(server))
    };
    of_a_server(Suite::new("tenant", fresh_store).networked()).expecting(&ALL_CAPABILITIES)
}

fn in_an_upstream() -> Suite {
    let fresh_store = || async {
        let upstream = format!("hash://{}", unique_name()).parse()?;
        let server = start(Server::builder().upstream(rankstore::registry(), upstream));
        Ok((beside_a_full_tenant(server.local_addr()).await?).holding(server))
    };
    let capabilities = ALL_CAPABILITIES
        .into_iter()
        .filter(|name| *name != "Leasing");
    of_a_server(Suite::new("tenant_with_upstream", fresh_store))
        .without_hooks(Hook::ALL)
        .expecting(&Vec::from_iter(capabilities))
}

fn main() -> std::process::ExitCode {
    conformance_tests::main([in_memory(), in_an_upstream()])
}
