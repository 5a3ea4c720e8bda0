//! What rankstore's server and client decide, without I/O, a runtime or a clock.
//!
//! | Part | Job |
//! |---|---|
//! | [`Command`], [`Reply`], [`Refused`] | What a client asks, and what it is told, in either protocol |
//! | [`Table`], [`Waits`] | Keys, queues and leases, and the commands that wait for them. `hash://` runs on them too. |
//! | [`c10d`], [`native`], [`Hello`] | The codecs of PyTorch's protocol and of our own, for both ends |
//! | [`handshake`] | How a token is proved, for both ends |
//! | [`server`] | Connections, sessions, receipts and limits, above a [`Backend`](server::Backend) |
//!
//! Bytes and the time go in. Bytes, wake-ups and the next deadline come out.
//!
//! This crate is public so that `store-hash` and `store-tcp` can share it. It may change in any release.

pub mod c10d;
mod caller;
mod command;
mod counter;
mod fields;
pub mod handshake;
mod hello;
mod limits;
mod name;
pub mod names;
pub mod native;
mod refusal;
mod reply;
pub mod server;
mod table;
pub mod waits;

pub use caller::{Caller, PeerId, SessionId, SessionKey};
pub use command::{Command, LeaseCommand, LeaseDigest, List, Page, WireCommand};
pub use counter::parse_counter;
pub use fields::{Fields, SIZE_LEN};
pub use hello::{Dialect, HELLO_KEY, Hello, OpcodeSet};
pub use limits::WireLimits;
pub use refusal::{RefusalKind, Refused};
pub use reply::{ListedLease, Reply, Values};
pub use table::{Budget, ENTRY_OVERHEAD, Lookup, Rules, Table, token_floor};
pub use waits::Waits;

/// Gives both protocols' reply readers any bytes. It panics if one misbehaves.
#[cfg(any(test, fuzzing))]
pub fn check_replies(input: &[u8]) {
    c10d::check_replies(input);
    native::check_replies(input);
}
