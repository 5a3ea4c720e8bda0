//! What a backend needs whose store is across a network.

mod batches;
mod blocking;
mod cached;
mod nonce;
mod reconnection;
mod tls;
mod watchdog;

pub use batches::{batches, written_in_parts};
pub use blocking::off_runtime;
pub use cached::Cached;
pub use nonce::{nonce, unique_number};
pub use reconnection::{Reconnection, outage};
pub use tls::{TlsFiles, TlsPems};
pub use watchdog::{Silent, watchdog};
