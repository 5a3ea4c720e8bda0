//! Finds the items that are lost: handed out, unfinished, and held by no living worker.
//!
//! One elected worker does so, and the others watch only that one. Two at once do no harm.

use std::time::Duration;

use store_core::Result;
use tokio::time::{Instant, sleep_until};

use super::holdings::{Holding, Holdings};
use super::recovery::Recovery;
use super::run::Run;
use crate::keys::read_json;
use crate::parts::{Election, Observer, Record, look_interval};
use crate::ranges::Ranges;

pub(super) struct Watcher<'a> {
    run: &'a Run,
    holdings: &'a Holdings,
    id: &'a str,
    observer: Observer,
    watched: Vec<String>,
}

impl<'a> Watcher<'a> {
    pub(super) fn new(run: &'a Run, holdings: &'a Holdings, id: &'a str) -> Self {
        Self {
            run,
            holdings,
            id,
            observer: Observer::default(),
            watched: Vec::new(),
        }
    }

    pub(super) fn next_step(&self, pause: Duration) -> Instant {
        (self.observer.next_look(pause, Instant::now().into_std())).into()
    }

    /// Gives the latest record.
    pub(super) async fn step(&mut self) -> Result<Record<Recovery>> {
        let mut record = self.run.recovery().await?;
        if self
            .election(&record)
            .is_some_and(|election| election != Election::Won)
        {
            self.watched = Vec::from_iter(record.watcher.clone());
            self.look().await?;
        }
        if self.election(&record) == Some(Election::Open) {
            let stand = |record: &mut Recovery| record.watcher = Some(self.id.to_owned());
            record = self.try_change(&record, stand).await?;
        }
        match self.election(&record) {
            Some(Election::Won) => self.recover(record).await,
            _ => Ok(record),
        }
    }

    /// There is no election once all items are finished.
    fn election<'r>(&self, record: &'r Recovery) -> Option<Election<'r>> {
        let election = Election::of(record.watcher.as_deref(), self.id, &self.observer);
        (!record.is_all_finished).then_some(election)
    }

    async fn try_change(
        &self,
        record: &Record<Recovery>,
        change: impl FnOnce(&mut Recovery),
    ) -> Result<Record<Recovery>> {
        (record.try_change(&*self.run.store, &self.run.keys.recovery(), change)).await
    }

    async fn look(&mut self) -> Result<()> {
        let liveness = &self.holdings.liveness;
        let look = liveness.look(self.watched.clone()).await?;
        self.observer.observe(look, liveness.ttl);
        Ok(())
    }

    /// Runs `calls` while the looks go on. Otherwise the observer would take slow calls for an outage, and never judge.
    async fn while_looking<T>(&mut self, calls: impl Future<Output = Result<T>>) -> Result<T> {
        let interval = look_interval(self.holdings.liveness.ttl);
        let looking = async {
            loop {
                sleep_until(self.next_step(interval)).await;
                if let Err(error) = self.look().await {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            outcome = calls => outcome,
            error = looking => Err(error),
        }
    }

    async fn recover(&mut self, record: Record<Recovery>) -> Result<Record<Recovery>> {
        let (run, holdings, store) = (self.run, self.holdings, &*self.run.store);
        // The cursor, the holdings and the log are read in the order in which an item passes through them, so
        // that no item is missed on its way.
        let reading = async {
            let cursor: u64 = (read_json(store, &run.keys.cursor()).await?).unwrap_or(0);
            Ok((cursor, holdings.read_all().await?, run.checkpoint().await?))
        };
        let (cursor, workers, mut covered) = self.while_looking(reading).await?;
        if covered.unfinished().next().is_none() {
            let finish = |record: &mut Recovery| record.is_all_finished = true;
            return self.try_change(&record, finish).await;
        }

        let others = workers.iter().map(|(id, _)| id).filter(|id| *id != self.id);
        self.watched = others.cloned().collect();
        self.look().await?;
        let (dead, living): (Vec<_>, Vec<_>) =
            (workers.into_iter()).partition(|(id, _)| self.observer.is_silent(id));
        let dead = Vec::from_iter(dead.iter().map(|(id, _)| &**id));
        self.while_looking(holdings.remove(&dead)).await?;

        if cursor < run.to_do.end.max(record.sequence().end) {
            return Ok(record);
        }
        for (_, holding) in living {
            match holding {
                Holding::Changing => return Ok(record),
                Holding::Items(items) => covered.finished.extend(items),
            }
        }
        let lost = covered.unfinished().take(Recovery::most_ranges(store));
        let lost = Ranges(lost.collect());
        if lost.is_empty() && record.items.is_empty() {
            return Ok(record);
        }
        let hand_out = |record: &mut Recovery| (record.first, record.items) = (cursor, lost);
        self.try_change(&record, hand_out).await
    }
}
