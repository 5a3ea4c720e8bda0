use std::io;

use store_core::{Bytes, Error};

/// Calls are gathered into one write until it is this long.
pub(super) const WRITE_LEN: usize = 64 << 10;
/// Memory is set aside for this much of a value on the server's word. The rest grows as it arrives.
pub(super) const TRUSTED_LEN: usize = 2 << 20;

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

/// Moves as much of `input` to `value` as that lacks of `len`.
pub(super) fn fill(value: &mut Vec<u8>, len: usize, input: &mut &[u8]) {
    let missing = len - value.len();
    let (piece, rest) = input.split_at(missing.min(input.len()));
    if value.capacity() < value.len() + piece.len() {
        let step = TRUSTED_LEN.max(value.len()).max(piece.len());
        value.reserve_exact(step.min(missing));
    }
    value.extend_from_slice(piece);
    *input = rest;
}
