use std::pin::pin;

use tokio::sync::watch;

use crate::{Error, Result};

/// The work of leaving a store, in a task of its own. That way it is done once, whether the handle
/// is closed, closed twice or dropped, and also if `close` is cancelled.
#[derive(Debug)]
pub(crate) struct CloseTask(watch::Receiver<Option<Result<()>>>);

impl CloseTask {
    /// Spawns `leaving`. If `stuck` ends first, callers get its error, while `leaving` goes on for as long
    /// as the process does. Both should begin by awaiting
    /// [`Lifecycle::closed`](crate::backend::Lifecycle::closed).
    pub(crate) fn spawn(
        leaving: impl Future<Output = Result<()>> + Send + 'static,
        stuck: impl Future<Output = Error> + Send + 'static,
    ) -> Self {
        let (report, outcome) = watch::channel(None);
        tokio::spawn(async move {
            let mut leaving = pin!(leaving);
            tokio::select! {
                biased;
                left = &mut leaving => return drop(report.send_replace(Some(left))),
                error = stuck => drop(report.send_replace(Some(Err(error)))),
            }
            report.send_replace(Some(leaving.await));
        });
        Self(outcome)
    }

    /// What [`Store::close`](crate::Store::close) returns.
    pub(crate) async fn finished(&self) -> Result<()> {
        match self.0.clone().wait_for(Option::is_some).await {
            Ok(outcome) => outcome.clone().unwrap_or(Ok(())),
            // The runtime is gone, and with it all that the task held.
            Err(_) => Ok(()),
        }
    }
}
