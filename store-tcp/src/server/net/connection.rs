use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use store_core::backend::Deadline;
use tokio::io::{AsyncRead, ReadBuf};

use crate::protocol::c10d::DecodeError;
use crate::scratch::with_scratch;
use crate::server::drops::Dropped;
use crate::server::frontend::Frontend;
use crate::server::output::{Output, ReplyStream};
use crate::server::service::{BufferUsage, PeerId};
use crate::server::shared::Shared;

/// A fatal `protocol_version` alert, from which PyTorch's TLS client learns that the server is plain.
const TLS_ALERT: &[u8] = &[0x15, 0x03, 0x03, 0x00, 0x02, 0x02, 0x46];

/// How long a connection that is ending may take to accept the replies that it is still owed.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Connection<S: ReplyStream> {
    stream: S,
    shared: Arc<Shared>,
    peer: PeerId,
    frontend: Frontend,
    /// The start of a request that is still arriving, and any requests deferred by a full output or an upstream.
    unanswered: Vec<u8>,
    has_deferred: bool,
    output: Output,
    was_cut_off: bool,
    has_left: bool,
}

impl<S: AsyncRead + ReplyStream> Connection<S> {
    pub(crate) fn new(stream: S, address: SocketAddr, shared: Arc<Shared>) -> Self {
        let peer = shared.service.lock().connect(address);
        Self {
            stream,
            shared,
            peer,
            frontend: Frontend::default(),
            unanswered: Vec::new(),
            has_deferred: false,
            output: Output::default(),
            was_cut_off: false,
            has_left: false,
        }
    }

    /// `handshake` is the deadline for the client's first request.
    ///
    /// All but the serving itself is boxed, so that the task of a live connection is small.
    pub(crate) async fn serve(&mut self, handshake: Box<Deadline>) {
        let is_owed_replies = match Box::pin(self.until_handshake_done(handshake)).await {
            Some(is_owed_replies) => is_owed_replies,
            None => poll_fn(|cx| self.poll_serve(cx).map(|ended| self.end(ended))).await,
        };
        if is_owed_replies {
            let flush = poll_fn(|cx| self.output.poll_flush(&mut self.stream, cx));
            let _ = Box::pin(tokio::time::timeout(FLUSH_TIMEOUT, flush)).await;
        }
    }

    /// Says whether there are replies still to send.
    fn end(&mut self, ended: Result<(), Dropped>) -> bool {
        (self.unanswered, self.has_left) = (Vec::new(), ended.is_ok());
        let address = (self.shared.service.lock()).stop_serving(self.peer, self.shared.now());
        if let Err(reason) = ended {
            if let Dropped::Unneeded = reason {
                return false;
            }
            self.was_cut_off = true;
            self.shared.drops.note(address, &reason);
            match reason {
                Dropped::Broken(_) | Dropped::Evicted { .. } => return false,
                Dropped::Undecodable(DecodeError::Tls) => self.output.put(TLS_ALERT),
                _ => {}
            }
        }
        !self.output.is_empty()
    }

    /// If the connection ends first, it gives what [`end`](Self::end) does.
    #[allow(clippy::boxed_local)] // The box is what keeps the deadline out of the task.
    async fn until_handshake_done(&mut self, deadline: Box<Deadline>) -> Option<bool> {
        let handshake = deadline.run(poll_fn(|cx| match self.poll_serve(cx) {
            Poll::Pending if self.frontend.is_handshake_done() => Poll::Ready(None),
            polled => polled.map(Some),
        }));
        let ended = handshake.await;
        let too_slow = Dropped::SlowHandshake(self.shared.settings.handshake_timeout);
        ended
            .unwrap_or(Some(Err(too_slow)))
            .map(|ended| self.end(ended))
    }

    fn poll_serve(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Dropped>> {
        let mut service = self.shared.service.lock();
        service.set_waker(self.peer, cx.waker())?;
        (self.frontend).report_released(&mut service, self.peer, &mut self.output)?;
        drop(service);
        loop {
            let is_blocked = self.output.poll_flush(&mut self.stream, cx)?.is_pending();
            self.report_usage()?;
            if is_blocked && self.output.is_full() {
                // The client does not read, so neither do we.
                return Poll::Pending;
            }
            if self.has_deferred {
                if (self.shared.service.lock()).holds_back(self.peer, self.unanswered.len()) {
                    return Poll::Pending;
                }
                self.receive(&[])?;
            } else if !ready!(with_scratch(|scratch| self.poll_read(scratch, cx)))? {
                return Poll::Ready(Ok(()));
            }
        }
    }

    fn report_usage(&mut self) -> Result<(), Dropped> {
        let usage = BufferUsage {
            own: self.unanswered.len().max(self.frontend.reserved()) + self.output.own_bytes(),
            shared: self.output.shared_bytes(),
            is_full: self.output.is_full(),
            pins_made: self.output.pins_made(),
        };
        (self.shared.service.lock()).set_usage(self.peer, usage, self.output.pins())
    }

    /// Reads once and answers what came. It gives false at the end of the stream.
    fn poll_read(
        &mut self,
        scratch: &mut [u8],
        cx: &mut Context<'_>,
    ) -> Poll<Result<bool, Dropped>> {
        let mut buffer = ReadBuf::new(scratch);
        match ready!(Pin::new(&mut self.stream).poll_read(cx, &mut buffer)) {
            // Clients leave TLS without `close_notify`, which cuts nothing short in this protocol.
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
        let used = (self.frontend).answer(&self.shared, self.peer, input, &mut self.output)?;
        self.has_deferred = self.output.is_full()
            || (self.shared.has_upstream
                && (self.shared.service.lock()).holds_back(self.peer, input.len() - used));
        Ok(used)
    }
}

impl<S: ReplyStream> Drop for Connection<S> {
    fn drop(&mut self) {
        if !self.has_left {
            // Closing would not tell the client while a forked child has a copy.
            let _ =
                Pin::new(&mut self.stream).poll_shutdown(&mut Context::from_waker(Waker::noop()));
        }
        (self.shared.service.lock()).disconnect(self.peer, self.was_cut_off, self.shared.now());
        self.shared.on_disconnect.notify_waiters();
    }
}
