//! What a backend needs whose store is across a network.

mod backoff;
mod batches;
mod cached;
mod nonce;
mod reconnection;
mod tls;

pub use backoff::Backoff;
pub use batches::{batches, written_in_parts};
pub use cached::Cached;
pub use nonce::{nonce, unique_number};
pub use reconnection::{Reconnection, outage};
pub use tls::{TlsFiles, TlsPems};
