//! Opens one connection, proves the token if the server asks for one, and learns who that is.

use std::io;
use std::net::SocketAddr;

use tokio::io::AsyncReadExt;

use super::credentials::Credentials;
use super::socket::{Socket, name_hang_up};
use crate::token::nonce;
use store_proto::Hello;
use store_proto::c10d::Batch;
use store_proto::c10d::TLS_REQUIRED;
use store_proto::c10d::{Replies, ReplyReader};
use store_proto::handshake::{Answer, Proof, greeting};

const MAX_HELLO_LEN: u32 = 4096;

/// Connects, in one round trip after TCP's own, or two with a token. The hello is `None` on a PyTorch server that none of
/// our clients has met.
///
/// An error of kind `InvalidData` means that trying again is of no use.
pub(super) async fn connect(
    address: SocketAddr,
    credentials: &Credentials,
) -> io::Result<(Socket, Option<Hello>)> {
    let mut stream = Socket::connect(address, credentials.tls.as_ref()).await?;
    let hello = greet(&mut stream, address, credentials).await;
    Ok((stream, hello.map_err(name_hang_up)?))
}

async fn greet(
    stream: &mut Socket,
    address: SocketAddr,
    credentials: &Credentials,
) -> io::Result<Option<Hello>> {
    let (greeting, no_hello) = greeting(credentials.token.is_some());
    stream.send(&greeting).await?;
    let mut value = read_value(stream).await?;
    match (Answer::parse(&value), &credentials.token) {
        (None, _) => credentials.check_open(address)?,
        (Some(Answer::Challenge(challenge)), Some(token)) => {
            let proof = Proof::new(token, &challenge, credentials.purpose, nonce()?);
            stream.send(&proof.to_bytes()).await?;
            match Answer::parse(&read_value(stream).await?) {
                Some(answer) if proof.is_returned(&answer, token, &challenge) => {}
                Some(Answer::Admitted) => credentials.check_admitted()?,
                _ => return Err(credentials.refused()),
            }
            value = read_value(stream).await?;
        }
        (Some(_), _) => return Err(credentials.refused()),
    }
    (value != no_hello).then(|| parse_hello(&value)).transpose()
}

async fn read_value(stream: &mut Socket) -> io::Result<Vec<u8>> {
    let len = stream.read_u32_le().await?;
    if len == TLS_REQUIRED {
        return Err(invalid(
            "the server requires TLS, and this client is plain; give ca, cert and key",
        ));
    }
    if len > MAX_HELLO_LEN || stream.read_u32_le().await? != 0 {
        return Err(invalid("what answers there is not a TCPStore server"));
    }
    let mut value = vec![0; len as usize];
    stream.read_exact(&mut value).await?;
    Ok(value)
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
