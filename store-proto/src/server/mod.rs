//! A server without its sockets.
//!
//! The owner makes one [`Service`] above a [`Backend`], and a [`Connection`] for each socket. It gives a
//! connection the bytes that arrive, and writes what that has to send. When the waker that it gave a
//! connection is woken, that has news. When the time from [`Service::tick`] has come, it calls that again.
//!
//! ```text
//! Connection   decodes requests and encodes replies, in the protocol that the client has chosen
//!     |
//! Service      sessions, receipts, the table of waits, the commands in flight, and the limit on memory
//!     |
//! Backend      Local answers from a Table, at once. An upstream answers later, through Service::complete.
//! ```

mod backend;
mod buffers;
mod c10d;
mod connection;
mod dropped;
mod exchange;
mod in_flight;
mod local;
mod native;
mod output;
mod peers;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod receipts;
mod sendfile;
mod service;
mod sessions;

pub use backend::{Backend, Call, Execution, Origin, Progress, Step};
pub use connection::Connection;
pub use dropped::Dropped;
pub use local::Local;
pub use output::{SHARE_FROM, Unsent};
pub use peers::ClientCounts;
pub use sendfile::CopyToFile;
pub use service::{Figures, Service};
pub use sessions::{Client, Sessions};
