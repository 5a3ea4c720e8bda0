use std::time::Duration;

use tokio::time::Instant;

use super::race::Race;
use crate::{Error, Result};

/// A longer timeout counts as none, which keeps all arithmetic on instants in range.
const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

/// The time for a last look. It is short of the contract's second so that a caller which allows
/// [`WHOLE_GRACE`] gets the result of that look.
const LAST_LOOK: Duration = Duration::from_millis(800);
const WHOLE_GRACE: Duration = Duration::from_millis(950);

/// How long closing waits for a store that gives no sign of life. A process that is done should end.
const CLOSING: Duration = Duration::from_secs(5);

/// The moment by which a call must end. No timeout overflows it, and [`Duration::MAX`] means never.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    started: Instant,
    timeout: Duration,
}

impl Deadline {
    /// The deadline `timeout` from now.
    pub fn after(timeout: Duration) -> Self {
        Self {
            started: Instant::now(),
            timeout,
        }
    }

    /// The deadline of a call that does not wait for others. However short `timeout` is, the call
    /// gets its grace to be tried once.
    pub fn for_call(timeout: Duration) -> Self {
        Self::after(timeout.max(LAST_LOOK))
    }

    /// The deadline, from now, for a step of closing that the store may never answer.
    #[doc(hidden)]
    pub fn for_closing(timeout: Duration) -> Self {
        Self::for_call(timeout.min(CLOSING))
    }

    /// The deadline, from now, for cancelling and diagnosing a call that has timed out.
    pub fn grace() -> Self {
        Self::after(LAST_LOOK)
    }

    /// This deadline, put off by the grace that the contract allows.
    #[must_use]
    pub fn with_grace(self) -> Self {
        Self {
            timeout: self.timeout.saturating_add(WHOLE_GRACE),
            ..self
        }
    }

    /// The time since the call began.
    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// The time left: zero once passed, and [`Duration::MAX`] if there is no deadline.
    pub fn remaining(&self) -> Duration {
        if self.timeout >= FOREVER {
            return Duration::MAX;
        }
        self.timeout.saturating_sub(self.elapsed())
    }

    /// Whether no time is left.
    pub fn has_passed(&self) -> bool {
        self.remaining().is_zero()
    }

    /// Runs `future` until the deadline, and gives `None` if it did not finish. It is polled at
    /// least once.
    pub fn run<F: Future>(self, future: F) -> impl Future<Output = Option<F::Output>> {
        let passing = async move {
            if self.timeout >= FOREVER {
                return std::future::pending().await;
            }
            tokio::time::sleep_until(self.started + self.timeout).await;
        };
        Race {
            work: future,
            // Otherwise a future that always uses up its task's budget would never time out.
            limit: tokio::task::coop::unconstrained(passing),
        }
    }

    /// Runs a call that waits for others. If `waiting` has not ended in time, `last_look` gets the call's
    /// grace to find the answer. If that finds none, the timeout passes through `describe`.
    ///
    /// With a timeout of zero, only `last_look` runs.
    pub(crate) async fn wait<T>(
        self,
        waiting: impl Future<Output = Result<T>>,
        last_look: impl Future<Output = Result<Option<T>>>,
        describe: impl FnOnce(Error) -> Error,
    ) -> Result<T> {
        if !self.timeout.is_zero()
            && let Some(outcome) = self.run(waiting).await
        {
            return outcome;
        }
        let timeout = match Self::grace().run(last_look).await.transpose()? {
            Some(Some(found)) => return Ok(found),
            Some(None) => Error::timeout(self.elapsed()),
            None => Error::timeout(self.elapsed()).unanswered(),
        };
        Err(describe(timeout))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_future_that_is_never_idle_times_out() {
        let busy = async {
            loop {
                tokio::task::coop::consume_budget().await;
            }
        };
        assert_eq!(
            Deadline::after(Duration::from_millis(1)).run(busy).await,
            None::<()>
        );
    }
}
