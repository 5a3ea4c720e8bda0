//! Sits out an upstream that is away, and gives up one that is lost.

use std::sync::atomic::Ordering;
use std::time::Duration;

use store_core::backend::{Backoff, Deadline};
use store_core::{Error, ErrorKind, Result};

use super::connect::stored_epoch;
use super::state::{Health, Upstream};
use crate::protocol::names::{EPOCH, name};
use crate::protocol::{JOIN_KEY, parse_counter};
use crate::status::UpstreamStatus;

const PROBE_INTERVAL: Duration = Duration::from_secs(2);

fn may_pass(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Timeout | ErrorKind::Unreachable | ErrorKind::ConnectionLost
    )
}

impl Upstream {
    /// Repeats a request that has not been applied, until the upstream is back or lost. A stock client
    /// never reconnects, but sits through a stall.
    pub(super) async fn held<T, Attempt>(&self, mut attempt: impl FnMut() -> Attempt) -> Result<T>
    where
        Attempt: Future<Output = Result<T>>,
    {
        let mut pauses = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
        loop {
            match attempt().await {
                Err(error)
                    if may_pass(&error) && !error.outcome_unknown() && self.loss().is_none() =>
                {
                    pauses.pause().await
                }
                outcome => return outcome,
            }
        }
    }

    pub(in crate::server) fn loss(&self) -> Option<Error> {
        match &*self.health.lock() {
            Health::Lost(cause) => Some(cause.clone()),
            Health::Up | Health::Away(_) => None,
        }
    }

    /// Also catches up with what other servers and direct handles have done to this server's own keys.
    async fn probe(&self) -> Result<()> {
        let joined = match &self.root {
            Some(root) => root.ranks_joined().await?,
            None => {
                let join_key = name(JOIN_KEY);
                let (has_epoch, joined) =
                    tokio::try_join!(self.store.check(&[EPOCH]), self.store.try_get(&join_key))?;
                if !has_epoch {
                    // Else a replica that starts would choose another. If this fails, the next probe tries.
                    let _ = stored_epoch(&*self.store, self.hello.epoch).await;
                }
                joined.and_then(|count| parse_counter(&count)).unwrap_or(0)
            }
        };
        self.ranks_joined.store(joined, Ordering::Relaxed);
        Ok(())
    }

    /// Probes it for ever. `on_change` is called when it is lost, or is back after that.
    pub(in crate::server) async fn monitor(&self, on_change: impl Fn(Option<&Error>)) {
        let timeout = self.store.info().timeout();
        let mut patience = Deadline::for_call(timeout);
        loop {
            tokio::time::sleep(PROBE_INTERVAL).await;
            let probed = Deadline::after(PROBE_INTERVAL).run(self.probe()).await;
            let silence = || {
                Err(Error::new(ErrorKind::Timeout, "it does not answer")
                    .with_store(self.store.info().url()))
            };
            let health = match probed.unwrap_or_else(silence) {
                Ok(()) => {
                    patience = Deadline::for_call(timeout);
                    Health::Up
                }
                Err(cause) if cause.kind() == ErrorKind::StoreReset || patience.has_passed() => {
                    Health::Lost(cause)
                }
                Err(cause) => Health::Away(cause),
            };
            match (
                std::mem::replace(&mut *self.health.lock(), health.clone()),
                &health,
            ) {
                (Health::Up, Health::Away(cause)) => {
                    tracing::warn!("the upstream is away, so requests are held: {cause}")
                }
                (Health::Up | Health::Away(_), Health::Lost(cause)) => {
                    tracing::error!("the upstream is lost, so all clients are dropped: {cause}")
                }
                (Health::Away(_) | Health::Lost(_), Health::Up) => {
                    tracing::info!("the upstream is back")
                }
                _ => continue,
            }
            on_change(self.loss().as_ref());
        }
    }

    pub(in crate::server) fn status(&self, requests: usize) -> UpstreamStatus {
        let (state, cause) = match &*self.health.lock() {
            Health::Up => ("up", None),
            Health::Away(cause) => ("away", Some(cause.to_string())),
            Health::Lost(cause) => ("lost", Some(cause.to_string())),
        };
        UpstreamStatus {
            url: self.store.info().url().into(),
            state: state.into(),
            cause,
            requests: requests as u64,
        }
    }
}
