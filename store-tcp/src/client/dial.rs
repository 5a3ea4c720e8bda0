//! Finds a server that may not be up yet, and finds it again after a lost connection.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::select_ok;
use store_core::backend::{Backoff, Deadline, Reconnection, outage};
use store_core::{Error, ErrorKind, Result, StoreInfo};

use super::socket::Socket;
use super::{handshake, probe};
use crate::tls::{self, Tls};
use store_proto::Hello;

/// The head start of each address of a name over the next.
const STAGGER: Duration = Duration::from_millis(50);
const SHORTEST_ATTEMPT: Duration = Duration::from_secs(2);

/// The server that a handle belongs to.
#[derive(Debug)]
pub(crate) struct Target {
    pub(crate) hello: Hello,
    address: SocketAddr,
    tls: Option<Tls>,
    pub(super) reconnection: Reconnection,
}

/// Connects to whichever address first answers as a server.
pub(crate) async fn discover<Resolving>(
    resolve: impl Fn() -> Resolving,
    tls: Option<Tls>,
    info: &StoreInfo,
    reconnection: Reconnection,
) -> Result<(Socket, Target)>
where
    Resolving: Future<Output = io::Result<Vec<SocketAddr>>>,
{
    let look_up = || async {
        let found = resolve()
            .await
            .and_then(|addresses| match addresses.is_empty() {
                true => Err(io::ErrorKind::NotFound.into()),
                false => Ok(addresses),
            });
        found.map_err(|cause| outage("cannot look the host up", cause))
    };
    let keep_trying = async |turn: u32, address| {
        if turn > 0 {
            tokio::time::sleep(STAGGER * turn).await;
        }
        reconnection.retry(|| greet(address, tls.as_ref())).await?
    };
    let rounds = async {
        // Each round looks the name up again, and gives up attempts that hang: TCP's own retries
        // after a full backlog get slower than starting over.
        let mut round_lengths = Backoff::new(Duration::from_secs(4), Duration::from_secs(20));
        loop {
            let addresses = (0..).zip(reconnection.retry(look_up).await?);
            let attempts = addresses.map(|(turn, address)| Box::pin(keep_trying(turn, address)));
            let attempts = select_ok(Vec::from_iter(attempts));
            if let Some(outcome) = Deadline::after(round_lengths.next_pause())
                .run(attempts)
                .await
            {
                return outcome.map(|(found, _)| found);
            }
        }
    };
    let started = Deadline::after(Duration::MAX);
    let (stream, address, hello) = match reconnection.open(info, rounds).await {
        Err(error) if error.is_unanswered() => {
            return Err(
                Error::timeout(started.elapsed()).with_source("nothing answered the connection")
            );
        }
        found => found?,
    };
    reconnection.check_epoch(hello.epoch.to_string().as_bytes())?;
    Ok((
        stream,
        Target {
            hello,
            address,
            tls,
            reconnection,
        },
    ))
}

/// One attempt at the first connection. The inner error is one that trying again would not mend.
async fn greet(
    address: SocketAddr,
    tls: Option<&Tls>,
) -> Result<Result<(Socket, SocketAddr, Hello)>> {
    let greeting = async {
        let (mut stream, hello) = handshake::connect(address, tls).await?;
        let hello = match hello {
            Some(hello) => hello,
            None => probe::describe(&mut stream, address, tls).await?,
        };
        io::Result::Ok((stream, address, hello))
    };
    match greeting.await {
        Ok(found) => Ok(Ok(found)),
        Err(cause) if cause.kind() != io::ErrorKind::InvalidData => Err(outage(address, cause)),
        Err(cause) => Ok(Err(match tls::explain(&cause) {
            Some((kind, why)) => Error::new(kind, why),
            None => Error::new(ErrorKind::Unreachable, "cannot connect").with_source(cause),
        })),
    }
}

impl Target {
    /// One attempt at another connection to the same life of the server.
    pub(super) async fn connect(&self) -> Result<Socket> {
        let connected = handshake::connect(self.address, self.tls.as_ref()).await;
        let (stream, hello) = connected.map_err(|cause| outage(self.address, cause))?;
        let epoch = hello.map(|hello| hello.epoch.to_string());
        self.reconnection
            .check_epoch(epoch.unwrap_or_default().as_bytes())?;
        Ok(stream)
    }

    /// Tries [`connect`](Self::connect) for as long as the `reconnect` option allows.
    pub(super) async fn reconnect(&self) -> Result<Socket> {
        let window = self.reconnection.window();
        // So that one attempt which the network swallows does not use up the window.
        let patience = (window / 3).max(SHORTEST_ATTEMPT);
        let attempt = || async {
            let connected = Deadline::after(patience).run(self.connect()).await;
            connected.unwrap_or_else(|| Err(outage(self.address, "no answer")))
        };
        let attempts = self.reconnection.retry(attempt);
        let outcome = Deadline::after(window).with_grace().run(attempts).await;
        outcome.unwrap_or_else(|| {
            let message =
                format!("the connection was lost, and no new one was answered in {window:?}");
            Err(Error::new(ErrorKind::ConnectionLost, message))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;
    use crate::Server;

    #[tokio::test]
    async fn of_several_addresses_the_one_that_answers_is_used() {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let refusing = tokio::net::TcpSocket::new_v4().unwrap();
        refusing.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let server = Server::builder().bind("127.0.0.1:0").unwrap();
        let addresses = vec![
            silent.local_addr().unwrap(),
            refusing.local_addr().unwrap(),
            server.local_addr(),
        ];

        let resolve = || async { Ok(addresses.clone()) };
        let (info, reconnection) = (
            StoreInfo::new("tcp://test"),
            Reconnection::new(Duration::ZERO),
        );
        let (stream, _) = discover(resolve, None, &info, reconnection).await.unwrap();
        assert_eq!(
            stream.tcp().unwrap().peer_addr().unwrap(),
            server.local_addr()
        );
        assert!(stream.tcp().unwrap().nodelay().unwrap());
    }
}
