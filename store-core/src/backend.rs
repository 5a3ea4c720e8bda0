//! The kit for writing a backend: the rules of the contract that are the same everywhere. The built-in
//! backends are made from it too.
//!
//! | For | Use |
//! |---|---|
//! | A whole store, from a service's plain operations | [`Driver`], [`Driven`], [`AsDriven`] |
//! | Its capabilities | [`AppendSource`], [`DeleteSource`], [`CountSource`], [`ListSource`], [`PrefixDeleteSource`], [`QueueSource`], [`LeaseSource`] |
//! | A [`Store`](crate::Store) written by hand | [`Lifecycle`], [`read_when_present`] |
//! | Waiting | [`Wakeups`], [`until_present`], [`Deadline`] |
//! | A store across a network | [`Reconnection`], [`outage`], [`Cached`], [`watchdog`], [`TlsFiles`], [`batches`] |
//! | A capability of your own | [`ExtensionRequest`], [`Scope`] |

pub use crate::call::fence::Fence;
pub use crate::call::{Backoff, Deadline, Effect, Lifecycle};
pub use crate::capability::{Extension, ExtensionRequest, Scope};
pub use crate::driven::{
    AppendSource, AsDriven, CountSource, DeleteSource, Driven, Driver, ListSource,
    PrefixDeleteSource,
};
pub use crate::error::bad_url;
pub use crate::ext::borrowed;
pub use crate::lease::{LeaseClaim, LeaseSource};
pub use crate::reading::read_when_present;
pub use crate::remote::{
    Cached, Reconnection, Silent, TlsFiles, TlsPems, batches, nonce, off_runtime, outage,
    unique_number, watchdog, written_in_parts,
};
pub use crate::values::{add_to_counter, compare_matches, not_an_integer};
pub use crate::waiting::{Listener, QueueSource, Wake, Wakeups, until_present};
