//! Sockets: accepting them, and moving their bytes.

mod accept;
mod admission;
mod connection;
mod listener;
mod tls_handshake;
mod token_handshake;
mod unproved;

pub(super) use accept::accept_all;
#[cfg(test)]
pub(crate) use connection::ConnectionTask;
pub(crate) use listener::listen;
pub(super) use unproved::Unproved;
