//! Waits and barriers. No store can wait for an item without taking it, or for a count, so those are polled.

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{Backoff, borrowed};
use store_core::{Error, Result, StoreExt};
use store_proto::server::Origin;
use store_proto::{Reply, parse_counter};
use tokio::sync::Semaphore;

use super::merged::{Merged, Read};
use super::source::Source;
use super::takers::{Lines, TIME_TO_POP};
use super::tickets::Tickets;
use crate::client::Barrier;
use crate::shared_waits::SharedWaits;
use crate::stock::{poll_until_present, unlikely_queue_pauses, unseen_queues};

/// Of the polls for a queue that a wait most likely does not mean. Without a limit their cost would grow with
/// the waits and again with the time that those take, and they would hold up the very reads that end them.
const POLLS_IN_FLIGHT: usize = 8;
/// With those in flight, this makes a thousand polls a second.
const TIME_FOR_A_POLL: Duration = Duration::from_millis(8);

fn quick_pauses() -> Backoff {
    Backoff::new(Duration::from_millis(2), Duration::from_millis(100))
}

pub(super) struct Waits {
    source: Arc<Source>,
    merged: Arc<Merged>,
    /// For each origin.
    shared: [Arc<SharedWaits>; 3],
    /// Those who have arrived at a barrier share one poll of its count.
    barriers: Arc<SharedWaits>,
    polls: Semaphore,
    lines: Arc<Lines>,
    tickets: Tickets,
}

impl Waits {
    pub(super) fn new(source: Arc<Source>, merged: Arc<Merged>) -> Self {
        Self {
            source,
            merged,
            shared: Default::default(),
            barriers: Arc::default(),
            polls: Semaphore::new(POLLS_IN_FLIGHT),
            lines: Arc::default(),
            tickets: Tickets::new(),
        }
    }

    pub(super) async fn wait(self: &Arc<Self>, names: Arc<[String]>, origin: Origin) -> Result<()> {
        let may_be_a_pop = origin == Origin::Stock && names.len() == 1;
        match may_be_a_pop && self.source.store().as_queues().is_some() {
            true => self.wait_in_line(names).await,
            false => self.wait_together(&names, origin).await,
        }
    }

    pub(super) fn note_pop(&self, queue: &str) {
        self.lines.note_pop(queue);
        self.tickets.note_pop(queue);
    }

    async fn wait_together(self: &Arc<Self>, names: &[String], origin: Origin) -> Result<()> {
        let this = Arc::clone(self);
        let start =
            |names: Arc<[Box<str>]>| async move { this.wait_now(&borrowed(&names), origin).await };
        self.shared[origin as usize]
            .join(&borrowed(names), start)
            .await
    }

    async fn wait_now(&self, names: &[&str], origin: Origin) -> Result<()> {
        let store = self.source.store();
        let as_keys = self.source.held(|| store.wait_for(names, Duration::MAX));
        let Some(queues) = unseen_queues(store).filter(|_| origin != Origin::Native) else {
            return as_keys.await;
        };
        let mut pauses = match origin {
            Origin::Taker => quick_pauses(),
            _ => unlikely_queue_pauses(),
        };
        let paced_pause = || {
            let pause = tokio::time::sleep(pauses.next_pause());
            async move {
                pause.await;
                if origin == Origin::Taker {
                    return None;
                }
                let permit = self.polls.acquire().await.ok();
                tokio::time::sleep(TIME_FOR_A_POLL).await;
                permit
            }
        };
        tokio::select! {
            waited = as_keys => return waited,
            () = poll_until_present(store, queues, names, paced_pause) => {}
        }
        if let [queue] = names {
            self.lines.note_queue(queue);
        }
        Ok(())
    }

    /// A stock client's wait for one name, which may be a key's or a queue's.
    async fn wait_in_line(self: &Arc<Self>, names: Arc<[String]>) -> Result<()> {
        let (store, name) = (self.source.store(), &*names[0]);
        let line = self.lines.enter(name);
        self.wait_together(&names, Origin::Stock).await?;
        if Arc::strong_count(&line) > 1 && self.queue_len(&names).await? > 0 {
            self.lines.note_queue(name);
        }
        if !line.is_queue() {
            return Ok(());
        }
        let _turn = line.turn().await;
        let leasing = unseen_queues(store).and(store.as_leasing());
        // An upstream that grants none, as for a name that is too long, still serves this server's own line.
        let ticket = match leasing {
            Some(leasing) => self.tickets.draw(leasing, name).await.ok().flatten(),
            None => None,
        };
        loop {
            self.wait_together(&names, Origin::Taker).await?;
            // The promised items are counted first, so that a pop meanwhile can only leave their number too high.
            let mut promised = line.yet_to_pop();
            if let Some((leasing, ticket)) = leasing.zip(ticket.as_ref()) {
                let ahead = || self.tickets.ahead_of(leasing, name, ticket);
                promised += self.source.held(ahead).await?;
            }
            if self.queue_len(&names).await? > promised {
                line.note_woken();
                if let Some(ticket) = ticket {
                    self.tickets.keep(name, ticket, TIME_TO_POP);
                }
                return Ok(());
            }
            line.until_next_look().await;
        }
    }

    async fn queue_len(&self, name: &Arc<[String]>) -> Result<i64> {
        match (self
            .merged
            .read(Read::QueueLen, Origin::Stock, Arc::clone(name)))
        .await?
        {
            Reply::Number(len) => Ok(len),
            _ => Ok(0),
        }
    }

    pub(super) async fn barrier(self: &Arc<Self>, key: String, world_size: i64) -> Result<()> {
        // Only an arrival there releases those who wait there.
        if let Ok(barrier) = self.source.store().extension::<dyn Barrier>() {
            let world_size = u32::try_from(world_size.max(0)).unwrap_or(u32::MAX);
            return self
                .source
                .held(|| barrier.barrier(&key, world_size, Duration::MAX))
                .await;
        }
        if self.merged.add(key.clone(), 1).await? >= world_size {
            return Ok(());
        }
        let (this, name) = (Arc::clone(self), format!("{world_size}/{key}"));
        let start = |_| async move { this.until_count(key, world_size).await };
        let waited = self.barriers.join(&[&name], start).await;
        waited.map_err(Error::with_unknown_outcome)
    }

    async fn until_count(&self, key: String, wanted: i64) -> Result<()> {
        let (keys, mut pauses) = (Arc::from([key]), quick_pauses());
        loop {
            pauses.pause().await;
            let read = (self
                .merged
                .read(Read::Get, Origin::Native, Arc::clone(&keys)))
            .await?;
            let mut counts = read.values().iter().flatten();
            if counts.any(|count| parse_counter(count).is_some_and(|count| count >= wanted)) {
                return Ok(());
            }
        }
    }
}
