//! The [`Leasing`](crate::Leasing) of a handle, from a [`LeaseSource`].

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{oneshot, watch};

use super::connections::Connections;
use super::holding::{HeldLeases, Holding, Lease, Status};
use super::renewal::Renewal;
use super::snapshot::Leases;
use super::source::{LeaseClaim, LeaseSource};
use super::thread::renewal_runtime;
use crate::handle::{Deadline, OpenHandle};
use crate::remote::unique_number;
use crate::{Error, ErrorKind, Result};

/// Every backend can count this far.
const LONGEST_TTL: Duration = Duration::from_secs(365 * 24 * 60 * 60);

pub(crate) struct Leaser {
    pub(crate) source: Arc<dyn LeaseSource>,
    connections: Arc<Connections>,
    held: HeldLeases,
}

impl Leaser {
    pub(crate) fn new(source: Arc<dyn LeaseSource>) -> Self {
        Self {
            connections: Arc::new(Connections::new(Arc::clone(&source))),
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
        handle: &Arc<OpenHandle>,
    ) -> Result<Option<Lease>> {
        let shortest = self.source.min_ttl();
        if !(shortest..=LONGEST_TTL).contains(&ttl) {
            let message = format!(
                "a ttl of {ttl:?} is outside this store's range, from {shortest:?} to a year"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let runtime = renewal_runtime()?;
        // It is there from the start, so that dropping this call releases what is granted.
        let mut lease = Lease {
            holding: Arc::new(Holding(watch::Sender::new(Status::Acquiring))),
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
            handle: Arc::clone(handle),
        };
        let (report, granted) = oneshot::channel();
        runtime.spawn(renewal.run(report));
        let closed = |_| Error::new(ErrorKind::Closed, "the handle is closed");
        Ok(granted.await.map_err(closed)??.map(|token| {
            lease.token = token;
            lease
        }))
    }

    pub(crate) async fn changed(&self, seen: &Leases, timeout: Duration) -> Result<Leases> {
        let look =
            async || Ok(Some(self.source.list(seen.prefix()).await?).filter(|now| now != seen));
        let (deadline, watching) = (Deadline::after(timeout), async {
            loop {
                if let Some(now) = look().await? {
                    return Ok(now);
                }
                self.source.until_change(seen).await?;
            }
        });
        if !timeout.is_zero()
            && let Some(outcome) = deadline.run(watching).await
        {
            return outcome;
        }
        let last_look: Option<Result<_>> = Deadline::grace().run(look()).await;
        let timeout = Error::timeout(deadline.elapsed());
        match last_look {
            Some(now) => now?.ok_or_else(|| timeout.with_source("no lease changed")),
            None => Err(timeout.unanswered()),
        }
    }

    pub(crate) async fn close(&self) {
        self.held.release_all().await;
        self.connections.close().await;
    }
}
