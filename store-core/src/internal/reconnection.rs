use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::backend::{Backoff, Deadline, NO_ANSWER};
use crate::{Endpoint, Error, ErrorKind, Result, StoreInfo, StoreUrl};

/// How long opening goes on in silence.
const QUIET_OPENING: Duration = Duration::from_secs(3);

/// The `reconnect` option of a replicated store. The default outlasts a failover.
pub fn reconnect_window(url: &StoreUrl) -> Result<Duration> {
    Ok((url.duration_option("reconnect")?).unwrap_or(Duration::from_secs(30)))
}

/// A failure that [`Reconnection::persist`] outlasts.
pub fn outage(server: &Endpoint, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unreachable, format!("{server}: {cause}"))
}

/// Carries a handle's requests through outages, and remembers a reset.
#[derive(Debug)]
pub struct Reconnection {
    window: Duration,
    is_opening: AtomicBool,
    /// Why the last attempt failed, until one succeeds.
    outage: Mutex<Option<Error>>,
    reset: OnceLock<Error>,
}

impl Reconnection {
    /// A request is repeated for up to `window` after its first failure.
    pub fn new(window: Duration) -> Self {
        Self {
            window,
            is_opening: AtomicBool::new(false),
            outage: Mutex::default(),
            reset: OnceLock::new(),
        }
    }

    /// Repeats `attempt` while it fails as [`Unreachable`](ErrorKind::Unreachable), so a write must
    /// be deduplicated. If the outcome of any attempt was unknown, the error says so.
    pub async fn persist<T, Attempt>(&self, mut attempt: impl FnMut() -> Attempt) -> Result<T>
    where
        Attempt: Future<Output = Result<T>>,
    {
        let mut pauses = Backoff::new(Duration::from_millis(2), Duration::from_millis(250));
        let (mut window, mut is_in_doubt) = (None::<Deadline>, false);
        let error = loop {
            if let Some(reset) = self.reset.get() {
                break reset.clone();
            }
            let error = match attempt().await {
                Ok(value) => {
                    self.outage.lock().take();
                    return Ok(value);
                }
                Err(error) => error,
            };
            is_in_doubt |= error.outcome_unknown();
            let error = error.with_known_outcome();
            match error.kind() {
                ErrorKind::Unreachable => *self.outage.lock() = Some(error.clone()),
                ErrorKind::StoreReset => break self.reset.get_or_init(|| error).clone(),
                _ => break error,
            }
            let has_run_out = window
                .get_or_insert(Deadline::after(self.window))
                .has_passed();
            if has_run_out && !self.is_opening.load(Ordering::Relaxed) {
                let message = format!("the store was out of service for {:?}", self.window);
                break Error::new(ErrorKind::ConnectionLost, message).with_source(error);
            }
            pauses.pause().await;
        };
        Err(match is_in_doubt {
            true => error.with_unknown_outcome(),
            false => error,
        })
    }

    /// Runs a handle's first requests. They persist until its timeout, since ranks may start before
    /// their store.
    pub async fn open<T>(
        &self,
        info: &StoreInfo,
        opening: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let cause = || match &*self.outage.lock() {
            Some(cause) => cause.to_string(),
            None => NO_ANSWER.to_owned(),
        };
        let warning = async {
            tokio::time::sleep(QUIET_OPENING).await;
            tracing::warn!("still trying to reach {}: {}", info.url(), cause());
            std::future::pending().await
        };
        self.is_opening.store(true, Ordering::Relaxed);
        let deadline = Deadline::for_call(info.timeout());
        let opened = tokio::select! {
            opened = deadline.run(opening) => opened,
            never = warning => never,
        };
        self.is_opening.store(false, Ordering::Relaxed);
        let opened = opened.unwrap_or_else(|| {
            let message = format!(
                "no connection after {:.3}s",
                deadline.elapsed().as_secs_f64()
            );
            Err(Error::new(ErrorKind::Unreachable, message).with_source(cause()))
        });
        opened.map_err(|error| error.with_known_outcome().with_store(info.url()))
    }

    /// Gives a timeout during an outage its cause.
    pub fn explain(&self, error: Error) -> Error {
        match &*self.outage.lock() {
            Some(cause) if error.kind() == ErrorKind::Timeout => error.with_source(cause.clone()),
            _ => error,
        }
    }
}
