//! The calls of the server: collecting a round's sends, and publishing its result.

use std::time::Duration;

use store_core::backend::{Backoff, Deadline};
use store_core::{Bytes, Error, ErrorKind, Result};

use super::handle::{CLOSED, FanIn};
use super::outcomes::{Contributions, RoundResult, decode_result};
use super::tickets::Tickets;
use crate::chunked::{self, Written};
use crate::deadlines::{within, writing_within};
use crate::encoding::{pack, to_json};
use crate::errors::corrupt;
use crate::keys::{log_cleanup_error, read_json};
use crate::ranges::Ranges;

/// How soon the server notices a lower fan-in, or a ticket whose sender was slow.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

impl FanIn {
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
        let store = &*self.store;
        let earlier = async {
            // The round is noted first, so that senders find it, and it is removed even if it never completes.
            self.update_kept(|kept| {
                kept.rounds.extend((round >= kept.floor).then_some(round));
                kept.unserved
                    .retain(|other| *other != round || round < kept.floor);
                if store.as_key_deletion().is_none() {
                    // None will be removed, so only the latest matters.
                    kept.rounds = kept.rounds.pop_last().into_iter().collect();
                }
            })
            .await?;
            self.result_of(round).await
        };
        let mut written = Written::default();
        let (result, used) = match within(store, self.timeout, earlier).await? {
            Some(result) => (result, Ranges::default()),
            None => {
                let (used, contributions) = self.collect(round).await?;
                let publishing = self.publish(round, contributions, combine, &mut written);
                match publishing.await {
                    Err(error) if error.kind() == ErrorKind::Expired => {
                        // Closing the round may have put its counter back.
                        let removing = async {
                            if round < self.kept().await?.floor {
                                written.remove(store).await?;
                                self.remove_round(round).await?;
                            }
                            Ok(())
                        };
                        log_cleanup_error(within(store, self.timeout, removing).await);
                        return Err(error);
                    }
                    published => (published?, used),
                }
            }
        };
        log_cleanup_error(within(store, self.timeout, self.clean_up(round, &used, written)).await);
        decode_result(result)
    }

    async fn result_of(&self, round: u64) -> Result<Option<Bytes>> {
        let result = chunked::read(&*self.store, &self.round_key(round, "result")).await?;
        self.check_kept(round).await?;
        Ok(result)
    }

    /// Gives the result that stands. A server that took this one's place may have published one, and deleted
    /// sends while this one read them.
    async fn publish<Combining: Future<Output = Result<Vec<u8>>>>(
        &self,
        round: u64,
        contributions: Contributions,
        combine: impl FnOnce(Contributions) -> Combining,
        written: &mut Written,
    ) -> Result<Bytes> {
        let (store, key) = (&*self.store, self.round_key(round, "result"));
        if let Some(result) = writing_within(store, self.timeout, self.result_of(round)).await? {
            return Ok(result);
        }
        let senders = to_json(&Vec::from_iter(contributions.keys()));
        let result = Bytes::from(pack([senders, combine(contributions).await?]));
        let publishing = async {
            match written.write_first(store, &key, result).await? {
                Some(result) => Ok(result),
                None => self.result_of(round).await?.ok_or_else(corrupt),
            }
        };
        writing_within(store, self.timeout, publishing).await
    }

    /// Closes the round once it has enough senders. Gives the tickets that count too.
    async fn collect(&self, round: u64) -> Result<(Ranges, Contributions)> {
        let (store, sends) = (&*self.store, self.sends(round));
        let mut tickets = Tickets::new(sends.clone());
        let (mut fan_in, mut is_closing) = (self.fan_in, false);
        let deadline = Deadline::for_call(self.timeout);
        let collecting = async {
            let mut pauses = Backoff::new(Duration::from_millis(1), LONGEST_PAUSE);
            let mut is_idle = false;
            loop {
                fan_in = read_json(store, &self.key("fan-in"))
                    .await?
                    .unwrap_or(self.fan_in);
                let issued = sends.count(store).await?;
                let is_closed = issued >= CLOSED;
                (tickets.read(store, issued % CLOSED, is_idle || is_closed)).await?;
                if is_closed {
                    return Ok(());
                }
                let senders = tickets.senders().len();
                if senders >= fan_in as usize {
                    break;
                }
                // A ticket that is drawn but not yet written may never be.
                let pause = if senders + tickets.unwritten() >= fan_in as usize {
                    pauses.next_pause()
                } else {
                    LONGEST_PAUSE
                };
                let next = sends.entry_key(issued + 1);
                is_idle = match store.wait_for(&[&next], pause).await {
                    Err(error) if error.kind() != ErrorKind::Timeout => return Err(error),
                    waited => waited.is_err(),
                };
                if is_idle {
                    self.check_kept(round).await?;
                }
            }
            is_closing = true;
            let issued = store
                .add(sends.counter_key(), CLOSED as i64)
                .await?
                .unsigned_abs();
            // The tickets are read once more, for a resend that came just before the close.
            tickets.read(store, issued % CLOSED, true).await
        };
        let collected = deadline.run(collecting).await.unwrap_or_else(|| {
            let came = tickets.senders();
            let cause = format!(
                "round {round} of {:?} has {} of {fan_in} senders: {came:?}",
                self.name,
                came.len()
            );
            Err(Error::timeout(deadline.elapsed()).with_source(cause))
        });
        match collected.map_err(|error| error.with_store(store.info().url())) {
            Ok(()) => Ok(tickets.into_contributions(fan_in as usize)),
            Err(error) if is_closing => Err(error.with_unknown_outcome()),
            Err(error) => Err(error),
        }
    }
}
