//! What is particular to the TCP backend. The contract itself is in `conformance.rs`.

mod client;
mod gated;
mod hosting;
mod leases;
mod limits;
mod native;
mod neighbours;
mod raw;
mod replicas;
mod server;
mod tenants;
mod tls;
mod tokens;
mod upstream;
mod upstream_memory;
mod vectors;

use std::sync::Arc;

use store_core::{Result, Store};
use store_tcp::Server;

fn server() -> Server {
    Server::builder().bind("127.0.0.1:0").unwrap()
}

async fn try_open(url: impl AsRef<str>) -> Result<Arc<dyn Store>> {
    let registry = test_support::registry(&[store_tcp::register]);
    registry.open(url.as_ref()).await
}

async fn open(url: impl AsRef<str>) -> Arc<dyn Store> {
    try_open(url).await.unwrap()
}
