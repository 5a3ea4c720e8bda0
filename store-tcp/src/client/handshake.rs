//! Opens one connection and asks the server who it is.

use std::io;
use std::net::SocketAddr;

use tokio::io::AsyncReadExt;

use super::socket::{Socket, name_hang_up};
use crate::tls::Tls;
use store_proto::c10d::Batch;
use store_proto::c10d::TLS_REQUIRED;
use store_proto::c10d::{Replies, ReplyReader};
use store_proto::{HELLO_KEY, Hello};

const NO_HELLO: &[u8] = b"none";
const MAX_HELLO_LEN: u32 = 4096;

/// Connects, in one round trip after TCP's own. The hello is `None` on a PyTorch server that none of
/// our clients has met.
///
/// An error of kind `InvalidData` means that trying again is of no use.
pub(super) async fn connect(
    address: SocketAddr,
    tls: Option<&Tls>,
) -> io::Result<(Socket, Option<Hello>)> {
    let mut stream = Socket::connect(address, tls).await?;

    // PING is too new for some servers, and a GET of a missing key makes others hang up.
    let mut batch = Batch::default();
    batch.validate();
    batch.get_or(HELLO_KEY, NO_HELLO);
    stream.send(&batch.bytes).await?;
    let hello = read_hello(&mut stream).await.map_err(name_hang_up)?;
    Ok((stream, hello))
}

async fn read_hello(stream: &mut Socket) -> io::Result<Option<Hello>> {
    let len = stream.read_u32_le().await?;
    if len == TLS_REQUIRED {
        return Err(invalid(
            "the server requires TLS, and this client is plain; give ca, cert and key",
        ));
    }
    if len > MAX_HELLO_LEN || stream.read_u32_le().await? != 0 {
        return Err(invalid("what answers there is not a TCPStore server"));
    }
    let mut hello = vec![0; len as usize];
    stream.read_exact(&mut hello).await?;
    match &hello[..] {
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
pub(super) async fn exchange(stream: &mut Socket, batch: &Batch) -> io::Result<Replies> {
    stream.send(&batch.bytes).await?;
    let (mut reader, mut piece) = (ReplyReader::default(), Vec::with_capacity(256));
    loop {
        if let Some(replies) = reader.feed(&batch.shapes, &mut &piece[..]) {
            return Ok(replies);
        }
        piece.clear();
        if stream.read_buf(&mut piece).await.map_err(name_hang_up)? == 0 {
            return Err(name_hang_up(io::ErrorKind::UnexpectedEof.into()));
        }
    }
}

fn invalid(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}
