//! Finds a server that may not be up yet, and finds it again after a lost connection.

use std::io;
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use futures_util::future::select_ok;
use parking_lot::Mutex;
use store_core::backend::{Backoff, Deadline};
use store_core::{Error, ErrorKind, Result};

use super::socket::Socket;
use super::{handshake, probe};
use crate::tls::{self, Tls};
use crate::wire::Hello;

/// The head start of each address of a name over the next.
const STAGGER: Duration = Duration::from_millis(50);

/// The cap is what a rank can lose when its server starts late.
fn retry_pauses() -> Backoff {
    Backoff::new(Duration::from_millis(5), Duration::from_millis(200))
}

/// The server that a handle belongs to.
#[derive(Debug)]
pub(crate) struct Target {
    pub(crate) hello: Hello,
    address: SocketAddr,
    tls: Option<Tls>,
    reconnect: Duration,
    reset: OnceLock<Error>,
}

/// Connects to whichever address first answers as a server.
pub(crate) async fn discover<Resolving>(
    resolve: impl Fn() -> Resolving,
    tls: Option<Tls>,
    deadline: Deadline,
    reconnect: Duration,
) -> Result<(Socket, Target)>
where
    Resolving: Future<Output = io::Result<Vec<SocketAddr>>>,
{
    let last_cause = Mutex::new(None);
    let mut has_said_why = false;
    let mut say_why = || {
        if deadline.elapsed() > Duration::from_secs(2)
            && !std::mem::replace(&mut has_said_why, true)
        {
            let cause = last_cause.lock().as_ref().map(io::Error::to_string);
            let cause = cause.as_deref().unwrap_or("no answer");
            tracing::info!("still trying to reach the store: {cause}");
        }
    };
    let rounds = async {
        // Each round looks the name up again, and gives up attempts that hang: TCP's own retries
        // after a full backlog get slower than starting over.
        let mut round_lengths = Backoff::new(Duration::from_secs(4), Duration::from_secs(20));
        let mut lookup_pauses = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
        loop {
            let addresses = match resolve().await {
                Ok(addresses) if !addresses.is_empty() => addresses,
                failed => {
                    let cause = failed.err().unwrap_or(io::ErrorKind::NotFound.into());
                    *last_cause.lock() = Some(cause);
                    lookup_pauses.pause().await;
                    say_why();
                    continue;
                }
            };
            let attempts = (0..).zip(addresses).map(|(turn, address)| {
                Box::pin(keep_trying(
                    address,
                    tls.as_ref(),
                    STAGGER * turn,
                    &last_cause,
                ))
            });
            let round = Deadline::after(round_lengths.next_pause());
            if let Some(outcome) = round.run(select_ok(attempts)).await {
                return outcome.map(|(found, _)| found);
            }
            say_why();
        }
    };
    let outcome = deadline.run(rounds).await;
    match (outcome, last_cause.into_inner()) {
        (Some(Ok((stream, address, hello))), _) => {
            let target = Target {
                hello,
                address,
                tls,
                reconnect,
                reset: OnceLock::new(),
            };
            Ok((stream, target))
        }
        (Some(Err(cause)), _) => Err(match tls::explain(&cause) {
            Some((kind, why)) => Error::new(kind, why),
            None => Error::new(ErrorKind::Unreachable, "cannot connect").with_source(cause),
        }),
        (None, Some(cause)) => {
            let message = format!("cannot connect in {:.1?}", deadline.elapsed());
            Err(Error::new(ErrorKind::Unreachable, message).with_source(cause))
        }
        (None, None) => {
            Err(Error::timeout(deadline.elapsed()).with_source("nothing answered the connection"))
        }
    }
}

async fn keep_trying(
    address: SocketAddr,
    tls: Option<&Tls>,
    delay: Duration,
    last_cause: &Mutex<Option<io::Error>>,
) -> io::Result<(Socket, SocketAddr, Hello)> {
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    let mut pauses = retry_pauses();
    loop {
        let attempt = async {
            let (mut stream, hello) = handshake::connect(address, tls).await?;
            let hello = match hello {
                Some(hello) => hello,
                None => probe::describe(&mut stream, address, tls).await?,
            };
            Ok::<_, io::Error>((stream, address, hello))
        };
        match attempt.await {
            Err(cause) if cause.kind() != io::ErrorKind::InvalidData => {
                *last_cause.lock() = Some(cause);
            }
            outcome => return outcome,
        }
        pauses.pause().await;
    }
}

impl Target {
    /// One attempt at another connection to the same life of the server.
    pub(super) async fn connect(&self) -> Result<Socket> {
        if let Some(reset) = self.reset.get() {
            return Err(reset.clone());
        }
        match handshake::connect(self.address, self.tls.as_ref()).await {
            Ok((stream, Some(hello))) if hello.epoch == self.hello.epoch => Ok(stream),
            Ok(_) => {
                let message = "the server was restarted and its data is gone; open the store again";
                let reset = || Error::new(ErrorKind::StoreReset, message);
                Err(self.reset.get_or_init(reset).clone())
            }
            Err(cause) => Err(self.lost().with_source(cause)),
        }
    }

    /// Tries [`connect`](Self::connect) for as long as the `reconnect` option allows.
    pub(super) async fn reconnect(&self) -> Result<Socket> {
        let mut failure = self.lost().with_source("the server does not answer");
        let attempts = async {
            let mut pauses = retry_pauses();
            loop {
                match self.connect().await {
                    Err(error) if error.kind() == ErrorKind::ConnectionLost => failure = error,
                    outcome => return outcome,
                }
                pauses.pause().await;
            }
        };
        let outcome = Deadline::for_call(self.reconnect).run(attempts).await;
        outcome.unwrap_or(Err(failure))
    }

    fn lost(&self) -> Error {
        let message = format!(
            "the connection was lost and could not be restored in {:?}",
            self.reconnect
        );
        Error::new(ErrorKind::ConnectionLost, message)
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;
    use crate::Server;

    #[test]
    fn however_late_the_server_starts_a_retry_follows_within_half_a_second() {
        let mut pauses = retry_pauses();
        assert!((0..1000).all(|_| pauses.next_pause() < Duration::from_millis(500)));
    }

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
        let deadline = Deadline::after(Duration::from_secs(60));
        let (stream, _) = discover(resolve, None, deadline, Duration::ZERO)
            .await
            .unwrap();
        assert_eq!(stream.tcp().peer_addr().unwrap(), server.local_addr());
        assert!(stream.tcp().nodelay().unwrap());
    }
}
