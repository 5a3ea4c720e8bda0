//! A session as a source of leases. A lease belongs to its holder's number, and so outlives any session.

use std::sync::Arc;

use store_core::backend::{LeaseClaim, LeaseSource};
use store_core::{Bytes, Leases, Result, async_trait};
use store_proto::LeaseDigest;

use super::session::Field::{Key, Raw};
use super::session::Session;
use store_proto::names::KEY_PREFIX;
use store_proto::native::Op;

impl Session {
    async fn on_lease(&self, op: Op, claim: &LeaseClaim, value: Option<&[u8]>) -> Result<u64> {
        let (holder, ttl_ms) = (
            claim.holder.to_le_bytes(),
            claim.ttl.as_micros().div_ceil(1000),
        );
        let fields = Vec::from_iter(
            [Key(&claim.name), Raw(&holder)]
                .into_iter()
                .chain(value.map(Raw)),
        );
        Ok(self.call(op, ttl_ms as i64, fields).await?.count())
    }
}

/// One whose name is not UTF-8 is left out, since no call could name it.
fn listed(strings: &[Option<Bytes>]) -> Option<(String, u64, Bytes)> {
    let [Some(name), Some(token), Some(value)] = strings else {
        return None;
    };
    let name = str::from_utf8(name).ok()?.strip_prefix(KEY_PREFIX)?;
    Some((
        name.to_owned(),
        u64::from_le_bytes(token[..].try_into().ok()?),
        value.clone(),
    ))
}

#[async_trait]
impl LeaseSource for Session {
    async fn with_own_connections(self: Arc<Self>) -> Result<Arc<dyn LeaseSource>> {
        let socket = self.target.reconnect().await?;
        Ok(Arc::new(Self::start(
            socket,
            Arc::clone(&self.target),
            None,
        )))
    }

    async fn acquire(&self, claim: &LeaseClaim) -> Result<Option<u64>> {
        let token = self
            .on_lease(Op::AcquireLease, claim, Some(&claim.value))
            .await?;
        Ok((token != 0).then_some(token))
    }

    async fn renew(&self, claim: &LeaseClaim) -> Result<bool> {
        Ok(self.on_lease(Op::RenewLease, claim, None).await? != 0)
    }

    async fn release(&self, claim: &LeaseClaim) -> Result<()> {
        self.on_lease(Op::ReleaseLease, claim, None).await.map(drop)
    }

    async fn list(&self, prefix: &str) -> Result<Leases> {
        let mut held = Vec::new();
        self.on_pages(Op::ListLeases, prefix, |page| {
            held.extend(page.values.chunks(3).filter_map(listed))
        })
        .await?;
        Ok(Leases::new(prefix, held))
    }

    async fn until_change(&self, seen: &Leases) -> Result<()> {
        let digest = LeaseDigest::of(seen.iter().map(|(_, token, _)| token));
        let [count, highest_token] = [digest.count, digest.highest_token].map(u64::to_le_bytes);
        self.call(
            Op::WatchLeases,
            0,
            [Key(seen.prefix()), Raw(&count), Raw(&highest_token)],
        )
        .await
        .map(drop)
    }
}
