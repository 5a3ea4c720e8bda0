//! Sits out an upstream that is away, and gives up one that is lost.

use std::time::Duration;

use store_core::backend::{Backoff, Deadline};
use store_core::{Error, ErrorKind, Result};

use super::names::EPOCH;
use super::state::{Health, Upstream};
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

    /// Probes it for ever. `on_change` is called when it is lost, or is back after that.
    pub(in crate::server) async fn monitor(&self, on_change: impl Fn(Option<&Error>)) {
        let timeout = self.store.info().timeout();
        let mut patience = Deadline::for_call(timeout);
        loop {
            tokio::time::sleep(PROBE_INTERVAL).await;
            let probed = Deadline::after(PROBE_INTERVAL)
                .run(self.store.check(&[EPOCH]))
                .await;
            let silence = || {
                Err(Error::new(ErrorKind::Timeout, "it does not answer")
                    .with_store(self.store.info().url()))
            };
            let health = match probed.unwrap_or_else(silence) {
                Ok(_) => {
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
