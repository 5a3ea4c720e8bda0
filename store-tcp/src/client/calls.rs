use std::io;

use store_core::{Bytes, Error};

/// Calls are gathered into one write until it is this long.
pub(super) const WRITE_LEN: usize = 64 << 10;

/// A handle's unanswered calls, in one protocol. It does no I/O, and reads no clock.
pub(super) trait Calls: Default + Send + 'static {
    /// What follows goes on a new connection.
    fn connected(&mut self) {}

    fn disconnected(&mut self, cause: io::Error);

    /// The next bytes to write, if there are any.
    fn gather(&mut self) -> Bytes;

    /// Takes bytes from the server, and says whether they answered a call.
    fn receive(&mut self, input: &[u8]) -> io::Result<bool>;

    /// Whether a request has left that the server answers without waiting for others.
    fn is_owed_reply(&self) -> bool;

    /// Whether part of a long reply has come.
    fn is_within_value(&self) -> bool;

    /// Whether a call has yet to leave on this connection, or on the next if there is none.
    fn has_queued(&self) -> bool;

    /// There is no connection, and none is to be had.
    fn fail_queued(&mut self, error: &Error);

    fn second_passed(&mut self) {}
}
