use store_core::{Error, ErrorKind, Result};

use super::handle::Client;
use super::parking::{Awaited, Parked};
use super::waits::{poll_pauses, rare_pauses};
use crate::protocol::parse_counter;

impl Client {
    /// A failed look is no news, since the barrier's own connection may be sound.
    async fn poll_barrier(&self, key: &str, world_size: u32) {
        let mut pauses = rare_pauses();
        loop {
            pauses.pause().await;
            let count = self.try_get(key).await.ok().flatten();
            if count.and_then(|count| parse_counter(&count)) >= Some(world_size.into()) {
                return;
            }
        }
    }

    pub(super) async fn barrier(&self, key: &str, world_size: u32) -> Result<()> {
        let mut pauses = poll_pauses();
        loop {
            let mut request = self.batch();
            request.barrier(key, world_size.into());
            let parked = tokio::select! {
                parked = self.pool.park(request, Awaited::Barrier) => parked,
                () = self.poll_barrier(key, world_size) => return Ok(()),
            };
            match parked {
                Parked::Woken(_) => return Ok(()),
                Parked::NotSent => {
                    // Fails if the store is gone.
                    self.check(&[key]).await?;
                    pauses.pause().await;
                }
                Parked::Lost => {
                    let message = "the connection was lost at the barrier";
                    let lost = Error::new(ErrorKind::ConnectionLost, message);
                    return Err(self.explain_hang_up(key, lost.with_unknown_outcome()).await);
                }
            }
        }
    }
}
