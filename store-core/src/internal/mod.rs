//! What rankstore's own crates share. It is no part of the API, and changes in any release.

mod batches;
mod departure;
mod nonce;
mod reconnection;
mod redial;
mod runtime;
mod takers;
mod tls;

pub use batches::{batches, written_in_parts};
pub use departure::Departure;
pub use nonce::{nonce, unique_number};
pub use reconnection::{Reconnection, outage, reconnect_window};
pub use redial::Redial;
pub use runtime::{OwnedRuntime, off_runtime};
pub use takers::Takers;
pub use tls::{TlsFiles, TlsPems};

pub use crate::ext::borrowed;
pub use crate::info::size_limits;
pub use crate::url::{bad_url, endpoint};
