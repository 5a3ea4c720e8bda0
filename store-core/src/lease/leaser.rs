//! The [`Leasing`](crate::Leasing) of a handle, from a [`LeaseSource`].

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::connections::RenewalConnections;
use super::holding::{HeldLeases, Holding, Lease};
use super::renewal::{OpenHandle, Renewal};
use super::snapshot::Leases;
use super::source::{LeaseClaim, LeaseSource};
use crate::call::{Deadline, Lifecycle};
use crate::remote::unique_number;
use crate::{Error, ErrorKind, Result};

/// Every backend can count this far.
const LONGEST_TTL: Duration = Duration::from_secs(365 * 24 * 60 * 60);

pub(crate) struct Leaser {
    source: Arc<dyn LeaseSource>,
    handle: Arc<OpenHandle>,
    connections: Arc<RenewalConnections>,
    held: HeldLeases,
}

impl Leaser {
    pub(crate) fn new(source: Arc<dyn LeaseSource>, life: &Lifecycle) -> Self {
        Self {
            handle: Arc::new(OpenHandle(life.share())),
            connections: Arc::new(RenewalConnections::new(Arc::clone(&source))),
            source,
            held: HeldLeases::default(),
        }
    }

    /// It has no deadline.
    pub(crate) async fn acquire(
        &self,
        name: &str,
        value: &[u8],
        ttl: Duration,
    ) -> Result<Option<Lease>> {
        let shortest = self.source.min_ttl();
        if !(shortest..=LONGEST_TTL).contains(&ttl) {
            let message = format!(
                "a ttl of {ttl:?} is outside this store's range, from {shortest:?} to a year"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let runtime = self.source.runtime()?;
        // The lease is there from the start, so that dropping this call releases what is granted.
        let mut lease = Lease {
            holding: Arc::new(Holding::new(runtime.clone())),
            token: 0,
        };
        self.held.add(&lease);
        let renewal = Renewal {
            connections: Arc::clone(&self.connections),
            claim: LeaseClaim {
                name: name.to_owned(),
                value: Bytes::copy_from_slice(value),
                ttl,
                holder: (unique_number() >> 1).max(1),
            },
            holding: Arc::clone(&lease.holding),
            handle: Arc::clone(&self.handle),
        };
        let (report, granted) = oneshot::channel();
        runtime.spawn(renewal.run(report));
        let closed = |_| Error::new(ErrorKind::Closed, "the handle is closed");
        Ok(granted.await.map_err(closed)??.map(|token| {
            lease.token = token;
            lease
        }))
    }

    pub(crate) async fn list(&self, prefix: &str) -> Result<Leases> {
        self.source.list(prefix).await
    }

    pub(crate) async fn changed(&self, seen: &Leases, timeout: Duration) -> Result<Leases> {
        let look = async || Ok(Some(self.list(seen.prefix()).await?).filter(|now| now != seen));
        let watching = async {
            loop {
                if let Some(now) = look().await? {
                    return Ok(now);
                }
                self.source.until_change(seen).await?;
            }
        };
        let describe = |timeout: Error| match timeout.is_unanswered() {
            true => timeout,
            false => timeout.with_source("no lease changed"),
        };
        (Deadline::after(timeout).wait(watching, look(), describe)).await
    }

    pub(crate) async fn close(&self) {
        self.held.release_all().await;
        self.connections.close().await;
    }
}
