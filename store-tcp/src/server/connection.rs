use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use store_core::backend::Deadline;
use tokio::io::{AsyncRead, ReadBuf};

use super::Shared;
use super::drops::Dropped;
use super::output::{Outlet, Output};
use super::state::{Holdings, SessionId};
use crate::scratch::with_scratch;
use crate::wire::{DecodeError, Decoder};

/// A fatal `protocol_version` alert, from which PyTorch's TLS client learns that the server is plain.
const TLS_ALERT: &[u8] = &[0x15, 0x03, 0x03, 0x00, 0x02, 0x02, 0x46];

/// How long a connection that is ending may take to accept the replies that it is still owed.
const FAREWELL: Duration = Duration::from_secs(5);

pub(super) struct Connection<S: Outlet> {
    stream: S,
    shared: Arc<Shared>,
    session: SessionId,
    decoder: Decoder,
    /// The start of a request that is still arriving, and any requests put off by a full output.
    unanswered: Vec<u8>,
    has_put_off: bool,
    output: Output,
    reported: Holdings,
    was_cut_off: bool,
    has_left: bool,
}

impl<S: AsyncRead + Outlet> Connection<S> {
    pub(super) fn new(stream: S, peer: SocketAddr, shared: Arc<Shared>) -> Self {
        let session = shared.state.lock().open_session(peer);
        Self {
            stream,
            shared,
            session,
            decoder: Decoder::default(),
            unanswered: Vec::new(),
            has_put_off: false,
            output: Output::default(),
            reported: Holdings::default(),
            was_cut_off: false,
            has_left: false,
        }
    }

    /// `handshake` is the deadline for the client's first request.
    pub(super) async fn serve(&mut self, handshake: Deadline) {
        // Boxed, so that the task of every live connection has no room set aside for a timer.
        let ended = match Box::pin(self.until_shaken_hands(handshake)).await {
            Some(ended) => ended,
            None => poll_fn(|cx| self.poll_serve(cx)).await,
        };
        (self.unanswered, self.has_left) = (Vec::new(), ended.is_ok());
        let peer = self.shared.state.lock().end_session(self.session);
        if let Err(reason) = ended {
            self.was_cut_off = true;
            self.shared.drops.note(peer, &reason);
            match reason {
                Dropped::Broken(_) | Dropped::Evicted { .. } => return,
                Dropped::Undecodable(DecodeError::Tls) => self.output.put(TLS_ALERT),
                _ => {}
            }
        }
        if !self.output.is_empty() {
            let flush = poll_fn(|cx| self.output.poll_flush(&mut self.stream, cx));
            let _ = Box::pin(tokio::time::timeout(FAREWELL, flush)).await;
        }
    }

    /// Gives how the connection ended, if it did.
    async fn until_shaken_hands(&mut self, deadline: Deadline) -> Option<Result<(), Dropped>> {
        let shaken = deadline.run(poll_fn(|cx| match self.poll_serve(cx) {
            Poll::Pending if self.decoder.has_shaken_hands() => Poll::Ready(None),
            polled => polled.map(Some),
        }));
        (shaken.await).unwrap_or(Some(Err(Dropped::SlowHandshake(
            self.shared.settings.handshake_timeout,
        ))))
    }

    fn poll_serve(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Dropped>> {
        let mut state = self.shared.state.lock();
        state.collect_wake(self.session, cx.waker(), &mut self.output)?;
        drop(state);
        loop {
            let is_blocked = self.output.poll_flush(&mut self.stream, cx)?.is_pending();
            self.report_holdings()?;
            if is_blocked && self.output.is_full() {
                // The client does not read, so neither do we.
                return Poll::Pending;
            }
            if self.has_put_off {
                self.receive(&[])?;
            } else if !ready!(with_scratch(|scratch| self.poll_read(scratch, cx)))? {
                return Poll::Ready(Ok(()));
            }
        }
    }

    fn report_holdings(&mut self) -> Result<(), Dropped> {
        let holdings = Holdings {
            own: self.unanswered.len() + self.output.own_bytes(),
            pins_made: self.output.pins_made(),
        };
        if std::mem::replace(&mut self.reported, holdings) == holdings {
            return Ok(());
        }
        self.shared
            .state
            .lock()
            .hold(self.session, holdings, self.output.pins())
    }

    /// Reads once and answers what came. It gives false at the end of the stream.
    fn poll_read(
        &mut self,
        scratch: &mut [u8],
        cx: &mut Context<'_>,
    ) -> Poll<Result<bool, Dropped>> {
        let mut buffer = ReadBuf::new(scratch);
        match ready!(Pin::new(&mut self.stream).poll_read(cx, &mut buffer)) {
            // Clients leave TLS without a farewell, which cuts nothing short in this protocol.
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {}
            read => read?,
        }
        self.receive(buffer.filled())?;
        Poll::Ready(Ok(!buffer.filled().is_empty()))
    }

    fn receive(&mut self, bytes: &[u8]) -> Result<(), Dropped> {
        if self.unanswered.is_empty() {
            let used = self.answer(bytes)?;
            self.unanswered = bytes[used..].to_vec();
        } else {
            let mut input = std::mem::take(&mut self.unanswered);
            input.extend_from_slice(bytes);
            self.unanswered = match self.answer(&input)? {
                0 => input,
                used => input[used..].to_vec(),
            };
        }
        Ok(())
    }

    /// Answers whole requests until the output is full, and gives the bytes that they took.
    fn answer(&mut self, input: &[u8]) -> Result<usize, Dropped> {
        let mut state = self.shared.state.lock();
        let mut used = 0;
        while !self.output.is_full()
            && let Some((request, len)) = self
                .decoder
                .decode(&input[used..], &self.shared.settings.limits)?
        {
            used += len;
            state.answer(self.session, request, &mut self.output)?;
        }
        self.has_put_off = self.output.is_full();
        Ok(used)
    }
}

impl<S: Outlet> Drop for Connection<S> {
    fn drop(&mut self) {
        if !self.has_left {
            // Closing would not tell the client while a forked child has a copy.
            let _ =
                Pin::new(&mut self.stream).poll_shutdown(&mut Context::from_waker(Waker::noop()));
        }
        self.shared
            .state
            .lock()
            .close_session(self.session, self.was_cut_off);
        self.shared.on_disconnect.notify_waiters();
    }
}
