//! The server. [`net`] moves bytes, a [`frontend`] turns them into commands and replies into bytes, and
//! the [`service`] answers commands, itself or from an [`upstream`].

mod admin;
mod builder;
mod drops;
mod frontend;
mod handle;
mod linger;
mod net;
mod output;
mod service;
mod settings;
mod shared;
mod upstream;

pub use builder::ServerBuilder;
#[cfg(fuzzing)]
pub use frontend::properties::check as check_frames;
pub use handle::Server;
pub(crate) use linger::Linger;
pub(crate) use net::listen;
#[cfg(test)]
pub(crate) use {net::Connection, settings::Settings, shared::Shared};
