//! Moves bytes between a socket and its [`Connection`].

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use store_core::backend::Deadline;
use store_proto::server::{Connection, Dropped, Unsent};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use crate::scratch::with_scratch;
use crate::server::sendfile;
use crate::server::tenant::Tenant;

/// How long a connection that is ending may take to accept the replies that it is still owed.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// A client's socket.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin {
    /// Only a server without TLS makes files to send, so only its plain sockets are asked.
    fn plain(&self) -> io::Result<&TcpStream> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Stream for TcpStream {
    fn plain(&self) -> io::Result<&TcpStream> {
        Ok(self)
    }
}

impl Stream for Box<TlsStream<TcpStream>> {}

#[cfg(test)]
impl Stream for tokio::io::DuplexStream {}

pub(crate) struct ConnectionTask<S: Stream> {
    stream: S,
    tenant: Arc<Tenant>,
    connection: Connection,
    has_left: bool,
}

impl<S: Stream> ConnectionTask<S> {
    pub(crate) fn new(stream: S, address: SocketAddr, tenant: Arc<Tenant>) -> Self {
        let connection = Connection::new(&mut tenant.service.lock(), address);
        Self {
            stream,
            tenant,
            connection,
            has_left: false,
        }
    }

    pub(super) fn go_on_from(&mut self, requests: Vec<u8>, output: &[u8]) {
        self.connection.go_on_from(requests, output);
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
            let flush = poll_fn(|cx| self.poll_flush(cx));
            let _ = Box::pin(tokio::time::timeout(FLUSH_TIMEOUT, flush)).await;
        }
    }

    /// Says whether there are replies still to send.
    fn end(&mut self, ended: Result<(), Dropped>) -> bool {
        self.has_left = ended.is_ok();
        let (reason, service) = (ended.err(), &mut self.tenant.service.lock());
        let (address, is_owed_replies) =
            (self.connection).end(service, reason.as_ref(), self.tenant.now());
        if let Some(reason) = reason {
            self.tenant.drops.note(address, &reason);
        }
        is_owed_replies
    }

    /// If the connection ends first, it gives what [`end`](Self::end) does.
    #[allow(clippy::boxed_local)] // The box is what keeps the deadline out of the task.
    async fn until_handshake_done(&mut self, deadline: Box<Deadline>) -> Option<bool> {
        let handshake = deadline.run(poll_fn(|cx| match self.poll_serve(cx) {
            Poll::Pending if self.connection.is_handshake_done() => Poll::Ready(None),
            polled => polled.map(Some),
        }));
        let ended = handshake.await;
        let too_slow = Dropped::SlowHandshake(self.tenant.handshake_timeout);
        ended
            .unwrap_or(Some(Err(too_slow)))
            .map(|ended| self.end(ended))
    }

    fn poll_serve(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Dropped>> {
        (self.connection).take_news(&mut self.tenant.service.lock(), cx.waker())?;
        loop {
            let is_blocked = self.poll_flush(cx)?.is_pending();
            (self.connection).report_usage(&mut self.tenant.service.lock())?;
            if is_blocked && self.connection.is_output_full() {
                // The client does not read, so neither do we.
                return Poll::Pending;
            }
            if self.connection.has_deferred() {
                if (self.connection).is_held_back(&mut self.tenant.service.lock()) {
                    return Poll::Pending;
                }
                self.receive(&[])?;
            } else if !ready!(with_scratch(|scratch| self.poll_read(scratch, cx)))? {
                return Poll::Ready(Ok(()));
            }
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let stream = &mut self.stream;
        ready!(self.connection.poll_flush(|unsent| match unsent {
            Unsent::Bytes(bytes) => Pin::new(&mut *stream).poll_write(cx, bytes),
            Unsent::Slices(slices) => Pin::new(&mut *stream).poll_write_vectored(cx, slices),
            Unsent::File(file, part) => sendfile::poll_send(file, part, stream.plain()?, cx),
        }))?;
        // TLS buffers what it has taken.
        Pin::new(stream).poll_flush(cx)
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
        let tenant = &*self.tenant;
        let service = &mut tenant.service.lock();
        (self.connection).receive(service, bytes, tenant.now(), &|service| {
            tenant.status(service, true).to_json().into()
        })
    }
}

impl<S: Stream> Drop for ConnectionTask<S> {
    fn drop(&mut self) {
        if !self.has_left {
            // Closing would not tell the client while a forked child has a copy.
            let _ =
                Pin::new(&mut self.stream).poll_shutdown(&mut Context::from_waker(Waker::noop()));
        }
        (self.connection).close(&mut self.tenant.service.lock(), self.tenant.now());
    }
}
