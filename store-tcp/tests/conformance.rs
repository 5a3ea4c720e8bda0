//! The suite on our client, with our server and with each of PyTorch's.

use std::net::SocketAddr;

use conformance_tests::{Deviation, Fixture, Suite};
use store_tcp::{Server, ServerBuilder};
use test_support::{ALL_CAPABILITIES, Certificates, Peer, ProxiedServer, Torch, TorchServers};

fn suite<S: Send + 'static>(
    name: &str,
    options: String,
    start: impl Fn() -> (S, SocketAddr) + Clone + Send + Sync + 'static,
) -> Suite {
    let fresh_store = move || {
        let starting = ProxiedServer::start(start.clone());
        let options = options.clone();
        async move {
            let server = starting.await;
            let registry = test_support::registry(&[store_tcp::register]);
            let fixture =
                Fixture::from_url(registry, &format!("tcp://{}?{options}", server.address()))?;
            Ok(fixture.with_faults(server))
        }
    };
    Suite::new(name, fresh_store)
        .networked()
        .deviating(Deviation::LenientIntegers)
        .deviating(Deviation::WrappingAdd)
}

fn pytorch_suite(name: &str, peer: Peer, uses_libuv: bool) -> Suite {
    peer.suite(|python| {
        let servers = TorchServers::new(Torch(python), uses_libuv);
        suite(name, String::new(), move || servers.start())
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
    let of_2_3 = ["KeyCounting", "KeyDeletion", "Appending"];
    conformance_tests::main([
        suite("our_server", String::new(), our_server).expecting(&ALL_CAPABILITIES),
        suite("our_server_with_tls", certificates.options(), with_tls).expecting(&ALL_CAPABILITIES),
        pytorch_suite("pytorch", Peer::Torch, true).expecting(&ALL_CAPABILITIES),
        pytorch_suite("pytorch_2_3_libuv", Peer::OldTorch, true).expecting(&of_2_3),
        pytorch_suite("pytorch_2_3_legacy", Peer::OldTorch, false).expecting(&of_2_3),
    ])
}
