//! The suite on our client, with our server and with each of PyTorch's.

use std::net::SocketAddr;

use conformance_tests::{Deviation, Fixture, Suite};
use store_tcp::Server;
use test_support::{ALL_CAPABILITIES, Peer, ProxiedServer, Torch, TorchServers};

fn suite<S: Send + 'static>(
    name: &str,
    start: impl Fn() -> (S, SocketAddr) + Clone + Send + Sync + 'static,
) -> Suite {
    let fresh_store = move || {
        let starting = ProxiedServer::start(start.clone());
        async {
            let server = starting.await;
            let mut registry = store_core::Registry::new();
            store_tcp::register(&mut registry);
            let fixture = Fixture::from_url(registry, &format!("tcp://{}", server.address()))?;
            Ok(fixture.with_faults(server))
        }
    };
    Suite::new(name, fresh_store)
        .networked()
        .deviating(Deviation::LenientIntegers)
        .deviating(Deviation::WrappingAdd)
}

fn pytorch_suite(name: &str, peer: Peer, uses_libuv: bool) -> Suite {
    let python = peer.locate();
    let servers = TorchServers::new(Torch(python.clone().unwrap_or_default()), uses_libuv);
    let suite = suite(name, move || servers.start());
    match python {
        Ok(_) => suite,
        Err(reason) => suite.skipped(&reason),
    }
}

fn main() -> std::process::ExitCode {
    let our_server = || {
        let server = Server::builder().bind("127.0.0.1:0").unwrap();
        let address = server.local_addr();
        (server, address)
    };
    let of_2_3 = ["KeyCounting", "KeyDeletion", "Appending"];
    conformance_tests::main([
        suite("our_server", our_server).expecting(&ALL_CAPABILITIES),
        pytorch_suite("pytorch", Peer::Torch, true).expecting(&ALL_CAPABILITIES),
        pytorch_suite("pytorch_2_3_libuv", Peer::OldTorch, true).expecting(&of_2_3),
        pytorch_suite("pytorch_2_3_legacy", Peer::OldTorch, false).expecting(&of_2_3),
    ])
}
