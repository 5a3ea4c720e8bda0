//! The agents' second line: a server on node 0, through which they tell an outage of the store from being cut off.
//!
//! At rest, each agent only waits there for a key. One that has lost the store opens numbered *rounds*. Each agent
//! that sees a round *promises* to start no workers of a later attempt for half a `ttl`, and then says so. Whoever
//! found the round not yet open at some moment knows that all its promises were made after that, so no clocks need
//! agree. A round costs each agent a few requests, however many agents ask.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::backend::Deadline;
use store_core::{Bytes, Error, ErrorKind, Result, Store, StoreExt};
use tokio::time::{Instant, sleep};

use crate::standing::Promises;

/// The number of the latest round.
const LATEST: &str = "latest";
/// The keys of so many rounds are kept.
const ROUNDS_KEPT: u64 = 100;

/// What the line counts of an attempt's nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Count {
    /// Their workers have ended.
    Stopped,
    /// Their workers have succeeded.
    Finished,
    /// They will never join another attempt, and so make no more promises.
    Gone,
}

impl Count {
    fn key(self) -> String {
        format!("{self:?}")
    }
}

/// An agent that needs promises.
pub(crate) trait Asker: Sync {
    /// `Some` while it does, with the outsiders whose promises would count.
    fn asks(&self) -> Option<Vec<String>>;

    fn take(&self, promises: &Promises);
}

/// Until when one agent has promised to start no workers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Promise(Arc<Mutex<Option<Instant>>>);

impl Promise {
    pub(crate) async fn kept(&self) {
        let until = *self.0.lock();
        if let Some(until) = until {
            tokio::time::sleep_until(until).await;
        }
    }
}

/// One agent's end of the line.
#[derive(Clone, Debug)]
pub(crate) struct Line {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) ttl: Duration,
    pub(crate) promise: Promise,
    /// The agent's id, if it is no node of the attempt.
    pub(crate) outsider: Option<String>,
}

/// What one agent knows of the rounds.
#[derive(Default)]
struct Rounds {
    /// The latest in which it has promised, and when it did.
    answered: (u64, Option<Instant>),
    /// For the rounds that may still help: a moment when each was not yet open, and how many nodes had gone by then.
    unopened: BTreeMap<u64, (Instant, u32)>,
}

