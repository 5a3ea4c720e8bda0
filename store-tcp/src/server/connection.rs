use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Shared;
use super::output::Output;
use super::state::{Refusal, SessionId};
use crate::wire::{DecodeError, Decoder};

/// A fatal `protocol_version` alert, from which PyTorch's TLS client learns that the server is plain.
const TLS_ALERT: &[u8] = &[0x15, 0x03, 0x03, 0x00, 0x02, 0x02, 0x46];

/// How long a connection that is ending may take to accept the replies that it is still owed.
const FAREWELL: Duration = Duration::from_secs(5);

thread_local! {
    /// All connections read into this in turn, so an idle one holds no buffer.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; 64 << 10]);
}

#[derive(Debug, thiserror::Error)]
enum Dropped {
    #[error(transparent)]
    Undecodable(#[from] DecodeError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Broken(#[from] io::Error),
}

pub(super) struct Connection<S> {
    stream: S,
    shared: Arc<Shared>,
    session: SessionId,
    decoder: Decoder,
    /// The start of a request that is still arriving, and any requests put off by a full output.
    unanswered: Vec<u8>,
    has_put_off: bool,
    output: Output,
    was_cut_off: bool,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<S> {
    pub(super) fn new(stream: S, shared: Arc<Shared>) -> Self {
        let session = shared.state.lock().open_session();
        Self {
            stream,
            shared,
            session,
            decoder: Decoder::default(),
            unanswered: Vec::new(),
            has_put_off: false,
            output: Output::default(),
            was_cut_off: false,
        }
    }

    pub(super) async fn serve(&mut self, peer: SocketAddr) {
        let ended = poll_fn(|cx| self.poll_serve(cx)).await;
        self.was_cut_off = ended.is_err();
        match ended {
            Ok(()) => {}
            Err(Dropped::Broken(cause)) => {
                return tracing::debug!("lost the connection from {peer}: {cause}");
            }
            Err(reason) => {
                tracing::warn!("dropped the connection from {peer}: {reason}");
                if matches!(reason, Dropped::Undecodable(DecodeError::Tls)) {
                    self.output.put(TLS_ALERT);
                }
            }
        }
        self.shared.state.lock().stop_waiting(self.session);
        if !self.output.is_empty() {
            let flush = poll_fn(|cx| self.output.poll_flush(&mut self.stream, cx));
            // Boxed, so that the task of every live connection has no room set aside for a timer.
            let _ = Box::pin(tokio::time::timeout(FAREWELL, flush)).await;
        }
    }

    fn poll_serve(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Dropped>> {
        let mut state = self.shared.state.lock();
        state.collect_wake(self.session, cx.waker(), &mut self.output);
        drop(state);
        loop {
            if self.output.poll_flush(&mut self.stream, cx)?.is_pending() && self.output.is_full() {
                // The client does not read, so neither do we.
                return Poll::Pending;
            }
            if self.has_put_off {
                self.receive(&[])?;
            } else if !ready!(SCRATCH.with_borrow_mut(|scratch| self.poll_read(scratch, cx)))? {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Reads once and answers what came. It gives false at the end of the stream.
    fn poll_read(
        &mut self,
        scratch: &mut [u8],
        cx: &mut Context<'_>,
    ) -> Poll<Result<bool, Dropped>> {
        let mut buffer = ReadBuf::new(scratch);
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut buffer))?;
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
            && let Some((request, len)) =
                self.decoder.decode(&input[used..], &self.shared.limits)?
        {
            used += len;
            state.answer(self.session, request, &mut self.output)?;
        }
        self.has_put_off = self.output.is_full();
        Ok(used)
    }
}

impl<S> Drop for Connection<S> {
    fn drop(&mut self) {
        self.shared
            .state
            .lock()
            .close_session(self.session, self.was_cut_off);
        self.shared.on_disconnect.notify_waiters();
    }
}
