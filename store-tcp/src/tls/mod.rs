//! Mutual TLS as PyTorch does it: both sides must chain to the authority, and names are not checked.

mod choice;
mod config;
mod errors;
mod verifier;

pub(crate) use choice::TlsChoice;
pub(crate) use config::Tls;
pub(crate) use errors::explain;
