//! Waits and barriers. No store can wait for an item without taking it, or for a count, so those are polled.

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::Backoff;
use store_core::internal::{absent, borrowed, from_first_absent};
use store_core::{Error, Queues, Result, StoreExt};
use tokio::sync::SemaphorePermit;

use super::request::{Asker, Read};
use super::state::Upstream;
use crate::Barrier;
use crate::internal::unseen_queues;
use crate::protocol::parse_counter;

/// Of the polls for a queue that a wait most likely does not mean. Without a limit their cost would grow with
/// the waits and again with the time that those take, and they would hold up the very reads that end them.
pub(super) const POLLS_IN_FLIGHT: usize = 8;
/// Which makes a thousand a second.
const TIME_FOR_A_POLL: Duration = Duration::from_millis(8);

fn quick_pauses() -> Backoff {
    Backoff::new(Duration::from_millis(2), Duration::from_millis(100))
}

impl Upstream {
    /// The upstream's queues, if `asker` means them too and the upstream's own waits do not see them.
    fn unseen_queues(&self, asker: Asker) -> Option<&dyn Queues> {
        unseen_queues(&*self.store).filter(|_| asker != Asker::Native)
    }

    pub(super) async fn are_present(&self, names: &[&str], asker: Asker) -> Result<bool> {
        match self.unseen_queues(asker) {
            Some(queues) => Ok(from_first_absent(&*self.store, queues, names)
                .await?
                .is_empty()),
            None => self.store.check(names).await,
        }
    }

    pub(super) async fn presence(&self, keys: &[String]) -> Result<Vec<bool>> {
        let absent = absent(&*self.store, keys).await?;
        Ok(keys.iter().map(|key| !absent.contains(key)).collect())
    }

    pub(super) async fn wait(self: &Arc<Self>, names: &[String], asker: Asker) -> Result<()> {
        let this = Arc::clone(self);
        let start =
            |names: Arc<[Box<str>]>| async move { this.wait_now(&borrowed(&names), asker).await };
        self.waits[asker as usize]
            .join(&borrowed(names), start)
            .await
    }

    async fn wait_now(&self, names: &[&str], asker: Asker) -> Result<()> {
        let as_keys = self.held(|| self.store.wait_for(names, Duration::MAX));
        let Some(queues) = self.unseen_queues(asker) else {
            return as_keys.await;
        };
        let mut pauses = match asker {
            Asker::Taker => quick_pauses(),
            // It most likely waits for keys.
            _ => Backoff::new(Duration::from_millis(20), Duration::from_secs(2)),
        };
        let polling = async {
            let mut left = names;
            // Failures are left for the other wait to report.
            while !left.is_empty() {
                pauses.pause().await;
                let _permit = match asker {
                    Asker::Taker => None,
                    _ => self.paced_poll().await,
                };
                let [name] = names else {
                    left = (from_first_absent(&*self.store, queues, left).await).unwrap_or(left);
                    continue;
                };
                if queues.queue_len(name).await.is_ok_and(|len| len > 0) {
                    return self.lines.note_queue(name);
                }
            }
        };
        tokio::select! {
            waited = as_keys => waited,
            () = polling => Ok(()),
        }
    }

    async fn paced_poll(&self) -> Option<SemaphorePermit<'_>> {
        let permit = self.polls.acquire().await.ok();
        tokio::time::sleep(TIME_FOR_A_POLL).await;
        permit
    }

    pub(super) async fn barrier(self: &Arc<Self>, key: String, world_size: i64) -> Result<()> {
        // Only an arrival there releases those who wait there.
        if let Ok(barrier) = self.store.extension::<dyn Barrier>() {
            let world_size = u32::try_from(world_size.max(0)).unwrap_or(u32::MAX);
            return self
                .held(|| barrier.barrier(&key, world_size, Duration::MAX))
                .await;
        }
        if self.add(key.clone(), 1).await? >= world_size {
            return Ok(());
        }
        let (this, name) = (Arc::clone(self), format!("{world_size}/{key}"));
        let start = |_| async move { this.until_count(key, world_size).await };
        let waited = self.barriers.join(&[&name], start).await;
        waited.map_err(Error::with_unknown_outcome)
    }

    async fn until_count(self: &Arc<Self>, key: String, wanted: i64) -> Result<()> {
        let (keys, mut pauses) = (Arc::from([key]), quick_pauses());
        loop {
            pauses.pause().await;
            let read = (self.read(Read::Get, Asker::Native, Arc::clone(&keys))).await?;
            let mut counts = read.values().iter().flatten();
            if counts.any(|count| parse_counter(count).is_some_and(|count| count >= wanted)) {
                return Ok(());
            }
        }
    }
}
