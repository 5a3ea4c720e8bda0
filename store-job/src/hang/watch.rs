//! One agent's part in finding hangs: it counts its workers' collectives, raises the alarm, and answers questions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use serde_json::{Value, json};
use store_core::Result;
use tokio::time::{Instant, sleep};

use super::deadlock::Deadlock;
use super::exchange::{Exchange, Message, Node};
use super::limits::StallLimits;
use super::observer::Observer;
use super::place::Place;
use super::probe::Workers;
use super::stall::named;
use crate::attempt::Attempt;

const ANSWERS_AT_ONCE: usize = 8;
/// An asker has read an answer long before so many more are given.
const ANSWERS_KEPT: usize = 16;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A longer time between two ticks means that the agent itself was stopped.
const LONGEST_TICK: Duration = Duration::from_secs(3);

pub(crate) struct Watch {
    exchange: Exchange,
    node: Node,
    workers: Arc<dyn Workers>,
    observers: Vec<Observer>,
}

/// What the alarm has been told of one worker.
#[derive(Clone, Copy, Default)]
struct Told {
    /// How long it had been still when it was last examined.
    examined_at: Duration,
    is_waiting: bool,
}

impl Told {
    /// Says whether the judge should look, since the worker has long been waiting, or has gone on after a long time.
    async fn update(&mut self, observer: &Observer, limit: Duration) -> bool {
        if observer.still() < limit {
            return !std::mem::take(self).examined_at.is_zero();
        }
        if self.is_waiting || observer.still() < self.examined_at.saturating_add(limit) {
            return false;
        }
        let snapshot = observer.snapshot(limit).await;
        if snapshot.still >= limit {
            (self.examined_at, self.is_waiting) = (snapshot.still, snapshot.is_waiting());
        }
        self.is_waiting
    }
}

impl Watch {
    /// `None` if there are no workers.
    pub(crate) fn new(
        exchange: Exchange,
        node: u32,
        host: &str,
        world_size: u32,
        workers: Arc<dyn Workers>,
    ) -> Option<Self> {
        let ranks = workers.ranks();
        Some(Self {
            exchange,
            node: Node {
                node,
                host: host.to_owned(),
                ranks: (*ranks.first()?, *ranks.last()?),
            },
            observers: ranks
                .iter()
                .map(|rank| Observer::new(*rank, world_size, Arc::clone(&workers)))
                .collect(),
            workers,
        })
    }

    pub(crate) async fn run(self, attempt: Arc<Attempt>, deadlock: Deadlock) {
        let limits = attempt.meeting().stall_limits;
        tokio::join!(
            self.serve(),
            self.count(limits, &attempt),
            self.mention_missing_probes(limits),
            deadlock.watch(&self.observers, &attempt)
        );
    }

    async fn count(&self, limits: StallLimits, attempt: &Attempt) {
        let Some(limit) = limits.first() else { return };
        let (mut told, mut is_due) = (vec![Told::default(); self.observers.len()], false);
        let mut last = Instant::now();
        loop {
            tokio::time::sleep_until(last + limits.tick()).await;
            let elapsed = std::mem::replace(&mut last, Instant::now()).elapsed();
            let is_paused = attempt.hold().is_some();
            let changes = self
                .observers
                .iter()
                .zip(&mut told)
                .map(async |(observer, told)| {
                    observer.tick(elapsed.min(LONGEST_TICK)).await;
                    if is_paused {
                        observer.excuse();
                    }
                    told.update(observer, limit).await
                });
            is_due |= join_all(changes).await.contains(&true);
            is_due = is_due && self.exchange.raise_alarm().await.is_err();
        }
    }

    async fn mention_missing_probes(&self, limits: StallLimits) {
        let Some(restart) = limits.restart else {
            return;
        };
        sleep(restart.min(Duration::from_secs(30))).await;
        let ranks = Vec::from_iter(
            self.workers
                .ranks()
                .into_iter()
                .filter(|rank| !self.workers.has_probe(*rank)),
        );
        if !ranks.is_empty() {
            tracing::warn!(
                "stall_restart cannot see the waits of {}: a probe gets only into a Python that the agent starts itself, and that has rankstore installed",
                named(&ranks)
            );
        }
    }

    async fn serve(&self) {
        while self.exchange.register(&self.node).await.is_err() {
            sleep(RETRY_PAUSE).await;
        }
        let messages = futures_util::stream::unfold(0, async |mut last| {
            loop {
                match self.exchange.receive(&mut last).await {
                    Ok(Some(message)) => return Some(((last, message), last)),
                    Ok(None) => {}
                    Err(_) => sleep(RETRY_PAUSE).await,
                }
            }
        });
        let given = parking_lot::Mutex::new(VecDeque::new());
        let answer = async |number, message| -> Result<()> {
            let Some(items) = self.items(message).await else {
                return Ok(());
            };
            self.exchange.answer(number, self.node.node, &items).await?;
            let old = {
                let mut given = given.lock();
                given.push_back(number);
                (given.len() > ANSWERS_KEPT)
                    .then(|| given.pop_front())
                    .flatten()
            };
            match old {
                Some(old) => self.exchange.forget_answer(old, self.node.node).await,
                None => Ok(()),
            }
        };
        let answer = &answer;
        let answering =
            messages.for_each_concurrent(ANSWERS_AT_ONCE, |(number, message)| async move {
                if let Err(error) = answer(number, message).await {
                    tracing::debug!("a question about the workers stays unanswered: {error}");
                }
            });
        answering.await;
    }

    /// `None` if the message needs no answer from this node.
    async fn items(&self, message: Message) -> Option<Value> {
        let all = self.observers.iter();
        Some(match message {
            Message::Snapshots { limit } => {
                json!(join_all(all.map(|one| one.snapshot(limit))).await)
            }
            Message::Starts => json!(join_all(all.map(Observer::start)).await),
            Message::Paces => json!(Vec::from_iter(
                join_all(all.map(Observer::pace))
                    .await
                    .into_iter()
                    .flatten()
            )),
            Message::Places { ranks } => json!(places(self.among(ranks.as_deref())?).await),
            Message::Sites {
                ranks,
                recorder,
                group,
            } => {
                let asked = self
                    .among(Some(&ranks))?
                    .into_iter()
                    .map(|one| one.sites(&recorder, &group));
                json!(Vec::from_iter(join_all(asked).await.into_iter().flatten()))
            }
            Message::News(text) => {
                // The judge has logged it already, also if the line is down.
                if self.node.node != 0 {
                    tracing::warn!("{text}");
                }
                return None;
            }
        })
    }

    fn among(&self, ranks: Option<&[u32]>) -> Option<Vec<&Observer>> {
        let is_asked = |one: &&Observer| ranks.is_none_or(|ranks| ranks.contains(&one.rank));
        Some(Vec::from_iter(self.observers.iter().filter(is_asked)))
            .filter(|asked| !asked.is_empty())
    }
}

/// Each place once, with its ranks.
async fn places(observers: Vec<&Observer>) -> Vec<(Place, Vec<u32>)> {
    let places = join_all(observers.iter().map(|one| one.place())).await;
    super::stacks::grouped(
        places
            .into_iter()
            .zip(observers.iter().map(|one| vec![one.rank])),
    )
}
