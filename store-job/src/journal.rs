//! What one agent has seen of its job's attempts. It logs their causes, and keeps the stored history up to date.
//!
//! The watcher writes the history as it changes, and each agent adds what is missing as it leaves. So the history
//! outlasts any agent, and a store that comes back empty.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_coord::supervised::{Monitor, News};
use store_core::backend::Deadline;
use store_core::text::{counted, escaped};
use store_core::{Error, ErrorKind, Result};

use crate::cause::{Cause, CauseKind};
use crate::hang::LastStall;
use crate::history::{Entry, History};
use crate::run::Run;

/// An agent that leaves does not wait long for a store that is away.
const TIME_TO_SAVE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct Journal {
    id: String,
    monitor: Monitor,
    seen: Arc<Mutex<Seen>>,
    is_due: Arc<tokio::sync::Notify>,
}

#[derive(Default)]
struct Seen {
    news: Option<News>,
    history: History,
}

/// The lines for an agent's log, when the record has gone from `before` to `news`.
fn changes(before: &News, news: &News) -> Vec<String> {
    let (earlier, run) = (Run::from_state(&before.state), Run::from_state(&news.state));
    let mut lines = Vec::new();
    let is_new = |entry: &Entry| {
        earlier
            .entries()
            .all(|known| (known.attempt, &known.cause) != (entry.attempt, &entry.cause))
    };
    for Entry { attempt, cause, .. } in run.entries().filter(is_new) {
        let Some(cause) = cause else { continue };
        lines.push(format!("attempt {attempt} of the job has ended: {cause}"));
        if let (CauseKind::WorkerFailed | CauseKind::Stalled, Some(most), None) =
            (cause.kind, run.max_restarts, run.ended)
        {
            lines.push(format!(
                "the job has used {} of its {}",
                run.restarts,
                counted(most.into(), "restart")
            ));
        }
    }
    if let Some((attempt, loss)) = news.loss.as_ref().filter(|_| news.loss != before.loss) {
        let is_its_cause = |entry: Entry| {
            entry.attempt == *attempt && entry.cause.as_ref().is_some_and(Cause::is_loss)
        };
        if !run.entries().any(is_its_cause) {
            lines.push(format!("since attempt {attempt} ended, {loss}"));
        }
    }
    let is_new = |host: &&str| earlier.hosts.bad().all(|known| known != *host);
    for host in run.hosts.bad().filter(is_new) {
        lines.push(format!(
            "{host} counts as a bad host, and gets a seat only if the job cannot do without it"
        ));
    }
    lines
}

impl Journal {
    pub(crate) fn new(id: &str, monitor: Monitor) -> Self {
        Self {
            id: id.to_owned(),
            monitor,
            seen: Arc::default(),
            is_due: Arc::default(),
        }
    }

    /// Takes in the latest record, and gives that.
    pub(crate) fn catch_up(&self) -> Option<News> {
        let seen = &mut *self.seen.lock();
        let news = self.monitor.news()?;
        if seen.news.as_ref() != Some(&news) {
            let lines = seen.news.iter().flat_map(|before| changes(before, &news));
            lines.for_each(|line| tracing::warn!("{}", escaped(&line)));
            seen.history.merge(Run::from_state(&news.state).entries());
            seen.news = Some(news.clone());
        }
        Some(news)
    }

    pub(crate) fn note_stall(&self, attempt: u64, stall: LastStall) {
        let run = Run::from_state(&self.catch_up().unwrap_or_default().state);
        let entry = run
            .entries()
            .last()
            .filter(|entry| entry.attempt == attempt);
        let stall = Some(stall);
        (self.seen.lock().history).merge(entry.map(|entry| Entry { stall, ..entry }));
        self.is_due.notify_one();
    }

    async fn save(&self) -> Result<()> {
        let mut history = self.seen.lock().history.clone();
        history.save(&*self.monitor.store(), &self.id).await?;
        (self.seen.lock().history).merge(history.attempts().iter().cloned());
        Ok(())
    }

    /// Follows the record for ever.
    pub(crate) async fn keep(self) {
        let is_due = &self.is_due;
        let following = async {
            loop {
                let news = self.catch_up();
                if news.as_ref().is_some_and(|news| news.is_watcher) {
                    is_due.notify_one();
                }
                self.monitor.other_news(news.as_ref()).await;
            }
        };
        let saving = async {
            loop {
                is_due.notified().await;
                while let Err(error) = self.save().await {
                    if matches!(
                        error.kind(),
                        ErrorKind::Unsupported | ErrorKind::CorruptData
                    ) {
                        return tracing::warn!("this job's history is not kept: {error}");
                    }
                    tracing::debug!("the job's history is not saved yet: {error}");
                    tokio::time::sleep(self.monitor.ttl() / 2).await;
                }
            }
        };
        tokio::join!(following, saving);
    }

    /// Saves what this agent knows, and logs the history of this launch unless nothing has gone wrong in it.
    pub(crate) async fn close(&self) {
        let Some(news) = self.catch_up() else { return };
        if self.monitor.status().out_of_touch < self.monitor.ttl() {
            let saved = Deadline::after(TIME_TO_SAVE).run(self.save()).await;
            if let Err(error) = saved.unwrap_or_else(|| Err(Error::timeout(TIME_TO_SAVE))) {
                tracing::debug!("the job's history is left to the other agents: {error}");
            }
        }
        let launched = Run::from_state(&news.state).launched.unwrap_or_default();
        let history = self.seen.lock().history.of_launch(launched);
        if history
            .attempts()
            .iter()
            .any(|entry| entry.cause.is_some() || entry.stall.is_some())
        {
            tracing::warn!("the job's attempts:\n{history}");
        }
    }
}
