//! Questions to all agents of an attempt, and their answers.
//!
//! Messages are numbered keys, and at rest each agent only waits for the next. They are on the agents' line, or in
//! the job's store if there is no line.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use store_core::backend::{Deadline, borrowed};
use store_core::{Bytes, ErrorKind, PrefixStore, Result, Store, StoreExt};

use crate::dial::dial_tcp;
use crate::render::{shown, some_of};
use crate::report::{JobReport, workers_prefix};

/// The number of a message that was sent lately.
const LATEST: &str = "latest";
const ALARM: &str = "alarm";
const MESSAGES_KEPT: u64 = 64;
/// An agent that is further behind has been frozen, and nobody waits for its answers any more.
const MOST_BEHIND: u64 = 16;
const KEYS_AT_ONCE: usize = 256;
/// A wait is limited, since a message's key is deleted in the end.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// Asks for snapshots. Those of workers that have made progress within the `limit` say no more than that.
    Snapshots {
        limit: Duration,
    },
    /// Asks for snapshots without records, and whether each worker has connected.
    Starts,
    Paces,
    /// Of these ranks, or of all.
    Places {
        ranks: Option<Vec<u32>>,
    },
    Sites {
        ranks: [u32; 2],
        recorder: String,
        group: String,
    },
    /// For each agent's log.
    News(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Node {
    pub(crate) node: u32,
    pub(crate) host: String,
    pub(crate) ranks: (u32, u32),
}

/// The nodes whose workers have started, in order.
#[derive(Debug, Default)]
pub(crate) struct Roster(pub(crate) Vec<Node>);

impl Roster {
    pub(crate) fn of(report: &JobReport) -> Self {
        let nodes = (report.nodes.iter()).filter_map(|node| {
            Some(Node {
                node: node.node,
                host: node.host.clone(),
                ranks: node.ranks?,
            })
        });
        Self(nodes.collect())
    }

    pub(crate) fn node_of(&self, rank: u32) -> Option<&Node> {
        let node = self
            .0
            .get(self.0.partition_point(|node| node.ranks.1 < rank))?;
        (node.ranks.0 <= rank).then_some(node)
    }

    pub(crate) fn host_of(&self, rank: u32) -> &str {
        self.node_of(rank).map_or("unknown", |node| &node.host)
    }

    /// A few of the hosts of these ranks, for people to read.
    pub(crate) fn hosts_of(&self, ranks: &[u32]) -> String {
        let mut hosts = Vec::from_iter(ranks.iter().map(|rank| self.host_of(*rank)));
        hosts.dedup();
        some_of(hosts.iter().map(|host| shown(host)), hosts.len())
    }

    pub(crate) fn nodes_of(&self, ranks: &[u32]) -> Vec<u32> {
        let nodes = ranks
            .iter()
            .filter_map(|rank| Some(self.node_of(*rank)?.node));
        Vec::from_iter(BTreeSet::from_iter(nodes))
    }
}

/// What the agents have answered in time.
pub(crate) struct Answers<T> {
    pub(crate) items: Vec<T>,
    pub(crate) are_all: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Exchange(Arc<dyn Store>);

fn message_key(number: u64) -> String {
    format!("message/{number}")
}

fn answer_key(number: u64, node: u32) -> String {
    format!("answer/{number}/{node}")
}

fn node_key(node: u32) -> String {
    format!("node/{node}")
}

fn parse<T: DeserializeOwned>(bytes: &Option<Bytes>) -> Option<T> {
    serde_json::from_slice(bytes.as_ref()?).ok()
}

impl Exchange {
    pub(crate) fn on_line(line: Arc<dyn Store>) -> Self {
        Self(Arc::new(PrefixStore::new("hang", line)))
    }

    /// `prefix` is that of the attempt's workers.
    pub(crate) fn in_store(store: Arc<dyn Store>, prefix: &str) -> Self {
        let prefix = format!("{prefix}/rankstore-hang");
        Self(Arc::new(PrefixStore::new(&prefix, store)))
    }

    /// For an outsider. A failure is in words.
    pub(crate) async fn reach(store: &Arc<dyn Store>, report: &JobReport) -> Result<Self, String> {
        let offer = report
            .offer
            .as_ref()
            .ok_or("the attempt has not begun yet")?;
        match offer.line {
            Some(_) => Ok(Self::on_line(
                offer.reach(&dial_tcp(), Duration::ZERO).await?.1.store,
            )),
            None => Ok(Self::in_store(
                Arc::clone(store),
                &(workers_prefix(&report.summary.id) + &offer.id),
            )),
        }
    }

    async fn write(&self, key: &str, value: &impl Serialize) -> Result<()> {
        self.0
            .set(key, &serde_json::to_vec(value).unwrap_or_default())
            .await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        match self.0.as_key_deletion() {
            Some(deletion) => deletion.delete_key(key).await.map(drop),
            None => Ok(()),
        }
    }

    /// Says whether the keys have come.
    async fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool> {
        match self.0.wait_for(keys, timeout).await {
            Err(error) if error.kind() == ErrorKind::Timeout => Ok(false),
            waited => waited.map(|()| true),
        }
    }

    async fn read_all<T: DeserializeOwned>(&self, keys: &[String]) -> Result<Vec<T>> {
        let mut values = Vec::new();
        for keys in keys.chunks(KEYS_AT_ONCE) {
            values.extend(self.0.try_multi_get(keys).await?.iter().filter_map(parse));
        }
        Ok(values)
    }

    pub(crate) async fn register(&self, node: &Node) -> Result<()> {
        self.write(&node_key(node.node), node).await
    }

    pub(crate) async fn roster(&self, nodes: u32) -> Result<Roster> {
        self.read_all(&Vec::from_iter((0..nodes).map(node_key)))
            .await
            .map(Roster)
    }

    /// Gives the message's number.
    pub(crate) async fn send(&self, message: &Message) -> Result<u64> {
        // Otherwise an equal message from before would pass for this one, and its old answers too.
        let nonce = RandomState::new().hash_one(());
        let bytes = serde_json::to_vec(&(nonce, message)).unwrap_or_default();
        let mut number = parse::<u64>(&self.0.try_get(LATEST).await?).unwrap_or(0);
        loop {
            number = number.saturating_add(1);
            if self
                .0
                .compare_set(&message_key(number), b"", &bytes)
                .await?
                .is_some_and(|found| found == bytes)
            {
                break;
            }
        }
        self.write(LATEST, &number).await?;
        if let Some(old) = number.checked_sub(MESSAGES_KEPT) {
            self.delete(&message_key(old)).await?;
        }
        Ok(number)
    }

    /// Waits for the message after the `last`, or for a while, and counts on.
    pub(crate) async fn receive(&self, last: &mut u64) -> Result<Option<Message>> {
        let key = message_key(*last + 1);
        self.wait(&[&key], LONGEST_WAIT).await?;
        let values = self.0.try_multi_get(&[&key, LATEST]).await?;
        let latest = values.get(1).and_then(parse::<u64>).unwrap_or(0);
        match values.first() {
            _ if latest.saturating_sub(*last) > MOST_BEHIND => *last = latest - 1,
            Some(message @ Some(_)) => {
                *last += 1;
                return Ok(parse::<(u64, _)>(message).map(|(_, message)| message));
            }
            _ => {}
        }
        Ok(None)
    }

    pub(crate) async fn answer(
        &self,
        number: u64,
        node: u32,
        items: &impl Serialize,
    ) -> Result<()> {
        self.write(&answer_key(number, node), items).await
    }

    pub(crate) async fn forget_answer(&self, number: u64, node: u32) -> Result<()> {
        self.delete(&answer_key(number, node)).await
    }

    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        message: &Message,
        nodes: &[u32],
        patience: Duration,
    ) -> Result<Answers<T>> {
        let (number, deadline) = (self.send(message).await?, Deadline::after(patience));
        let keys = Vec::from_iter(nodes.iter().map(|node| answer_key(number, *node)));
        for keys in keys.chunks(KEYS_AT_ONCE) {
            let keys = borrowed(keys);
            deadline.run(self.wait(&keys, patience)).await.transpose()?;
        }
        let answers = self.read_all::<Vec<T>>(&keys).await?;
        Ok(Answers {
            are_all: answers.len() == nodes.len(),
            items: answers.into_iter().flatten().collect(),
        })
    }

    pub(crate) async fn raise_alarm(&self) -> Result<()> {
        self.0.set(ALARM, b"").await
    }

    /// Says whether one was raised within the `timeout`.
    pub(crate) async fn take_alarm(&self, timeout: Duration) -> Result<bool> {
        let is_raised = self.wait(&[ALARM], timeout.min(LONGEST_WAIT)).await?;
        if is_raised {
            self.delete(ALARM).await?;
        }
        Ok(is_raised)
    }
}

#[cfg(test)]
mod tests {
    use test_support::world::World;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_question_is_asked_anew_though_a_slow_sender_has_set_the_latest_number_back() {
        let exchange = Exchange(World::new(1, false).connect().0);
        assert_eq!(exchange.send(&Message::Paces).await.unwrap(), 1);
        exchange.answer(1, 0, &["old"]).await.unwrap();
        exchange.write(LATEST, &0).await.unwrap();
        let answers = exchange.ask::<String>(&Message::Paces, &[0], Duration::from_secs(1));
        assert!(
            answers
                .await
                .is_ok_and(|answers| answers.items.is_empty() && !answers.are_all)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn an_agent_that_was_frozen_goes_on_with_the_latest_message() {
        let (exchange, mut last) = (Exchange(World::new(1, false).connect().0), 0);
        for number in 1..=100 {
            exchange
                .send(&Message::News(number.to_string()))
                .await
                .unwrap();
        }
        assert_eq!(exchange.receive(&mut last).await.unwrap(), None);
        assert_eq!(
            exchange.receive(&mut last).await.unwrap(),
            Some(Message::News("100".into()))
        );
    }
}
