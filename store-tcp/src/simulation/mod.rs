//! The real client and server, on a simulated network and clock. A seed decides everything, so
//! `RANKSTORE_TEST_SEED=N cargo test -p store-tcp --lib simulation` repeats a failure.

mod network;
mod scenarios;

pub(crate) use network::connect;
