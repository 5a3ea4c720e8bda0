//! The `tcp://` and `env://` backends: both ends of PyTorch's TCPStore protocol, and of our own.
//!
//! [`Server`] serves stock PyTorch clients as well as ours. [`TcpStore`] is a handle on either that
//! server or PyTorch's, and can host a server itself.
//!
//! ```
//! use store_core::{Registry, StoreExt};
//!
//! # #[tokio::main] async fn main() -> store_core::Result<()> {
//! let server = store_tcp::Server::builder().bind("127.0.0.1:0")?;
//!
//! let mut registry = Registry::new();
//! store_tcp::register(&mut registry);
//! let store = registry.open(&server.url()).await?;
//! store.set("greeting", b"hello").await?;
//! assert_eq!(store.get("greeting").await?, "hello");
//! # Ok(()) }
//! ```

mod client;
mod env;
mod host;
#[doc(hidden)]
pub mod http;
#[doc(hidden)]
pub mod keepalive;
mod open;
mod scratch;
mod server;
mod shared_waits;
#[cfg(test)]
mod simulation;
mod socket_hook;
#[doc(hidden)]
pub mod status;
#[doc(hidden)]
pub mod stock;
mod store;
mod tls;
mod token;

pub use client::Barrier;
pub use server::{Server, ServerBuilder, Tenants};
pub use store::TcpStore;
// What rankstore's own crates share.
#[doc(hidden)]
pub use {
    client::{admit_this_machine, with_one_blocking_read},
    env::{label_as_rank, lacks_rank, with_rank},
    socket_hook::watch_sockets,
};

/// Adds the `tcp` and `env` schemes.
pub fn register(registry: &mut store_core::Registry) {
    registry.register("tcp", open::open);
    registry.register_alias("env", |url| {
        env::resolve(&url, |name| std::env::var(name).ok())
    });
}
