//! What the server has read of one round's sends.

use std::collections::{BTreeMap, BTreeSet};

use store_core::{Bytes, Result, Store};

use super::outcomes::Contributions;
use crate::encoding::unpack;
use crate::errors::corrupt;
use crate::parts::Log;
use crate::ranges::Ranges;

struct Ticket {
    sender: String,
    values: BTreeMap<String, Bytes>,
}

#[derive(Default)]
pub(super) struct Tickets {
    log: Log,
    read: BTreeMap<u64, Ticket>,
    senders: BTreeSet<String>,
    /// How many new tickets have come since the unwritten were last looked for.
    new_since: usize,
}

impl Tickets {
    pub(super) fn new(log: Log) -> Self {
        Self {
            log,
            ..Self::default()
        }
    }

    pub(super) fn senders(&self) -> &BTreeSet<String> {
        &self.senders
    }

    pub(super) fn unwritten(&self) -> usize {
        self.log.gap_count()
    }

    /// Reads the new tickets, up to `last`. Unless `all` are wanted, it looks again for the unwritten
    /// only once as many new ones have come, so that they cost each send one more read at most.
    pub(super) async fn read(&mut self, store: &dyn Store, last: u64, all: bool) -> Result<()> {
        loop {
            let unwritten = self.unwritten();
            self.log.extend_to(last);
            let mut wanted = self.unwritten() - unwritten;
            self.new_since += wanted;
            if all || self.new_since >= unwritten {
                (self.new_since, wanted) = (0, self.unwritten());
            }
            let mut numbers = Vec::from_iter(self.log.gaps().rev().take(wanted));
            numbers.reverse();
            let messages = self.log.read_entries(store, &numbers).await?;
            for (number, message) in numbers.into_iter().zip(messages) {
                if let Some(ticket) = message.map(decode).transpose()? {
                    self.log.fill(number);
                    self.senders.insert(ticket.sender.clone());
                    self.read.insert(number, ticket);
                }
            }
            // The log takes only so many new numbers at a time.
            if self.log.len() >= last {
                return Ok(());
            }
        }
    }

    /// The latest tickets of the first `senders` to come: their numbers, and their values.
    pub(super) fn into_contributions(self, senders: usize) -> (Ranges, Contributions) {
        let mut latest = BTreeMap::new();
        for (number, Ticket { sender, values }) in self.read {
            if latest.len() < senders || latest.contains_key(&sender) {
                latest.insert(sender, (number, values));
            }
        }
        let used = latest.values().map(|(number, _)| *number).collect();
        let values = (latest.into_iter()).map(|(sender, (_, values))| (sender, values));
        (used, values.collect())
    }
}

fn decode(message: Bytes) -> Result<Ticket> {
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
