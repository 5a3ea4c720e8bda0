use store_core::backend::Wake;
use store_core::{Bytes, Result};

use super::handle::Client;
use super::parking::{Awaited, Parked};
use super::waits::poll_pauses;

impl Client {
    pub(super) async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let mut batch = self.batch();
        batch.queue_pop(queue);
        Ok(self.send(batch).await?.values.pop())
    }

    pub(super) async fn len(&self, queue: &str) -> Result<u64> {
        let mut batch = self.batch();
        batch.queue_len(queue);
        Ok(self.send(batch).await?.integer()?.unsigned_abs())
    }

    /// It sends only reads, so it outlasts a lost connection.
    pub(super) async fn until_item(&self, queue: &str) -> Result<Wake> {
        let notified = async {
            let mut pauses = poll_pauses();
            loop {
                let mut request = self.batch();
                request.wait(&[queue]);
                if let Parked::Woken(wake) = self.pool.park(request, Awaited::Queue).await {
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
