use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::call::{Backoff, Deadline};
use crate::{Error, ErrorKind, Result, StoreInfo, StoreUrl};

/// How long opening goes on in silence.
const QUIET_OPENING: Duration = Duration::from_secs(3);
/// The default window outlasts the failover of a replicated store.
const DEFAULT_WINDOW: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
/// The longest pause is what a rank can lose when its store starts late.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// The error for a failure that may pass, such as a refused or broken connection. Its kind,
/// [`Unreachable`](ErrorKind::Unreachable), is what makes a [`Reconnection`] try again.
pub fn outage(
    server: impl std::fmt::Display,
    cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> Error {
    Error::new(ErrorKind::Unreachable, server.to_string()).with_source(cause)
}

/// Carries a handle's requests through outages, and remembers that its store was reset.
///
/// ```
/// # use store_core::backend::{Reconnection, outage};
/// # #[tokio::main] async fn main() -> store_core::Result<()> {
/// let reconnection = Reconnection::from_url(&"demo://host?reconnect=5s".parse()?)?;
/// let mut replies = vec![Ok(7), Err(outage("host", "connection refused"))];
/// assert_eq!(reconnection.retry(|| std::future::ready(replies.pop().unwrap())).await?, 7);
///
/// let sending = |()| async { Err::<(), _>(outage("host", "connection reset")) };
/// let written = reconnection.once(|| async { Ok(()) }, sending).await;
/// assert!(written.unwrap_err().outcome_unknown());
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Reconnection {
    window: Duration,
    is_opening: AtomicBool,
    /// Why the last attempt failed, until one succeeds.
    outage: Mutex<Option<Error>>,
    epoch: OnceLock<Vec<u8>>,
    reset: OnceLock<Error>,
}

impl Reconnection {
    /// A request is repeated for up to `window` after its first failure.
    pub fn new(window: Duration) -> Self {
        Self {
            window,
            is_opening: AtomicBool::new(false),
            outage: Mutex::default(),
            epoch: OnceLock::new(),
            reset: OnceLock::new(),
        }
    }

    /// With the URL's option `reconnect` as the window, or 30 s.
    pub fn from_url(url: &StoreUrl) -> Result<Self> {
        Ok(Self::new(
            url.duration_option("reconnect")?.unwrap_or(DEFAULT_WINDOW),
        ))
    }

    /// For how long a request is repeated.
    pub fn window(&self) -> Duration {
        self.window
    }

    /// Call it on each new connection, with an id that the store keeps exactly as long as its data.
    /// Once that differs from the first, this and every request fail as
    /// [`StoreReset`](ErrorKind::StoreReset).
    pub fn check_epoch(&self, epoch: &[u8]) -> Result<()> {
        if self.epoch.get_or_init(|| epoch.to_vec()) != epoch {
            let message = "the server was restarted and its data is gone; open the store again";
            let _ = self.reset.set(Error::new(ErrorKind::StoreReset, message));
        }
        self.reset.get().cloned().map_or(Ok(()), Err)
    }

    /// For a write that must not be repeated. It retries `connect`, and calls `send` once. If that
    /// meets an [`outage`], the outcome is unknown.
    pub async fn once<C, T, Connecting, Sending>(
        &self,
        connect: impl FnMut() -> Connecting,
        send: impl FnOnce(C) -> Sending,
    ) -> Result<T>
    where
        Connecting: Future<Output = Result<C>>,
        Sending: Future<Output = Result<T>>,
    {
        let sent = send(self.retry(connect).await?).await;
        sent.map_err(|error| match error.kind() {
            ErrorKind::Unreachable => {
                let lost = Error::new(ErrorKind::ConnectionLost, "the answer to a write was lost");
                lost.with_source(error.with_known_outcome())
                    .with_unknown_outcome()
            }
            ErrorKind::StoreReset => self.reset.get_or_init(|| error).clone(),
            _ => error,
        })
    }

    /// Repeats `attempt` while it fails with an [`outage`]. That suits a read, and a write that the
    /// store deduplicates. If the outcome of any attempt was unknown, the error says so.
    ///
    /// After an attempt fails as [`StoreReset`](ErrorKind::StoreReset), all later ones do.
    pub async fn retry<T, Attempt>(&self, mut attempt: impl FnMut() -> Attempt) -> Result<T>
    where
        Attempt: Future<Output = Result<T>>,
    {
        let mut pauses = Backoff::new(SHORTEST_PAUSE, LONGEST_PAUSE);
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

    /// For a read that the server may hold for long. It retries `connect`, and starts afresh whenever
    /// `send` meets an [`outage`], so each outage has a whole window.
    pub async fn wait<C, T, Connecting, Sending>(
        &self,
        mut connect: impl FnMut() -> Connecting,
        mut send: impl FnMut(C) -> Sending,
    ) -> Result<T>
    where
        Connecting: Future<Output = Result<C>>,
        Sending: Future<Output = Result<T>>,
    {
        let mut pauses = Backoff::new(SHORTEST_PAUSE, LONGEST_PAUSE);
        loop {
            match send(self.retry(&mut connect).await?).await {
                Err(error) if error.kind() == ErrorKind::Unreachable => pauses.pause().await,
                Err(error) if error.kind() == ErrorKind::StoreReset => {
                    return Err(self.reset.get_or_init(|| error).clone());
                }
                outcome => return outcome,
            }
        }
    }

    /// Runs a handle's first requests. They are retried until its timeout, since ranks may start
    /// before their store, and the cause is logged after 3 s.
    pub async fn open<T>(
        &self,
        info: &StoreInfo,
        opening: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let last_cause = || self.outage.lock().clone();
        let warning = async {
            tokio::time::sleep(QUIET_OPENING).await;
            let cause = last_cause().map_or("no answer".to_owned(), |cause| cause.to_string());
            tracing::warn!("still trying to reach {}: {cause}", info.url());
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
            let error = Error::new(ErrorKind::Unreachable, message);
            Err(match last_cause() {
                Some(cause) => error.with_source(cause),
                None => error.unanswered(),
            })
        });
        opened.map_err(|error| error.with_known_outcome().with_store(info.url()))
    }

    /// Gives a timeout during an outage its cause. It is for [`Driver::explain`](crate::backend::Driver::explain).
    pub fn explain(&self, error: Error) -> Error {
        match &*self.outage.lock() {
            Some(cause) if error.kind() == ErrorKind::Timeout => error.with_source(cause.clone()),
            _ => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_wait_outlasts_cuts_that_are_further_apart_than_the_window() {
        let reconnection = Reconnection::new(Duration::from_secs(1));
        let mut cuts = 0;
        let held = |()| {
            cuts += 1;
            let reply = if cuts > 3 {
                Ok(7)
            } else {
                Err(outage("host", "cut"))
            };
            async {
                tokio::time::sleep(Duration::from_secs(60)).await;
                reply
            }
        };
        assert_eq!(reconnection.wait(|| ready(Ok(())), held).await.unwrap(), 7);
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_fails_once_the_server_is_away_for_the_window() {
        let reconnection = Reconnection::new(Duration::from_secs(1));
        let refused = || ready(Err::<(), _>(outage("host", "refused")));
        let error = reconnection.wait(refused, |()| ready(Ok(()))).await;
        assert_eq!(error.unwrap_err().kind(), ErrorKind::ConnectionLost);
    }
}
