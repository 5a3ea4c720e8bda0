//! The calls of a sender: finding the open round, sending values, and receiving a round's result.

use std::time::Duration;

use store_core::backend::Backoff;
use store_core::{Error, ErrorKind, Result};

use super::handle::{CLOSED, FanIn};
use super::outcomes::{Delivery, RoundResult, decode_result};
use crate::chunked::{self, Written};
use crate::deadlines::{within, writing_within};
use crate::encoding::{from_json, pack};
use crate::keys::log_cleanup_error;
use crate::ranges::Ranges;

impl FanIn {
    /// The round to send to, for a sender that starts late or has fallen behind. That is the highest round
    /// that the server has begun to serve, or the number after it if it has closed. Before any, it is 0.
    pub async fn open_round(&self) -> Result<u64> {
        let latest =
            async || Ok::<_, Error>(self.kept().await?.rounds.last().copied().unwrap_or(0));
        let reading = async {
            let round = latest().await?;
            let is_closed = self.sends(round).count(&*self.store).await? >= CLOSED;
            // The latest round is read again, since this one may have expired meanwhile with its counter.
            Ok(round.saturating_add(is_closed.into()).max(latest().await?))
        };
        within(&*self.store, self.timeout, reading).await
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
            if round < self.kept().await?.floor {
                return Ok(Delivery::Missed);
            }
            let sends = self.sends(round);
            let ticket = sends.take_number(store).await?;
            if ticket >= CLOSED {
                return Ok(Delivery::Missed);
            }
            let fields = values
                .iter()
                .flat_map(|(name, value)| [name.as_bytes(), value]);
            let message = pack([sender.as_bytes()].into_iter().chain(fields));
            let (key, mut written) = (sends.entry_key(ticket), Written::default());
            let stored = written.write(store, &key, &message).await;
            // A failed write is resolved too, since some of the message may be in the store.
            let delivery = self.resolve_delivery(round, ticket, written).await;
            stored.and(delivery)
        };
        writing_within(store, self.timeout, sending).await
    }

    /// Finds out what became of a ticket, and deletes it if the server has cleaned up already.
    async fn resolve_delivery(
        &self,
        round: u64,
        ticket: u64,
        mut written: Written,
    ) -> Result<Delivery> {
        let store = &*self.store;
        // `used` is read before the floor, because the floor rises before `used` is deleted.
        let used = chunked::read(store, &self.round_key(round, "used")).await?;
        let is_used = match used {
            Some(used) => (from_json::<Ranges>(&used)?.0).contains(&ticket),
            None if self.keep_round_of(round, ticket).await? => return Ok(Delivery::Sent),
            None => {
                // Drawing the ticket may have put the counter back.
                log_cleanup_error(self.remove_round(round).await);
                false
            }
        };
        log_cleanup_error(written.remove(store).await);
        Ok(if is_used {
            Delivery::Sent
        } else {
            Delivery::Missed
        })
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
                result = chunked::wait_for(store, &key) => decode_result(result?),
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
}
