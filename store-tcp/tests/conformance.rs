//! The suite on our client, with our server in both protocols and with each of PyTorch's.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use conformance_tests::{Deviation, Fixture, Handles, Limit, ProxiedServer, Suite};
use store_core::{ErrorKind, PrefixStore, Result, Store, StoreExt};
use store_tcp::{Barrier, Server, ServerBuilder};
use test_support::{ALL_CAPABILITIES, Certificates, Peer, Torch, TorchServers};

fn suite<S: Send + 'static>(
    name: &str,
    options: String,
    start: impl Fn() -> (S, SocketAddr) + Clone + Send + Sync + 'static,
) -> Suite {
    let fresh_store = move || {
        let start = start.clone();
        let starting = ProxiedServer::start(move || Ok(start()));
        let options = options.clone();
        async move {
            let server = starting.await?;
            let registry = test_support::registry(&[store_tcp::register]);
            let fixture =
                Fixture::from_url(registry, &format!("tcp://{}?{options}", server.address()))?;
            Ok(fixture.with_faults(server))
        }
    };
    Suite::new(name, fresh_store)
        .networked()
        .without_limits(&[Limit::KeysPerCall])
        .deviating(Deviation::LenientIntegers)
        .deviating(Deviation::WrappingAdd)
        .with_extension_case::<dyn Barrier, _, _>(
            "it_releases_at_the_count",
            "all wait until the last has arrived",
            releases_at_the_count,
        )
        .with_extension_case::<dyn Barrier, _, _>(
            "it_meets_only_its_own_prefix",
            "a barrier's key is within the handle's prefix",
            meets_only_its_own_prefix,
        )
        .with_extension_case::<dyn Barrier, _, _>(
            "it_fails_once_closed",
            "pending and later calls fail as closed",
            fails_once_closed,
        )
}

async fn arrive(store: &dyn Store, world_size: u32) -> Result<()> {
    let barrier = store.extension::<dyn Barrier>()?;
    barrier.barrier("step", world_size, Duration::MAX).await
}

/// An arrival that the server has counted, and that waits for another.
async fn arrive_first(store: &dyn Store) -> Result<impl Future<Output = Result<()>>> {
    let mut arriving = Box::pin(arrive(store, 2));
    tokio::select! {
        ended = &mut arriving => panic!("one of two arrived, and got {ended:?}"),
        counted = async {
            while store.try_get("step").await?.is_none() {}
            Result::Ok(())
        } => counted?,
    }
    Ok(arriving)
}

async fn releases_at_the_count(handles: Handles) -> Result<()> {
    let (first, last) = (handles.open().await?, handles.open().await?);
    let waiting = arrive_first(&*first).await?;
    tokio::try_join!(waiting, arrive(&*last, 2))?;
    assert_eq!(first.get("step").await?, "2");
    Ok(())
}

async fn meets_only_its_own_prefix(handles: Handles) -> Result<()> {
    let store = handles.open().await?;
    let [left, right] = ["left", "right"].map(|name| PrefixStore::new(name, Arc::clone(&store)));
    let (on_the_left, on_the_right) = (arrive_first(&left).await?, arrive_first(&right).await?);
    tokio::try_join!(on_the_left, arrive(&left, 2))?;
    assert_eq!(
        store.multi_get(&["left/step", "right/step"]).await?,
        ["2", "1"]
    );
    assert_eq!(store.try_get("step").await?, None);
    tokio::try_join!(on_the_right, arrive(&right, 2)).map(drop)
}

async fn fails_once_closed(handles: Handles) -> Result<()> {
    let store = handles.open().await?;
    let job = PrefixStore::new("job", Arc::clone(&store));
    // The wrapper comes first, and leaves the handle beneath it working.
    for handle in [&job as &dyn Store, &*store] {
        let earlier = handle.extension::<dyn Barrier>()?;
        let waiting = arrive_first(handle).await?;
        handle.close().await?;
        let later = earlier.barrier("later", 1, Duration::MAX).await;
        for outcome in [waiting.await, later] {
            assert_eq!(
                outcome.map_err(|error| error.kind()),
                Err(ErrorKind::Closed)
            );
        }
    }
    let peer = handles.open().await?;
    assert_eq!(peer.try_get("job/later").await?, None);
    assert_eq!(peer.try_get("later").await?, None);
    Ok(())
}

fn over_c10d(suite: Suite) -> Suite {
    suite.deviating(Deviation::PrefixDeletionKeepsQueues)
}

fn pytorch_suite(name: &str, peer: Peer, uses_libuv: bool) -> Suite {
    peer.suite(|python| {
        let servers = TorchServers::new(Torch(python), uses_libuv);
        over_c10d(suite(name, String::new(), move || servers.start()))
    })
}

fn main() -> std::process::ExitCode {
    fn start(builder: ServerBuilder) -> (Server, SocketAddr) {
        let server = builder.bind("127.0.0.1:0").unwrap();
        let address = server.local_addr();
        (server, address)
    }
    let certificates = Certificates::generate();
    let secure = Server::builder().tls(&certificates.ca, &certificates.cert, &certificates.key);
    let (our_server, with_tls) = (|| start(Server::builder()), move || start(secure.clone()));
    let secured = |protocol| format!("protocol={protocol}&{}", certificates.options());
    let of_2_3 = ["KeyCounting", "KeyDeletion", "Appending"];
    let all = [&ALL_CAPABILITIES[..], &["Barrier"]].concat();
    let of_c10d = Vec::from_iter(all.iter().copied().filter(|name| *name != "Leasing"));
    // Each suite without a prefix is a variant of the one before it.
    conformance_tests::main([
        suite("native", "protocol=native".into(), our_server).expecting(&all),
        suite("native_with_tls", secured("native"), with_tls.clone())
            .without_prefix()
            .expecting(&all),
        over_c10d(suite("c10d", "protocol=c10d".into(), our_server)).expecting(&of_c10d),
        over_c10d(suite("c10d_with_tls", secured("c10d"), with_tls))
            .without_prefix()
            .expecting(&of_c10d),
        pytorch_suite("pytorch", Peer::Torch, true).expecting(&of_c10d),
        pytorch_suite("pytorch_2_3_libuv", Peer::OldTorch, true).expecting(&of_2_3),
        pytorch_suite("pytorch_2_3_legacy", Peer::OldTorch, false)
            .without_prefix()
            .without_limits(&[Limit::KeyLen, Limit::ValueLen])
            .expecting(&of_2_3),
    ])
}
