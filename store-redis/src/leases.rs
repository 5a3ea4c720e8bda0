//! A client as a source of leases. `leases.lua` has the server's side.

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{Deadline, LeaseClaim, LeaseSource};
use store_core::{Bytes, ErrorKind, Leases, Result, async_trait};

use crate::client::Client;
use crate::failure::unexpected_reply;
use crate::layout::LEASE_SHARD;
use crate::subscriptions::Subscriptions;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) struct RedisLeases {
    pub(crate) client: Arc<Client>,
    pub(crate) subscriptions: Arc<Subscriptions>,
}

impl RedisLeases {
    fn keys(&self) -> Vec<String> {
        self.client.layout().leases().into()
    }

    /// Gives the token, if the claim's holder has the name.
    async fn change(
        &self,
        operation: &str,
        claim: &LeaseClaim,
        value: &[u8],
    ) -> Result<Option<u64>> {
        let holder = claim.holder.to_string();
        let ttl_ms = claim.ttl.as_nanos().div_ceil(1_000_000).to_string();
        let arguments = [
            claim.name.as_bytes(),
            holder.as_bytes(),
            ttl_ms.as_bytes(),
            value,
        ];
        (self
            .client
            .ask_replicated(LEASE_SHARD, operation, self.keys(), &arguments))
        .await
    }

    /// If the caller `is_watching`, changes are announced for as long as this says, and no lease runs out.
    async fn read(&self, prefix: &str, is_watching: bool) -> Result<(Leases, Duration)> {
        let (mut held, mut pause_ms) = (Vec::new(), u64::MAX);
        let mut start = format!("[{prefix}");
        loop {
            let arguments = [
                prefix.as_bytes(),
                start.as_bytes(),
                if is_watching { b"1" } else { b"0" },
            ];
            let (page, has_more, page_pause_ms): (Vec<(String, Bytes)>, bool, u64) = (self
                .client
                .ask(LEASE_SHARD, "lease_list", self.keys(), &arguments))
            .await?;
            pause_ms = pause_ms.min(page_pause_ms);
            let next = page
                .last()
                .filter(|_| has_more)
                .map(|(name, _)| format!("({name}"));
            for (name, record) in page {
                let (token, value) = split_record(&record).ok_or_else(unexpected_reply)?;
                held.push((name, token, value));
            }
            match next {
                Some(next) => start = next,
                None => return Ok((Leases::new(prefix, held), Duration::from_millis(pause_ms))),
            }
        }
    }
}

/// The token and the value in `TOKEN HOLDER VALUE`.
fn split_record(record: &Bytes) -> Option<(u64, Bytes)> {
    let mut fields = record.splitn(3, |byte| *byte == b' ');
    let token = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
    Some((token, record.slice_ref(fields.nth(1)?)))
}

#[async_trait]
impl LeaseSource for RedisLeases {
    async fn with_own_connections(self: Arc<Self>) -> Result<Arc<dyn LeaseSource>> {
        Ok(Arc::new(Self {
            client: Arc::new(self.client.with_own_connections()),
            subscriptions: Arc::new(Subscriptions::new(self.client.settings().reconnect)),
        }))
    }

    async fn acquire(&self, claim: &LeaseClaim) -> Result<Option<u64>> {
        self.change("lease_acquire", claim, &claim.value).await
    }

    async fn renew(&self, claim: &LeaseClaim) -> Result<bool> {
        Ok(self.change("lease_renew", claim, b"").await?.is_some())
    }

    async fn release(&self, claim: &LeaseClaim) -> Result<()> {
        self.change("lease_release", claim, b"").await.map(drop)
    }

    async fn list(&self, prefix: &str) -> Result<Leases> {
        Ok(self.read(prefix, false).await?.0)
    }

    async fn until_change(&self, seen: &Leases) -> Result<()> {
        let [.., channels] = self.client.layout().leases();
        let channel = channels + seen.prefix();
        let woken = match self.subscriptions.listen(&self.client, channel, None).await {
            // Redis 8 refuses a subscription when it is full.
            Err(error) if error.kind() == ErrorKind::Io => {
                tokio::time::sleep(POLL_INTERVAL).await;
                return Ok(());
            }
            woken => woken?,
        };
        let (now, pause) = self.read(seen.prefix(), true).await?;
        if now == *seen {
            Deadline::after(pause).run(woken).await;
        }
        Ok(())
    }
}
