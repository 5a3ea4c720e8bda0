//! Sends a request that blocks, on a connection of its own, and cleans up after it.
//!
//! A task owns the connection, so that it is cancelled, drained and reused whenever the caller's
//! future is dropped.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{Deadline, Wake};
use tokio::io::AsyncReadExt;
use tokio::sync::oneshot;

use super::batch::Batch;
use super::handshake::exchange;
use super::pool::Pool;
use crate::client::socket::Socket;
use crate::protocol::Dialect;
use crate::protocol::c10d::{CANCELLED, Opcode, READY};

/// A connection that takes longer to become reusable is closed instead.
const SETTLE_WITHIN: Duration = Duration::from_secs(5);

pub(super) enum Parked {
    Woken(Wake),
    /// There was no connection to send the request on.
    NotSent,
    /// The connection broke, perhaps after the server had the request.
    Lost,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Awaited {
    Keys,
    Barrier,
    Queue,
}

impl Pool {
    pub(super) async fn park(self: &Arc<Self>, request: Batch, awaited: Awaited) -> Parked {
        let (caller, outcome) = oneshot::channel();
        self.spawn(Arc::clone(self).block_for(request, awaited, caller));
        outcome.await.unwrap_or(Parked::Lost)
    }

    async fn block_for(
        self: Arc<Self>,
        request: Batch,
        awaited: Awaited,
        mut caller: oneshot::Sender<Parked>,
    ) {
        let Some(mut pooled) = self.take_connection(awaited != Awaited::Barrier).await else {
            let _ = caller.send(Parked::NotSent);
            return;
        };
        if caller.is_closed() {
            return self.return_connection(pooled);
        }
        if pooled.socket.send(&request.bytes).await.is_err() {
            return;
        }
        drop(request);
        let reply = tokio::select! {
            reply = pooled.socket.read_u8() => Some(reply),
            () = caller.closed() => None,
        };
        let mut must_cancel = true;
        match reply {
            Some(Ok(READY)) if awaited != Awaited::Queue => {
                // First, so that the caller's next wait finds the connection.
                self.return_connection(pooled);
                let _ = caller.send(Parked::Woken(Wake::default()));
                return;
            }
            Some(Ok(READY)) => {
                let (used, was_used) = oneshot::channel();
                let wake = Wake::exclusive(move || used.send(()).unwrap_or(()));
                let _ = caller.send(Parked::Woken(wake));
                must_cancel = was_used.await.is_err();
            }
            Some(_) => return,
            None => {}
        }
        // PyTorch's server goes on waking a connection for every queue that it ever waited on.
        if awaited == Awaited::Queue && self.target.hello.dialect != Dialect::Rankstore {
            return;
        }
        let settling = self.settle(&mut pooled.socket, must_cancel);
        if let Some(Ok(())) = Deadline::after(SETTLE_WITHIN).run(settling).await {
            self.return_connection(pooled);
        }
    }

    /// Our server passes a queue's wake-up on if a cancel follows it, and not after other requests.
    async fn settle(&self, stream: &mut Socket, must_cancel: bool) -> io::Result<()> {
        if !must_cancel {
            let mut batch = Batch::for_server(&self.target.hello);
            batch.fence();
            return exchange(stream, &batch).await.map(drop);
        }
        stream.send(&[Opcode::CancelWait as u8]).await?;
        let mut reply = stream.read_u8().await?;
        if reply == READY {
            // The wait ended before the server saw the cancel.
            reply = stream.read_u8().await?;
        }
        match reply {
            CANCELLED => Ok(()),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
