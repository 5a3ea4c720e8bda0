//! The calls on the shared connection, and the bytes that they are waiting for. Nothing here awaits, so
//! any task can move it on.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use store_core::{Error, ErrorKind, Result};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::batch::Batch;
use super::handshake::name_hang_up;
use super::replies::{Replies, ReplyReader};
use super::socket::Socket;
use crate::scratch::with_scratch;

/// Calls are gathered into one write until it is this long.
const WRITE_LEN: usize = 64 << 10;
/// Bounds the time for which one task holds the line.
const STEPS_PER_TURN: usize = 16;

pub(super) struct Call {
    pub(super) batch: Batch,
    pub(super) reply: oneshot::Sender<Result<Replies>>,
    /// Its place among those that are not sent yet.
    pub(super) place: Option<OwnedSemaphorePermit>,
}

/// What lasts as long as one connection.
struct Link {
    socket: Socket,
    outgoing: Vec<u8>,
    sent: usize,
    /// Sent and not yet answered, oldest first.
    in_flight: VecDeque<Call>,
    reader: ReplyReader,
}

#[derive(Default)]
pub(super) struct Line {
    link: Option<Link>,
    pub(super) queued: VecDeque<Call>,
    /// Whether any call has been answered since the last [`connect`](Self::connect).
    pub(super) was_answered: bool,
}

impl Line {
    pub(super) fn connect(&mut self, socket: Socket) {
        self.was_answered = false;
        self.link = Some(Link {
            socket,
            outgoing: Vec::new(),
            sent: 0,
            in_flight: VecDeque::new(),
            reader: ReplyReader::default(),
        });
    }

    pub(super) fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queued.is_empty()
            && self
                .link
                .as_ref()
                .is_some_and(|link| link.in_flight.is_empty())
    }

    /// Reads and writes what it can. `cx` is woken when there is more to do, or the connection is lost.
    ///
    /// If it `is_eager` for a reply, it asks the system even before the runtime has heard of one.
    pub(super) fn advance(&mut self, cx: &mut Context<'_>, is_eager: bool) {
        let Some(link) = &mut self.link else { return };
        // It reads first, and while idle too, so a lost connection is replaced before a write is risked.
        let advanced = take_turn(cx, |cx| {
            link.poll_read(cx, is_eager, &mut self.was_answered)
        })
        .and_then(|()| take_turn(cx, |cx| link.poll_write(cx, &mut self.queued)));
        if let Err(cause) = advanced {
            self.disconnect(name_hang_up(cause));
            cx.waker().wake_by_ref();
        }
    }

    /// Keeps the unanswered reads for the next connection. Nobody can tell what became of a write.
    fn disconnect(&mut self, cause: io::Error) {
        tracing::debug!("the connection to the store was lost: {cause}");
        let unknown = Error::new(ErrorKind::ConnectionLost, "the connection was lost")
            .with_source(cause)
            .with_unknown_outcome();
        let unanswered = self.link.take().map(|link| link.in_flight);
        for call in unanswered.unwrap_or_default().into_iter().rev() {
            if call.batch.writes {
                let _ = call.reply.send(Err(unknown.clone()));
            } else {
                self.queued.push_front(call);
            }
        }
    }

    pub(super) fn fail_queued(&mut self, error: &Error) {
        for call in self.queued.drain(..) {
            let _ = call.reply.send(Err(error.clone()));
        }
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

impl Link {
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        is_eager: bool,
        was_answered: &mut bool,
    ) -> Poll<io::Result<()>> {
        // Reading makes room for more of a long value, which is best taken while its start is warm.
        let is_eager = self.reader.is_within_value() || (is_eager && !self.in_flight.is_empty());
        with_scratch(|scratch| {
            let mut buffer = ReadBuf::new(scratch);
            let len = match Pin::new(&mut self.socket).poll_read(cx, &mut buffer)? {
                Poll::Ready(()) => buffer.filled().len(),
                Poll::Pending if is_eager => ready!(self.socket.read_now(scratch))?,
                Poll::Pending => return Poll::Pending,
            };
            Poll::Ready(match len {
                0 => Err(io::ErrorKind::UnexpectedEof.into()),
                _ => self.deliver(&scratch[..len], was_answered),
            })
        })
    }

    fn deliver(&mut self, mut input: &[u8], was_answered: &mut bool) -> io::Result<()> {
        while let Some(call) = self.in_flight.front()
            && let Some(replies) = self.reader.feed(&call.batch.shapes, &mut input)
            && let Some(call) = self.in_flight.pop_front()
        {
            *was_answered = true;
            let _ = call.reply.send(Ok(replies));
        }
        match input {
            [] => Ok(()),
            _ => Err(io::Error::other("the server sent a reply to no request")),
        }
    }

    /// It is pending too when there is nothing to write.
    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        queued: &mut VecDeque<Call>,
    ) -> Poll<io::Result<()>> {
        if self.sent == self.outgoing.len() {
            (self.outgoing, self.sent) = (self.gather(queued), 0);
        }
        let socket = Pin::new(&mut self.socket);
        if self.outgoing.is_empty() {
            // TLS buffers what it has taken.
            ready!(socket.poll_flush(cx))?;
            return Poll::Pending;
        }
        match ready!(socket.poll_write(cx, &self.outgoing[self.sent..]))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            len => self.sent += len,
        }
        Poll::Ready(Ok(()))
    }

    fn gather(&mut self, queued: &mut VecDeque<Call>) -> Vec<u8> {
        let mut bytes = Vec::new();
        while bytes.len() < WRITE_LEN
            && let Some(mut call) = queued.pop_front()
        {
            if call.reply.is_closed() {
                continue;
            }
            if bytes.is_empty() && call.batch.writes {
                // A write is never sent again, so a large value need not be copied.
                bytes = std::mem::take(&mut call.batch.bytes);
            } else {
                bytes.extend_from_slice(&call.batch.bytes);
            }
            call.place = None;
            self.in_flight.push_back(call);
        }
        bytes
    }
}
