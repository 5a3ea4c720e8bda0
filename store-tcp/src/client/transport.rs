//! Moves bytes between a socket and a handle's calls. Nothing here awaits, so any task can do it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Buf;
use store_core::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use super::blocking::take_leave_to_block;
use super::calls::Calls;
use super::socket::Socket;
use crate::scratch::with_scratch;

/// Bounds the time for which one task holds the calls.
const STEPS_PER_TURN: usize = 16;
/// How long a connection may owe a reply, and send nothing, before it is in doubt.
const SILENCE: Duration = Duration::from_secs(3);
/// Requests get further time to arrive, at this many bytes a second.
const SLOWEST_UPLOAD: u64 = 128 << 10;

pub(super) struct Transport {
    socket: Socket,
    outgoing: Bytes,
    silence: Silence,
    pub(super) was_answered: bool,
}

/// What has happened since the server last sent a byte.
#[derive(Default)]
struct Silence {
    /// When a reply was first seen to be owed. Calls do not read the clock for it.
    noticed: Option<Instant>,
    bytes_sent: u64,
}

impl Transport {
    pub(super) fn new(socket: Socket) -> Self {
        Self {
            socket,
            outgoing: Bytes::new(),
            silence: Silence::default(),
            was_answered: false,
        }
    }

    /// Since when a reply has been owed, if that is too long. The time counts from the first call of
    /// this that finds one owed.
    pub(super) fn silent_since(&mut self, calls: &impl Calls) -> Option<std::time::Instant> {
        if !calls.is_owed_reply() {
            return None;
        }
        let upload = Duration::from_secs(self.silence.bytes_sent / SLOWEST_UPLOAD);
        let noticed = self.silence.noticed.get_or_insert_with(Instant::now);
        (noticed.elapsed() > SILENCE + upload).then(|| noticed.into_std())
    }

    /// Reads and writes what it can. `cx` is woken when there is more to do.
    ///
    /// If the caller `is_eager` for a reply, this asks the system even before the runtime has heard of one.
    pub(super) fn advance(
        &mut self,
        calls: &mut impl Calls,
        cx: &mut Context<'_>,
        is_eager: bool,
    ) -> io::Result<()> {
        // Reading comes first, and while idle too, so a lost connection is replaced before a write is risked.
        take_turn(cx, |cx| self.poll_read(calls, cx, is_eager))?;
        take_turn(cx, |cx| self.poll_write(calls, cx))?;
        if is_eager && calls.is_owed_reply() && self.outgoing.is_empty() && take_leave_to_block() {
            with_scratch(|scratch| match self.socket.read_blocking(scratch)? {
                Poll::Ready(len) => self.receive(calls, &scratch[..len]),
                Poll::Pending => Ok(()),
            })?;
            // A reply may have let more requests go.
            take_turn(cx, |cx| self.poll_write(calls, cx))?;
        }
        Ok(())
    }

    fn poll_read(
        &mut self,
        calls: &mut impl Calls,
        cx: &mut Context<'_>,
        is_eager: bool,
    ) -> Poll<io::Result<()>> {
        // Reading makes room for more of a long value, which is best taken while its start is warm.
        let is_eager = calls.is_within_value() || (is_eager && calls.is_owed_reply());
        with_scratch(|scratch| {
            let mut buffer = ReadBuf::new(scratch);
            let len = match Pin::new(&mut self.socket).poll_read(cx, &mut buffer)? {
                Poll::Ready(()) => buffer.filled().len(),
                Poll::Pending if is_eager => ready!(self.socket.read_now(scratch))?,
                Poll::Pending => return Poll::Pending,
            };
            Poll::Ready(self.receive(calls, &scratch[..len]))
        })
    }

    /// Takes what one read has given.
    fn receive(&mut self, calls: &mut impl Calls, bytes: &[u8]) -> io::Result<()> {
        if bytes.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.silence = Silence::default();
        self.was_answered |= calls.receive(bytes)?;
        Ok(())
    }

    /// The result is also pending when there is nothing to write.
    fn poll_write(&mut self, calls: &mut impl Calls, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.outgoing.is_empty() {
            self.outgoing = calls.gather();
        }
        let socket = Pin::new(&mut self.socket);
        if self.outgoing.is_empty() {
            // TLS buffers what it has taken.
            ready!(socket.poll_flush(cx))?;
            return Poll::Pending;
        }
        match ready!(socket.poll_write(cx, &self.outgoing))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            len => {
                self.outgoing.advance(len);
                self.silence.bytes_sent += len as u64;
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// Repeats `step` until it is pending, or has had its turn.
fn take_turn(
    cx: &mut Context<'_>,
    mut step: impl FnMut(&mut Context<'_>) -> Poll<io::Result<()>>,
) -> io::Result<()> {
    for _ in 0..STEPS_PER_TURN {
        if step(cx)?.is_pending() {
            return Ok(());
        }
    }
    cx.waker().wake_by_ref();
    Ok(())
}
