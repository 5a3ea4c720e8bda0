//! The task's life: one step after another, on one store after another.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{pending, select_all};
use store_core::backend::Deadline;
use store_core::{Error, ErrorKind, Result};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::keys::log_cleanup_error;
use crate::membership::record::Stored;
use crate::membership::state::{Departure, has_left};
use crate::membership::tidying::delete_under;
use crate::membership::watcher::Watcher;
use crate::parts::{Observer, look_interval};

use super::state::{Task, may_pass};

use super::key_wait::KeyWait;

/// A watcher lets this much time pass between its steps, so that a crowd's answers are read together.
const WATCHER_PAUSE: Duration = Duration::from_millis(10);
/// Most changes of the record wake its readers. For the others, such as a new spare, they read it this often.
const RECORD_INTERVAL: Duration = Duration::from_millis(2500);

impl Task {
    pub(in crate::membership) async fn run(mut self) {
        let stopped = loop {
            let error = match self.run_on_this_store().await {
                Ok(()) => break Ok(()),
                Err(error) => error,
            };
            let Some(job) = self
                .settings
                .job
                .clone()
                .filter(|_| error.kind() == ErrorKind::StoreReset)
            else {
                break Err(error);
            };
            tracing::warn!("the store has lost its data, so this node writes its part again");
            self.shared
                .view
                .send_modify(|view| view.trouble = Some(error));
            let (lost, mut requests) = (
                Arc::clone(&self.liveness.store),
                self.shared.requests.subscribe(),
            );
            let reopening = async {
                loop {
                    match (job.reopen)().await {
                        Ok(store) => return store,
                        Err(_) => sleep(look_interval(self.settings.ttl)).await,
                    }
                }
            };
            self.liveness.store = tokio::select! {
                store = reopening => store,
                _ = requests.wait_for(|requests| requests.departure.is_some()) => break Ok(()),
            };
            (self.observer, self.watcher) = (Observer::default(), None);
            tokio::spawn(async move { lost.close().await });
        };
        let cause = stopped.clone().err().unwrap_or_else(has_left);
        self.place.iter().for_each(|place| place.end(&cause));
        self.shared
            .view
            .send_modify(|view| view.stopped = Some(stopped));
    }

    /// Ends with its departure, or with a failure that will not pass.
    async fn run_on_this_store(&mut self) -> Result<()> {
        let (liveness, id, mut requests) = (
            self.liveness.clone(),
            self.id.clone(),
            self.shared.requests.subscribe(),
        );
        let (has_begun, mut begun) = watch::channel(false);
        let beating = async {
            loop {
                match liveness.begin(&id).await {
                    Ok(heartbeat) => {
                        has_begun.send_replace(true);
                        match liveness.keep(&id, heartbeat).await {}
                    }
                    Err(error) if may_pass(&error) => sleep(look_interval(liveness.ttl)).await,
                    Err(error) => return error,
                }
            }
        };
        let taking_part = async {
            let following = async {
                let _ = begun.wait_for(|has_begun| *has_begun).await;
                self.follow().await
            };
            let departure = tokio::select! {
                biased;
                requests = requests.wait_for(|requests| requests.departure.is_some()) => {
                    requests.ok().and_then(|requests| requests.departure.clone())
                }
                Err(error) = following => return Err(error),
            };
            // After that, the others have found out by themselves.
            let deadline = Deadline::for_call(liveness.ttl.min(liveness.store.info().timeout()));
            let departed = deadline
                .run(self.depart(departure.unwrap_or(Departure::Leave)))
                .await;
            departed.unwrap_or_else(|| {
                Err(Error::timeout(deadline.elapsed()).with_store(liveness.store.info().url()))
            })
        };
        let outcome = tokio::select! {
            biased;
            error = beating => Err(error),
            outcome = taking_part => outcome,
        };
        let tidying = async {
            self.tidy().await?;
            match outcome {
                Ok(()) => self.delete_store_if_last().await,
                Err(_) => Ok(()),
            }
        };
        log_cleanup_error(Deadline::grace().run(tidying).await.transpose());
        outcome
    }

