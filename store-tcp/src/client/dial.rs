//! Finds a server that may not be up yet, and finds it again after a lost connection.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::select_ok;
use store_core::backend::{Backoff, Deadline, Reconnection, outage};
use store_core::{Error, ErrorKind, Result, StoreInfo};

use super::credentials::{Credentials, as_refusal, explain};
use super::socket::Socket;
use super::{handshake, probe};
use crate::tls::TlsChoice;
use store_proto::Hello;
use store_proto::handshake::{Purpose, Token};

/// The head start of each address of a name over the next.
const STAGGER: Duration = Duration::from_millis(50);
const SHORTEST_ATTEMPT: Duration = Duration::from_secs(2);

/// The server that a handle belongs to.
#[derive(Debug)]
pub(crate) struct Target {
    pub(crate) hello: Hello,
    address: SocketAddr,
    credentials: Credentials,
    pub(super) reconnection: Reconnection,
}

/// Connects to whichever address first answers as a server.
pub(crate) async fn discover<Resolving>(
    resolve: impl Fn() -> Resolving,
    credentials: Credentials,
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
        reconnection.retry(|| greet(address, &credentials)).await?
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
            credentials,
            reconnection,
        },
    ))
}

/// One attempt at the first connection. The inner error is one that trying again would not mend.
async fn greet(
    address: SocketAddr,
    credentials: &Credentials,
) -> Result<Result<(Socket, SocketAddr, Hello)>> {
    let greeting = async {
        let (mut stream, hello) = handshake::connect(address, credentials).await?;
        let hello = match hello {
            Some(hello) => hello,
            None => probe::describe(&mut stream, address, credentials).await?,
        };
        io::Result::Ok((stream, address, hello))
    };
    match greeting.await {
        Ok(found) => Ok(Ok(found)),
        Err(cause) if cause.kind() != io::ErrorKind::InvalidData => Err(outage(address, cause)),
        Err(cause) => Ok(Err(explain(cause))),
    }
}

/// Has the server of an attempt admit the address from which this machine reaches it at `address`. It makes one try,
/// with no deadline.
pub async fn admit_this_machine(address: SocketAddr, secret: &str) -> Result<()> {
    let tls = TlsChoice::default().load_off_runtime().await?;
    let mut credentials = Credentials::new(tls, Token::new(secret));
    credentials.purpose = Purpose::AdmitAddress;
    greet(address, &credentials).await?.map(drop)
}

impl Target {
    /// One attempt at another connection to the same life of the server.
    pub(super) async fn connect(&self) -> Result<Socket> {
        let connected = handshake::connect(self.address, &self.credentials).await;
        let (stream, hello) = connected
            .map_err(|cause| as_refusal(&cause).unwrap_or_else(|| outage(self.address, cause)))?;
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
        let (stream, _) = discover(resolve, Credentials::default(), &info, reconnection)
            .await
            .unwrap();
        assert_eq!(
            stream.tcp().unwrap().peer_addr().unwrap(),
            server.local_addr()
        );
        assert!(stream.tcp().unwrap().nodelay().unwrap());
    }
}
