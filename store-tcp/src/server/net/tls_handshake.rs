//! The server's side of the TLS handshake.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use store_proto::c10d::{TLS_HANDSHAKE, TLS_REQUIRED};
use store_proto::server::Dropped;

/// How long a client that TLS refuses has to read why.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) async fn accept_tls(
    mut stream: TcpStream,
    acceptor: TlsAcceptor,
    note: impl Fn(Dropped),
) -> Option<Box<TlsStream<TcpStream>>> {
    let mut first = [0];
    // A health check that only connects is nothing to log.
    stream.peek(&mut first).await.ok().filter(|len| *len > 0)?;
    if first == [TLS_HANDSHAKE] {
        let (cause, refused) = match acceptor.accept(stream).into_fallible().await {
            Ok(stream) => return Some(Box::new(stream)),
            Err(failed) => failed,
        };
        let why = crate::tls::explain(&cause).map(|(_, why)| why);
        note(Dropped::Tls(why.unwrap_or_else(|| {
            format!("its TLS handshake broke off: {cause}")
        })));
        stream = refused;
    } else {
        note(Dropped::Plain);
        stream.write_u32_le(TLS_REQUIRED).await.ok()?;
    }
    // Closing with bytes unread would reset the connection, and could lose the answer.
    stream.shutdown().await.ok()?;
    let _ = tokio::time::timeout(
        REFUSAL_TIMEOUT,
        tokio::io::copy(&mut stream, &mut tokio::io::sink()),
    )
    .await;
    None
}
