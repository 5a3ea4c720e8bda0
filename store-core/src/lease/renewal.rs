//! The task that acquires a lease, renews it and releases it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

use super::connections::RenewalConnections;
use super::holding::{Holding, Status};
use super::source::{LeaseClaim, LeaseSource};
use crate::call::{Deadline, Effect, Lifecycle, overdue};
use crate::{ErrorKind, Result};

/// A lease is renewed so many times in its `ttl`, and each renewal has that long to be answered.
const RENEWALS: u32 = 4;
/// The holder gives up this part of the `ttl` early, for clocks that drift and timers that are late.
const MARGIN: u32 = 20;
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Closes a handle once that and all its leases are dropped.
pub(super) struct OpenHandle(pub(super) Lifecycle);

impl Drop for OpenHandle {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub(super) struct Renewal {
    pub(super) connections: Arc<RenewalConnections>,
    pub(super) claim: LeaseClaim,
    pub(super) holding: Arc<Holding>,
    pub(super) handle: Arc<OpenHandle>,
}

impl Renewal {
    pub(super) async fn run(self, granted: oneshot::Sender<Result<Option<u64>>>) {
        let holding = async {
            let requests = AtomicUsize::new(0);
            let acquired = self.acquire(&requests).await;
            let is_held = matches!(acquired, Ok(Some(_)));
            // One copy of the request may have been granted what another was refused.
            let is_refused = matches!(acquired, Ok(None)) && requests.into_inner() == 1;
            let _ = granted.send(acquired);
            if is_held {
                self.keep().await;
            }
            is_refused
        };
        let is_refused = tokio::select! {
            biased;
            _ = self.holding.until(|status| matches!(status, Status::Releasing)) => false,
            is_refused = holding => is_refused,
        };
        self.holding.begin_release();
        let released = if is_refused {
            Ok(())
        } else {
            self.release().await
        };
        self.holding.status.send_replace(Status::Ended(released));
    }

    fn interval(&self) -> Duration {
        self.claim.ttl / RENEWALS
    }

    /// Counts from when the request was `sent`. A lease that its holder may have seen lost stays so.
    fn extend(&self, sent: Instant) {
        self.holding.status.send_if_modified(|status| {
            if !status.is_lost() {
                *status = Status::HeldUntil(sent + self.claim.ttl - self.claim.ttl / MARGIN);
            }
            false
        });
    }

    async fn acquire(&self, requests: &AtomicUsize) -> Result<Option<u64>> {
        let send = |source: Arc<dyn LeaseSource>| async move {
            requests.fetch_add(1, Ordering::Relaxed);
            Ok((Instant::now(), source.acquire(&self.claim).await?))
        };
        loop {
            let (sent, token) = self.connections.hedge(self.interval(), send).await?;
            // A grant that was long on its way has little time left, so it is asked for again.
            if token.is_none() || sent.elapsed() < self.claim.ttl / 2 {
                self.extend(sent);
                return Ok(token);
            }
        }
    }

    /// Ends when the lease is lost.
    async fn keep(&self) {
        loop {
            let Status::HeldUntil(end) = self.holding.status.borrow().clone() else {
                return;
            };
            sleep_until(end - (self.claim.ttl - self.interval() - self.claim.ttl / MARGIN)).await;
            if !self.holding.is_renewed() {
                sleep_until(end).await;
                // The holder learns of the loss, and the name is left to run out.
                self.holding.status.send_modify(|_| {});
                return std::future::pending().await;
            }
            let renewing = Deadline::after(end.saturating_duration_since(Instant::now()));
            match renewing.run(self.renew()).await.flatten() {
                Some(sent) if Instant::now() < end => self.extend(sent),
                _ => return,
            }
        }
    }

    /// Tries until the store answers, and gives the time at which the renewal was sent.
    async fn renew(&self) -> Option<Instant> {
        let send = |source: Arc<dyn LeaseSource>| async move {
            let sent = Instant::now();
            Ok(source.renew(&self.claim).await?.then_some(sent))
        };
        loop {
            match self.connections.attempt(self.interval(), send).await {
                Ok(sent) => return sent,
                Err(error) if error.kind() == ErrorKind::StoreReset => return None,
                Err(error) => {
                    tracing::debug!("cannot renew the lease {:?}: {error}", self.claim.name)
                }
            }
            sleep(LONGEST_PAUSE.min(self.interval() / 4)).await;
        }
    }

    async fn release(&self) -> Result<()> {
        // After its `ttl`, there is nothing left to release.
        let deadline = Deadline::for_call(self.handle.0.info().timeout().min(self.claim.ttl));
        let send = |source: Arc<dyn LeaseSource>| async move { source.release(&self.claim).await };
        let releasing = self.connections.until_answered(self.interval(), send);
        (deadline.run(releasing).await).unwrap_or_else(|| Err(overdue(&deadline, Effect::Write)))
    }
}
