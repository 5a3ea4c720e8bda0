//! The server's thread and sockets, around the [`Service`](store_proto::server::Service) that decides.
//! Beneath that lies a table in this process, or an [`upstream`].

mod admin;
mod builder;
mod directory;
mod drops;
mod handle;
mod linger;
mod net;
mod sendfile;
mod settings;
mod state;
mod status;
mod tenant;
mod tenants;
mod upstream;

pub use builder::ServerBuilder;
pub use handle::Server;
pub(crate) use linger::Linger;
pub(crate) use net::listen;
pub use tenants::Tenants;
#[cfg(test)]
pub(crate) use {net::ConnectionTask, tenant::Tenant};
