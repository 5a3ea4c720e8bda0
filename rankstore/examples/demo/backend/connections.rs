//! Each request has a connection to itself, so one that is dropped or set aside holds up no other.

use std::sync::Mutex;
use std::time::Duration;

use rankstore::backend::{Reconnection, outage};
use rankstore::{Endpoint, Result};
use serde::de::DeserializeOwned as Reply;
use tokio::net::TcpStream;

use crate::protocol::{Request, ask};

pub struct Connections {
    pub server: Endpoint,
    pub reconnection: Reconnection,
    pub idle: Mutex<Vec<TcpStream>>,
}

impl Connections {
    /// It is sent again after an outage.
    pub async fn read<T: Reply>(&self, request: Request) -> Result<T> {
        let attempt = || async { self.send(self.take().await?, &request).await };
        self.reconnection.retry(attempt).await
    }

    /// It is sent once. If its reply is lost, the error says that the outcome is unknown.
    pub async fn write<T: Reply>(&self, request: Request) -> Result<T> {
        let send = |stream| self.send(stream, &request);
        self.reconnection.once(|| self.take(), send).await
    }

    async fn take(&self) -> Result<TcpStream> {
        if let Some(stream) = self.idle.lock().unwrap().pop() {
            return Ok(stream);
        }
        let connecting = TcpStream::connect((self.server.host(), self.server.port()));
        let mut stream = self.guard(connecting).await?;
        let epoch: String = self.guard(ask(&mut stream, &Request::Epoch)).await?;
        self.reconnection.check_epoch(epoch.as_bytes())?;
        Ok(stream)
    }

    async fn send<T: Reply>(&self, mut stream: TcpStream, request: &Request) -> Result<T> {
        let reply = self.guard(ask(&mut stream, request)).await?;
        self.idle.lock().unwrap().push(stream);
        Ok(reply)
    }

    /// Takes a failure or a long silence for an outage, which has probably hit the idle ones too.
    async fn guard<T>(&self, io: impl Future<Output = std::io::Result<T>>) -> Result<T> {
        let outcome = tokio::time::timeout(Duration::from_secs(10), io).await;
        let outcome = outcome.unwrap_or_else(|silence| Err(silence.into()));
        outcome
            .inspect_err(|_| self.idle.lock().unwrap().clear())
            .map_err(|cause| outage(&self.server, cause))
    }
}
