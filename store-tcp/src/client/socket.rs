use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use rustix::io::ioctl_fionbio;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::blocking::LONGEST_READ;
use crate::keepalive;
use crate::tls::Tls;

/// A connection to the server.
#[derive(Debug)]
pub(crate) enum Socket {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
    #[cfg(test)]
    Simulated(tokio::io::DuplexStream),
}

macro_rules! on_either {
    ($socket:expr, $method:ident($($argument:expr),*)) => {
        match $socket.get_mut() {
            Socket::Plain(stream) => Pin::new(stream).$method($($argument),*),
            Socket::Tls(stream) => Pin::new(stream).$method($($argument),*),
            #[cfg(test)]
            Socket::Simulated(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl Socket {
    pub(super) async fn connect(address: SocketAddr, tls: Option<&Tls>) -> io::Result<Self> {
        #[cfg(test)]
        if let Some(connected) = crate::simulation::connect() {
            return connected.map(Self::Simulated);
        }
        let stream = TcpStream::connect(address).await?;
        crate::socket_hook::note_socket(&stream);
        // Retrying a closed local port can end with the system picking that very port for our end.
        if stream.local_addr()? == stream.peer_addr()? {
            stream.set_zero_linger()?;
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_read_timeout(Some(LONGEST_READ))?;
        keepalive::enable(&stream, keepalive::DEFAULT_IDLE)?;
        let Some(tls) = tls else {
            return Ok(Self::Plain(stream));
        };
        // Boxed, since its state is large, and most callers' futures need no room for it.
        match Box::pin(tls.connector.connect(address.ip().into(), stream)).await {
            Ok(stream) => Ok(Self::Tls(Box::new(stream))),
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => Err(cause),
            Err(cause) => {
                let message =
                    format!("the TLS handshake broke off; is the server plain? ({cause})");
                Err(io::Error::new(cause.kind(), message))
            }
        }
    }

    pub(super) fn tcp(&self) -> Option<&TcpStream> {
        match self {
            Self::Plain(stream) => Some(stream),
            Self::Tls(stream) => Some(stream.get_ref().0),
            #[cfg(test)]
            Self::Simulated(_) => None,
        }
    }

    pub(super) async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes).await?;
        self.flush().await
    }

    /// Asks the system, although the runtime has not heard of new bytes yet. It sets no waker.
    pub(super) fn read_now(&self, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let Self::Plain(stream) = self else {
            return Poll::Pending;
        };
        match (&*SockRef::from(stream)).read(buffer) {
            Err(cause) if matches!(cause.kind(), WouldBlock | Interrupted) => Poll::Pending,
            read => Poll::Ready(read),
        }
    }

    /// As [`read_now`](Self::read_now), but it waits for up to [`LONGEST_READ`], or until a signal.
    pub(super) fn read_blocking(&self, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let Self::Plain(stream) = self else {
            return Poll::Pending;
        };
        ioctl_fionbio(stream, false)?;
        let read = self.read_now(buffer);
        ioctl_fionbio(stream, true)?;
        read
    }

    pub(super) fn is_open_and_silent(&mut self) -> bool {
        let mut context = Context::from_waker(Waker::noop());
        (Pin::new(self).poll_read(&mut context, &mut ReadBuf::new(&mut [0]))).is_pending()
    }
}

/// Closing would not end the connection while a forked child has a copy, and a host would wait for
/// that child.
impl Drop for Socket {
    fn drop(&mut self) {
        if let Some(stream) = self.tcp() {
            let _ = SockRef::from(stream).shutdown(Shutdown::Write);
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        on_either!(self, poll_read(cx, buffer))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        on_either!(self, poll_write(cx, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_either!(self, poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_either!(self, poll_shutdown(cx))
    }
}

/// Replaces the bare "early eof".
pub(super) fn name_hang_up(error: io::Error) -> io::Error {
    match error.kind() {
        kind @ io::ErrorKind::UnexpectedEof => io::Error::new(kind, "the server hung up"),
        _ => error,
    }
}
