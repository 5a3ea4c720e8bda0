//! Opens one connection and asks the server who it is.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::batch::{Batch, Replies, read_bytes};
use crate::wire::{HELLO_KEY, Hello};

/// What PyTorch's TLS server sends to a plain client.
const TLS_REQUIRED: u32 = 0x7F4C_5352;
const NO_HELLO: &[u8] = b"none";
const MAX_HELLO_LEN: u32 = 4096;

/// Connects, in one round trip after TCP's own. The hello is `None` on a PyTorch server that none of
/// our clients has met.
///
/// An error of kind `InvalidData` means that trying again is of no use.
pub(super) async fn connect(address: SocketAddr) -> io::Result<(TcpStream, Option<Hello>)> {
    let mut stream = TcpStream::connect(address).await?;
    // Retrying a closed local port can end with the system picking that very port for our end.
    if stream.local_addr()? == stream.peer_addr()? {
        stream.set_zero_linger()?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    crate::keepalive::enable(&stream)?;

    // PING is too new for some servers, and a GET of a missing key makes others hang up.
    let mut batch = Batch::default();
    batch.validate();
    batch.get_or(HELLO_KEY, NO_HELLO);
    stream.write_all(&batch.bytes).await?;
    let hello = read_hello(&mut stream).await.map_err(name_hang_up)?;
    Ok((stream, hello))
}

async fn read_hello(stream: &mut TcpStream) -> io::Result<Option<Hello>> {
    let len = stream.read_u32_le().await?;
    if len == TLS_REQUIRED {
        return Err(invalid("the server requires TLS, and this client is plain"));
    }
    if len > MAX_HELLO_LEN || stream.read_u32_le().await? != 0 {
        return Err(invalid("what answers there is not a TCPStore server"));
    }
    match &read_bytes(stream, len.into()).await?[..] {
        NO_HELLO => Ok(None),
        value => parse_hello(value).map(Some),
    }
}

pub(super) fn parse_hello(value: &[u8]) -> io::Result<Hello> {
    Hello::parse(value).ok_or_else(|| {
        invalid("the server's rankstore/hello is not one that this version of rankstore can read")
    })
}

/// One round trip on a connection that nobody else uses.
pub(super) async fn exchange(stream: &mut TcpStream, batch: &Batch) -> io::Result<Replies> {
    stream.write_all(&batch.bytes).await?;
    let replies = Replies::read(stream, &batch.shapes).await;
    replies.map_err(name_hang_up)
}

/// Replaces the bare "early eof".
pub(super) fn name_hang_up(error: io::Error) -> io::Error {
    match error.kind() {
        kind @ io::ErrorKind::UnexpectedEof => io::Error::new(kind, "the server hung up"),
        _ => error,
    }
}

fn invalid(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}
