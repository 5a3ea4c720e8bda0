use std::sync::Arc;

use store_core::backend::{QueueSource, Wake};
use store_core::{Bytes, Result};

use super::Client;
use super::parking::{Awaited, Parked};
use super::waits::poll_pauses;
use crate::wire::Opcode;

impl QueueSource for Client {
    async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.put(Opcode::QueuePush, queue, item).await
    }

    async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        self.life.info().limits().check_key(queue)?;
        let mut batch = self.batch();
        batch.queue_pop(queue);
        Ok(self.send(batch).await?.values.pop())
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        self.life.info().limits().check_key(queue)?;
        let mut batch = self.batch();
        batch.queue_len(queue);
        Ok(self.send(batch).await?.integer()?.unsigned_abs())
    }

    /// It sends only reads, so it outlasts a lost connection.
    async fn until_item(self: &Arc<Self>, queue: &str) -> Result<Wake> {
        let notified = async {
            let mut pauses = poll_pauses();
            loop {
                let mut request = self.batch();
                request.wait(&[queue]);
                if let Parked::Woken(wake) = self.park(request, Awaited::Queue).await {
                    return Ok(wake);
                }
                pauses.pause().await;
                if self.len(queue).await? > 0 {
                    return Ok(Wake::default());
                }
            }
        };
        let polled = async {
            let mut pauses = poll_pauses();
            loop {
                pauses.pause().await;
                if self.len(queue).await? > 0 {
                    return Ok(Wake::default());
                }
            }
        };
        tokio::select! {
            outcome = notified => outcome,
            // A push wakes one taker, who may be slow to pop or, on PyTorch's server, may have left.
            outcome = polled => outcome,
        }
    }
}