    async fn tidy(&self) -> Result<()> {
        self.liveness.forget(&[&self.id]).await?;
        match self.known.as_ref().map(|known| &known.record) {
            // Each member does this, after its own last write. Only the first finds much.
            Some(record) if record.outcome.is_some() => {
                delete_under(self.store(), &self.keys.run(record.run)).await
            }
            _ => Ok(()),
        }
    }

    async fn follow(&mut self) -> Result<Infallible> {
        let (mut requests, mut waits) = (self.shared.requests.subscribe(), Vec::<KeyWait>::new());
        let interval = look_interval(self.settings.ttl);
        let record_interval = RECORD_INTERVAL.min(self.settings.ttl / 4);
        let (mut has_news, mut next_read) = (true, Instant::now());
        loop {
            has_news |= requests.has_changed().unwrap_or(true);
            requests.mark_unchanged();
            let must_read = has_news || self.watcher.is_some() || next_read <= Instant::now();
            if must_read {
                next_read = Instant::now() + record_interval;
            }
            has_news = true;
            let stepped = self.step(must_read).await;
            self.publish(stepped.as_ref().err());
            match stepped {
                Err(error) if may_pass(&error) => {
                    tracing::debug!("a step of the membership failed: {error}");
                    sleep(interval / 4).await;
                    continue;
                }
                stepped => stepped?,
            }
            let mut keys = Vec::from_iter(
                self.known
                    .iter()
                    .map(|known| known.record.round_over_key(&self.keys)),
            );
            let mut due =
                Instant::from_std(self.observer.next_look(interval, Instant::now().into_std()));
            if let Some(watcher) = &self.watcher {
                keys.extend(watcher.log.awaited_keys());
                keys.dedup();
                due = self
                    .observer
                    .next_look(
                        Watcher::look_interval(self.settings.ttl),
                        Instant::now().into_std(),
                    )
                    .into();
                due = watcher
                    .next_decision
                    .map_or(due, |decision| decision.min(due));
                sleep(WATCHER_PAUSE).await;
            }
            waits.retain(|wait| keys.contains(&wait.0));
            keys.retain(|key| waits.iter().all(|wait| wait.0 != *key));
            waits.extend(
                keys.into_iter()
                    .map(|key| KeyWait::new(&self.liveness.store, key)),
            );
            let news = waits.iter_mut().map(|wait| wait.came().boxed());
            tokio::select! {
                biased;
                _ = requests.changed() => {}
                _ = select_all(news.chain([pending().boxed()])) => {}
                () = sleep_until(due) => has_news = false,
            }
        }
    }

    fn publish(&self, trouble: Option<&Error>) {
        self.shared.view.send_modify(|view| {
            (view.place, view.trouble) = (self.place.clone(), trouble.cloned());
            if trouble.is_none() {
                view.last_contact = Some(Instant::now());
            }
            if let Some(Stored { record, .. }) = &self.known {
                view.came_late.get_or_insert(record.finished > 0);
                view.running = record.running().map(|formed| formed.size);
                (view.waiting, view.finished, view.outcome) =
                    (record.waiting, record.finished, record.outcome.clone());
                view.log = Some((
                    Arc::clone(&self.liveness.store),
                    record.next_keys(&self.keys),
                    record.round.clone(),
                ));
            }
        });
    }

    /// Acts on the record until there is nothing to change.
    async fn step(&mut self, must_read: bool) -> Result<()> {
        let unread = self.known.clone().filter(|_| !must_read);
        let mut stored = match unread {
            Some(known) => match self.watch(&known).await? {
                Some(changed) => self.restored_if_older(Some(changed)).await?,
                None => return Ok(()),
            },
            None => self.read_record().await?,
        };
        loop {
            stored = match self.known {
                Some(_) => stored,
                None => match self.enter(stored).await? {
                    Some(agreed) => agreed,
                    None => return Ok(()),
                },
            };
            self.adopt(&stored).await?;
            self.publish(None);
            let asked = self.shared.requests.borrow().clone();
            match self.act(&asked, &stored).await? {
                Some(changed) => stored = self.restored_if_older(Some(changed)).await?,
                None => return Ok(()),
            }
        }
    }
}
