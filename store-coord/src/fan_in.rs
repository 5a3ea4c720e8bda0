//! Each send draws a ticket from its round's counter, and is stored under that number. So the server
//! finds senders that it does not know, with no listing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use store_core::backend::{Backoff, Deadline};
use store_core::{Bytes, Error, ErrorKind, Result, Store};

use crate::records::{
    await_long, corrupt, each, from_json, invalid, log_untidy, pack, read_json, read_long, stem,
    tidy, tidy_long, to_json, unpack, within, write_long,
};

/// Added to a round's counter to close it.
const CLOSED: i64 = 1 << 40;
/// How soon the server notices a lower fan-in, or a ticket whose sender was slow.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// What the server's function is given: by sender, the values by name.
pub type Contributions = BTreeMap<String, BTreeMap<String, Bytes>>;

/// What became of a [`send`](FanIn::send).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "the round may have been missed"]
pub enum Delivery {
    /// The round was open. If more senders came than it needs, [`RoundResult::senders`] says who
    /// counted.
    Sent,
    /// The round had closed, so this send is not used, though an earlier one may be. The result can
    /// still be read.
    Missed,
}

/// The outcome of a round.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoundResult {
    /// What the server's function gave.
    pub value: Bytes,
    /// Those whose values it was given, sorted.
    pub senders: Vec<String>,
}

/// The rounds whose results are kept.
#[derive(Default, Serialize, Deserialize)]
struct Shelf {
    /// Rounds below this have been removed.
    floor: u64,
    rounds: VecDeque<u64>,
}

struct Ticket {
    sender: String,
    values: BTreeMap<String, Bytes>,
}

/// The rounds of a parameter server. In each, one server waits for `fan_in` distinct senders,
/// whichever they are, and publishes one result.
///
/// Rounds are numbered by the caller, upwards. Their state outlasts a run, so put something new in
/// the name, such as [`Group::id`](crate::Group::id).
///
/// ```
/// # use store_coord::*;
/// # #[tokio::main] async fn main() -> store_core::Result<()> {
/// # let store = std::sync::Arc::new(store_hash::HashStore::new());
/// let rounds = FanIn::new(store, "gradients", 2)?;
/// assert_eq!(rounds.send(0, "a", &[("w", &[3])]).await?, Delivery::Sent);
/// assert_eq!(rounds.send(0, "b", &[("w", &[4])]).await?, Delivery::Sent);
/// rounds.serve(0, |all| Ok(vec![all.values().map(|values| values["w"][0]).sum()])).await?;
/// assert_eq!(rounds.send(0, "c", &[("w", &[5])]).await?, Delivery::Missed);
/// assert_eq!(rounds.recv(0).await?.value[0], 7);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct FanIn {
    store: Arc<dyn Store>,
    name: String,
    fan_in: u32,
    rounds_kept: usize,
    timeout: Duration,
}

fn check_fan_in(fan_in: u32) -> Result<u32> {
    (fan_in > 0)
        .then_some(fan_in)
        .ok_or_else(|| invalid("the fan-in must be at least 1"))
}

impl FanIn {
    /// A handle for a sender or the server. Only the server's `fan_in` matters.
    pub fn new(store: Arc<dyn Store>, name: &str, fan_in: u32) -> Result<Self> {
        Ok(Self {
            timeout: store.info().timeout(),
            store,
            name: name.to_owned(),
            fan_in: check_fan_in(fan_in)?,
            rounds_kept: 8,
        })
    }

    /// The deadline of each call. The default is the store's.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How many results the server keeps for late readers. The default is 8, and the least is 1.
    #[must_use]
    pub fn with_rounds_kept(mut self, rounds: usize) -> Self {
        self.rounds_kept = rounds.max(1);
        self
    }

    fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}", stem("fan-in", &self.name))
    }

    fn round_key(&self, round: u64, name: impl std::fmt::Display) -> String {
        self.key(format_args!("{round}/{name}"))
    }

    async fn shelf(&self) -> Result<Shelf> {
        Ok(read_json(&*self.store, &self.key("kept"))
            .await?
            .unwrap_or_default())
    }

    /// Changes the fan-in, for the round that is open and for later ones. Any process may.
    pub async fn set_fan_in(&self, fan_in: u32) -> Result<()> {
        let (key, fan_in) = (self.key("fan-in"), to_json(&check_fan_in(fan_in)?));
        within(&*self.store, self.timeout, self.store.set(&key, &fan_in)).await
    }

    /// Sends named values. Sending again in one round replaces them all and counts once, so a call
    /// that failed can be repeated.
    pub async fn send(
        &self,
        round: u64,
        sender: &str,
        values: &[(&str, &[u8])],
    ) -> Result<Delivery> {
        let store = &*self.store;
        let sending = async {
            if round < self.shelf().await?.floor {
                return Ok(Delivery::Missed);
            }
            let ticket = store.add(&self.round_key(round, "tickets"), 1).await?;
            if ticket >= CLOSED {
                return Ok(Delivery::Missed);
            }
            let fields = values
                .iter()
                .flat_map(|(name, value)| [name.as_bytes(), value]);
            let message = pack([sender.as_bytes()].into_iter().chain(fields));
            let keys = write_long(store, &self.round_key(round, ticket), &message).await?;
            let Some(used) = read_json::<Vec<i64>>(store, &self.round_key(round, "used")).await?
            else {
                return Ok(Delivery::Sent);
            };
            // The server may have tidied up before this was written.
            tidy(store, &keys).await;
            Ok(if used.contains(&ticket) {
                Delivery::Sent
            } else {
                Delivery::Missed
            })
        };
        within(store, self.timeout, sending).await
    }

    /// Waits for a round's result. One that is no longer kept fails as
    /// [`Expired`](ErrorKind::Expired).
    pub async fn recv(&self, round: u64) -> Result<RoundResult> {
        let (store, key) = (&*self.store, self.round_key(round, "result"));
        let expiry = async {
            let mut pauses = Backoff::new(Duration::from_secs(1), Duration::from_secs(16));
            loop {
                if let Err(error) = self.check_kept(round).await {
                    return error;
                }
                pauses.pause().await;
            }
        };
        let receiving = async {
            tokio::select! {
                biased;
                result = await_long(store, &key) => decode_result(result?),
                error = expiry => Err(error),
            }
        };
        let received = within(store, self.timeout, receiving).await;
        received.map_err(|error| match error.kind() {
            ErrorKind::Timeout => {
                error.with_source(format!("round {round} of {:?} has no result", self.name))
            }
            _ => error,
        })
    }

    async fn check_kept(&self, round: u64) -> Result<()> {
        match self.shelf().await?.floor {
            floor if round >= floor => Ok(()),
            floor => {
                let message = format!(
                    "round {round} of {:?} is no longer kept; those from {floor} on are",
                    self.name
                );
                Err(Error::new(ErrorKind::Expired, message))
            }
        }
    }

    /// Waits for the first `fan_in` distinct senders, and publishes what `combine` makes of their
    /// latest values. After an error or a crash it can be repeated; if the round has a result by
    /// then, it gives that.
    pub async fn serve(
        &self,
        round: u64,
        combine: impl FnOnce(Contributions) -> Result<Vec<u8>>,
    ) -> Result<RoundResult> {
        self.serve_async(round, |all| std::future::ready(combine(all)))
            .await
    }

    /// As [`serve`](Self::serve), for a function that is async.
    pub async fn serve_async<Combining: Future<Output = Result<Vec<u8>>>>(
        &self,
        round: u64,
        combine: impl FnOnce(Contributions) -> Combining,
    ) -> Result<RoundResult> {
        let (store, key) = (&*self.store, self.round_key(round, "result"));
        let earlier = async {
            self.check_kept(round).await?;
            // Now, so that a round which never completes is removed too.
            let mut shelf = self.shelf().await?;
            if let (Err(place), Some(_)) =
                (shelf.rounds.binary_search(&round), store.as_key_deletion())
            {
                shelf.rounds.insert(place, round);
                store.set(&self.key("kept"), &to_json(&shelf)).await?;
            }
            read_long(store, &key).await
        };
        let (result, used) = match within(store, self.timeout, earlier).await? {
            Some(result) => (result, Vec::new()),
            None => {
                let (used, contributions) = self.collect(round).await?;
                let senders = to_json(&Vec::from_iter(contributions.keys()));
                let result = Bytes::from(pack([senders, combine(contributions).await?]));
                within(store, self.timeout, write_long(store, &key, &result)).await?;
                (result, used)
            }
        };
        log_untidy(within(store, self.timeout, self.clear_up(round, &used)).await);
        decode_result(result)
    }

    /// Closes the round once it has enough senders. Gives the tickets that count too.
    async fn collect(&self, round: u64) -> Result<(Vec<i64>, Contributions)> {
        let (store, counter) = (&*self.store, self.round_key(round, "tickets"));
        let (mut tickets, mut fan_in) = (BTreeMap::new(), self.fan_in);
        let deadline = Deadline::for_call(self.timeout);
        let collecting = async {
            let mut pauses = Backoff::new(Duration::from_millis(1), LONGEST_PAUSE);
            let mut issued;
            loop {
                fan_in = read_json(store, &self.key("fan-in"))
                    .await?
                    .unwrap_or(self.fan_in);
                issued = read_json(store, &counter).await?.unwrap_or(0);
                self.read_tickets(round, issued, &mut tickets).await?;
                if issued >= CLOSED || senders(&tickets).len() >= fan_in as usize {
                    break;
                }
                // A ticket that is drawn but not yet written may never be.
                let has_gap = (tickets.len() as i64) < issued;
                let pause = if has_gap {
                    pauses.next_pause()
                } else {
                    LONGEST_PAUSE
                };
                match store
                    .wait_for(&[&self.round_key(round, issued + 1)], pause)
                    .await
                {
                    Err(error) if error.kind() != ErrorKind::Timeout => return Err(error),
                    _ => {}
                }
            }
            if issued < CLOSED {
                // Once more, for a resend that came just before the close.
                let issued = store.add(&counter, CLOSED).await?;
                self.read_tickets(round, issued, &mut tickets).await?;
            }
            Ok(())
        };
        let collected = deadline.run(collecting).await.unwrap_or_else(|| {
            let came = senders(&tickets);
            let cause = format!(
                "round {round} of {:?} has {} of {fan_in} senders: {came:?}",
                self.name,
                came.len()
            );
            Err(Error::timeout(deadline.elapsed()).with_source(cause))
        });
        collected.map_err(|error| error.with_store(store.info().url()))?;

        let mut latest = BTreeMap::new();
        for (number, Ticket { sender, values }) in tickets {
            if latest.len() < fan_in as usize || latest.contains_key(&sender) {
                latest.insert(sender, (number, values));
            }
        }
        let split = |(sender, (number, values))| (number, (sender, values));
        Ok(latest.into_iter().map(split).unzip())
    }

    async fn read_tickets(
        &self,
        round: u64,
        issued: i64,
        tickets: &mut BTreeMap<i64, Ticket>,
    ) -> Result<()> {
        let unread = (1..=issued % CLOSED).filter(|number| !tickets.contains_key(number));
        let reads = unread.map(|number| async move {
            let message = read_long(&*self.store, &self.round_key(round, number)).await?;
            message
                .map(|message| Ok((number, decode_ticket(message)?)))
                .transpose()
        });
        let found = each(reads.collect()).await?;
        tickets.extend(found.into_iter().flatten());
        Ok(())
    }

    async fn remove_tickets(&self, round: u64) -> Result<()> {
        let counter = self.round_key(round, "tickets");
        let issued: i64 = read_json(&*self.store, &counter).await?.unwrap_or(0);
        let tickets = (1..=issued % CLOSED).map(|number| self.round_key(round, number));
        tidy_long(&*self.store, &Vec::from_iter(tickets)).await;
        Ok(())
    }

    /// Removes this round's tickets, and the rounds that are no longer kept.
    async fn clear_up(&self, round: u64, used: &[i64]) -> Result<()> {
        let store = &*self.store;
        (store.compare_set(&self.round_key(round, "used"), b"", &to_json(&used))).await?;
        self.remove_tickets(round).await?;
        if store.as_key_deletion().is_none() {
            return Ok(());
        }
        let mut shelf = self.shelf().await?;
        let surplus = shelf.rounds.len().saturating_sub(self.rounds_kept);
        let expired: Vec<_> = shelf.rounds.drain(..surplus).collect();
        shelf.floor = expired.last().map_or(shelf.floor, |round| round + 1);
        store.set(&self.key("kept"), &to_json(&shelf)).await?;
        for round in expired {
            if !store.check(&[&self.round_key(round, "used")]).await? {
                self.remove_tickets(round).await?;
            }
            tidy_long(
                store,
                &["result", "used", "tickets"].map(|name| self.round_key(round, name)),
            )
            .await;
        }
        Ok(())
    }
}

fn senders(tickets: &BTreeMap<i64, Ticket>) -> BTreeSet<&str> {
    tickets.values().map(|ticket| &*ticket.sender).collect()
}

fn decode_ticket(message: Bytes) -> Result<Ticket> {
    let text = |field: &Bytes| String::from_utf8(field.to_vec()).map_err(|_| corrupt());
    let fields = unpack(message)?;
    let (sender, values) = fields.split_first().ok_or_else(corrupt)?;
    let values = values
        .chunks_exact(2)
        .map(|pair| Ok((text(&pair[0])?, pair[1].clone())));
    Ok(Ticket {
        sender: text(sender)?,
        values: values.collect::<Result<_>>()?,
    })
}

fn decode_result(result: Bytes) -> Result<RoundResult> {
    let [senders, value] = unpack(result)?.try_into().map_err(|_| corrupt())?;
    Ok(RoundResult {
        value,
        senders: from_json(&senders)?,
    })
}