fn number(value: &Option<Bytes>) -> u64 {
    let text = value
        .as_deref()
        .and_then(|bytes| str::from_utf8(bytes).ok());
    text.and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn round_key(round: u64) -> String {
    format!("round/{round}")
}

fn promised_key(round: u64) -> String {
    format!("promised/{round}")
}

fn outsider_key(id: &str) -> String {
    format!("outsider/{id}")
}

impl Line {
    /// How often an agent looks whether it needs promises, and then whether it has them.
    pub(crate) fn tick(ttl: Duration) -> Duration {
        (ttl / 40).min(Duration::from_millis(250))
    }

    pub(crate) async fn add(&self, count: Count) -> Result<()> {
        self.store.add(&count.key(), 1).await.map(drop)
    }

    pub(crate) async fn read(&self, count: Count) -> Result<u64> {
        Ok(number(&self.store.try_get(&count.key()).await?))
    }

    /// Answers each round, and opens rounds while the `asker` asks.
    pub(crate) async fn attend(&self, asker: Option<&dyn Asker>) -> Infallible {
        let mut rounds = Rounds::default();
        loop {
            let outsiders = asker.and_then(Asker::asks);
            let step =
                Deadline::after(self.ttl).run(self.step(&mut rounds, asker, outsiders.as_deref()));
            let stepped = step
                .await
                .unwrap_or_else(|| Err(Error::new(ErrorKind::Timeout, "no answer")));
            let waited = match stepped {
                Ok(_) if outsiders.is_none() => self.idle(rounds.answered.0, asker).await,
                Ok(has_written) => {
                    sleep(Self::tick(self.ttl) / if has_written { 8 } else { 1 }).await;
                    Ok(())
                }
                Err(error) => Err(error),
            };
            if let Err(error) = waited {
                tracing::debug!("the agents' line fails: {error}");
                sleep(self.ttl / 10).await;
            }
        }
    }

    async fn idle(&self, latest: u64, asker: Option<&dyn Asker>) -> Result<()> {
        let asking = async {
            while asker.and_then(Asker::asks).is_none() {
                sleep(Self::tick(self.ttl)).await;
            }
        };
        // The wait is limited, since the round's key is deleted in the end.
        let (next, longest) = (round_key(latest + 1), 6 * self.ttl);
        let keys = [&*next];
        tokio::select! {
            () = asking => Ok(()),
            opened = self.store.wait_for(&keys, longest) => match opened {
                Err(error) if error.kind() == ErrorKind::Timeout => Ok(()),
                opened => opened,
            },
        }
    }

    /// Reads the line, and then answers or opens a round if that is due. It says whether it did.
    async fn step(
        &self,
        rounds: &mut Rounds,
        asker: Option<&dyn Asker>,
        outsiders: Option<&[String]>,
    ) -> Result<bool> {
        let (sent, lasts) = (Instant::now(), self.ttl / 2);
        rounds
            .unopened
            .retain(|_, (since, _)| sent < *since + lasts);
        let mut keys = vec![LATEST.to_owned(), Count::Gone.key()];
        if let Some(outsiders) = outsiders {
            keys.extend(outsiders.iter().map(|id| outsider_key(id)));
            keys.extend(rounds.unopened.keys().map(|round| promised_key(*round)));
        }
        let values = self.store.try_multi_get(&keys).await?;
        let values = Vec::from_iter(values.iter().map(number));
        let [latest, gone, answers @ ..] = &values[..] else {
            return Ok(false);
        };
        if let (Some(asker), Some(outsiders)) = (asker, outsiders) {
            let (of_outsiders, of_nodes) = answers.split_at(outsiders.len().min(answers.len()));
            let opened = rounds
                .unopened
                .iter()
                .zip(of_nodes)
                .filter(|((round, _), _)| *round <= latest);
            for ((round, (since, gone)), nodes) in opened {
                let heard = outsiders
                    .iter()
                    .zip(of_outsiders)
                    .filter(|(_, answered)| *answered >= round);
                asker.take(&Promises {
                    // The rest of a promise is the time to stop the workers.
                    until: (*since + lasts - self.ttl / 8).into_std(),
                    nodes: *nodes as u32 + gone,
                    outsiders: heard.map(|(id, _)| id.clone()).collect(),
                });
            }
        }
        let next = latest.saturating_add(1);
        rounds.unopened.insert(next, (sent, *gone as u32));

        if *latest > rounds.answered.0 {
            rounds.answered = (*latest, Some(Instant::now()));
            *self.promise.0.lock() = Some(Instant::now() + lasts);
            match &self.outsider {
                Some(id) => {
                    self.store
                        .set(&outsider_key(id), latest.to_string().as_bytes())
                        .await
                }
                None => self.store.add(&promised_key(*latest), 1).await.map(drop),
            }?;
            return Ok(true);
        }
        let is_due = (rounds.answered.1).is_none_or(|answered| answered.elapsed() >= self.ttl / 16);
        match outsiders.is_some() && is_due {
            true => self.open(next).await.map(|()| true),
            false => Ok(false),
        }
    }

    /// The number moves first, so whoever reads an older one knows that nobody has seen this round.
    async fn open(&self, round: u64) -> Result<()> {
        let before = if round == 1 {
            String::new()
        } else {
            (round - 1).to_string()
        };
        (self
            .store
            .compare_set(LATEST, before.as_bytes(), round.to_string().as_bytes()))
        .await?;
        self.store.set(&round_key(round), b"").await?;
        if let (Some(old), Some(deletion)) =
            (round.checked_sub(ROUNDS_KEPT), self.store.as_key_deletion())
        {
            deletion.delete_key(&round_key(old)).await?;
            deletion.delete_key(&promised_key(old)).await?;
        }
        Ok(())
    }
}
