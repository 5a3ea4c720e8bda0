//! The kit for writing a backend: the rules of the contract that are the same everywhere. The built-in
//! backends are made from it too.
//!
//! | For | Use |
//! |---|---|
//! | A whole store, from a service's plain operations | [`Driver`], [`QueueSource`], [`LeaseSource`], [`Driven`] |
//! | A [`Store`](crate::Store) written by hand | [`Lifecycle`], [`read_when_present`] |
//! | Waiting | [`Wakeups`], [`until_present`], [`Deadline`] |
//! | A store across a network | [`Reconnection`], [`outage`], [`Cached`], [`TlsFiles`], [`batches`] |
//! | A capability of your own | [`ExtensionRequest`], [`Scope`] |

pub use crate::capability::{Extension, ExtensionRequest, Scope};
pub use crate::error::bad_url;
pub use crate::handle::{
    Deadline, Driven, Driver, Effect, Lifecycle, add_to_counter, compare_matches, not_an_integer,
    read_when_present,
};
pub use crate::lease::{LeaseClaim, LeaseSource};
pub use crate::remote::{
    Backoff, Cached, Reconnection, TlsFiles, TlsPems, batches, nonce, outage, written_in_parts,
};
pub use crate::waiting::{Listener, QueueSource, Wake, Wakeups, until_present};
