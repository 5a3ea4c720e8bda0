//! Reads, decides and commits, until no other writer comes in between.
//!
//! Pausing after a loss favours whoever won last, and a distant handle might never win. So a call
//! that keeps losing claims the turn, a key to which younger calls give way. That only decides who
//! goes first: the commit's condition keeps the data right, even beside handles that ignore turns.

use std::time::{Duration, Instant};

use store_core::backend::{Backoff, nonce};
use store_core::{Bytes, Result};
use tokio::time::sleep;

use crate::client::Client;
use crate::failure::unexpected_reply;
use crate::messages::{Compare, KeyValue, Operation, Range, RangeReply, Txn};

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const LOSSES_BEFORE_CLAIM: u32 = 3;
/// After this time, the call that claimed a turn is taken to be gone.
const TURN_LIFE: Duration = Duration::from_millis(500);

/// One call's part in a race. Each round is a [`read`](Self::read), and then a
/// [`commit`](Self::commit) or a [`withdraw`](Self::withdraw).
pub(crate) struct WriteRace<'a> {
    client: &'a Client,
    turn: Bytes,
    /// The first revision that was read, and a random number. An older call's sorts first.
    ticket: Option<Bytes>,
    /// The ticket that the turn held at the last read, and when it was first seen there.
    holder: Option<(Bytes, Instant)>,
    losses: u32,
    round_started: Instant,
    pauses: Option<Backoff>,
}

impl<'a> WriteRace<'a> {
    pub(crate) fn new(client: &'a Client, turn: Bytes) -> Self {
        Self {
            client,
            turn,
            ticket: None,
            holder: None,
            losses: 0,
            round_started: Instant::now(),
            pauses: None,
        }
    }

    /// Gives the revision that was read too.
    pub(crate) async fn read(&mut self, range: Range) -> Result<(i64, RangeReply)> {
        self.round_started = Instant::now();
        let ranges = vec![range, Range::of(self.turn.clone())];
        let reading = self.client.read(ranges).await?;
        let [found, mut turn] = reading.ranges.try_into().map_err(|_| unexpected_reply())?;
        let revision = reading.revision;
        (self.ticket).get_or_insert_with(|| format!("{revision:016x}{:.16}", nonce()).into());
        self.holder = turn.kvs.pop().map(|KeyValue { value, .. }| {
            let known = self.holder.take().filter(|(holder, _)| *holder == value);
            known.unwrap_or((value, Instant::now()))
        });
        Ok((revision, found))
    }

    /// Says whether the change was made. If not, it is time to read again.
    pub(crate) async fn commit(&mut self, condition: Compare, change: Operation) -> Result<bool> {
        let ticket = self.ticket.clone().unwrap_or_default();
        let mut changes = vec![change];
        match &self.holder {
            Some((holder, since)) if *holder < ticket && since.elapsed() < TURN_LIFE => {
                let left = TURN_LIFE.saturating_sub(since.elapsed());
                sleep(self.next_pause().min(left)).await;
                return Ok(false);
            }
            Some((holder, _)) if *holder <= ticket => changes.push(self.release(holder.clone())),
            _ => {}
        }
        if self.client.commit(&[condition], &changes).await?.is_some() {
            return Ok(true);
        }
        self.losses += 1;
        if self.losses >= LOSSES_BEFORE_CLAIM && changes.len() == 1 {
            self.claim(ticket).await?;
        } else if !self.holds_turn() {
            sleep(self.next_pause()).await;
        }
        Ok(false)
    }

    /// Gives up the turn of a call that has found nothing to change.
    pub(crate) async fn withdraw(self) {
        if let Some(ticket) = self.ticket.clone().filter(|_| self.holds_turn()) {
            // If this fails, the next writer removes the turn.
            drop(self.client.write(&[self.release(ticket)]).await);
        }
    }

    fn holds_turn(&self) -> bool {
        self.holder.as_ref().map(|(holder, _)| holder) == self.ticket.as_ref()
    }

    /// Takes the turn, unless an older call has it.
    async fn claim(&self, ticket: Bytes) -> Result<()> {
        let lease = self.client.lease().await?;
        let claim = Operation::txn(Txn {
            compare: vec![Compare::has_value_below(self.turn.clone(), ticket.clone())],
            success: Vec::new(),
            failure: vec![Operation::put(self.turn.clone(), ticket, lease.id)],
        });
        self.client.commit(&[], &[claim]).await.map(drop)
    }

    fn release(&self, holder: Bytes) -> Operation {
        Operation::txn(Txn {
            compare: vec![Compare::has_value(self.turn.clone(), holder)],
            success: vec![Operation::delete(self.turn.clone())],
            failure: Vec::new(),
        })
    }

    /// Pausing for about a round's length thins the race out.
    fn next_pause(&mut self) -> Duration {
        let first = self.round_started.elapsed().max(SHORTEST_PAUSE);
        let pauses = (self.pauses).get_or_insert_with(|| Backoff::new(first, LONGEST_PAUSE));
        pauses.next_pause()
    }
}
