//! What the server has read of one round's sends.

use std::collections::{BTreeMap, BTreeSet};

use store_core::{Bytes, Result, Store};

use super::outcomes::Contributions;
use crate::chunked;
use crate::encoding::unpack;
use crate::errors::corrupt;
use crate::keys::run_all;
use crate::ranges::Ranges;

struct Ticket {
    sender: String,
    values: BTreeMap<String, Bytes>,
}

#[derive(Default)]
pub(super) struct Tickets {
    /// What their keys start with.
    key_prefix: String,
    read: BTreeMap<i64, Ticket>,
    senders: BTreeSet<String>,
    /// The highest number that has been looked for.
    last: i64,
    unwritten: Vec<i64>,
    /// How many new tickets have come since the unwritten were last looked for.
    new_since: usize,
}

impl Tickets {
    pub(super) fn new(key_prefix: String) -> Self {
        Self {
            key_prefix,
            ..Self::default()
        }
    }

    pub(super) fn senders(&self) -> &BTreeSet<String> {
        &self.senders
    }

    pub(super) fn unwritten(&self) -> usize {
        self.unwritten.len()
    }

    /// Reads the new tickets, up to `last`. Unless `all` are wanted, it looks again for the unwritten
    /// only once as many new ones have come, so that they cost each send one more read at most.
    pub(super) async fn read(&mut self, store: &dyn Store, last: i64, all: bool) -> Result<()> {
        let mut numbers = Vec::from_iter(self.last + 1..=last);
        self.last = self.last.max(last);
        self.new_since += numbers.len();
        if all || self.new_since >= self.unwritten.len() {
            self.new_since = 0;
            numbers.append(&mut self.unwritten);
        }
        let keys = Vec::from_iter(
            numbers
                .iter()
                .map(|number| format!("{}{number}", self.key_prefix)),
        );
        let messages = run_all(keys.iter().map(|key| chunked::read(store, key)).collect()).await?;
        for (number, message) in numbers.into_iter().zip(messages) {
            match message.map(decode).transpose()? {
                Some(ticket) => {
                    self.senders.insert(ticket.sender.clone());
                    self.read.insert(number, ticket);
                }
                None => self.unwritten.push(number),
            }
        }
        Ok(())
    }

    /// The latest tickets of so many senders: their numbers, and their values.
    pub(super) fn into_contributions(self, senders: usize) -> (Ranges, Contributions) {
        let mut latest = BTreeMap::new();
        for (number, Ticket { sender, values }) in self.read {
            if latest.len() < senders || latest.contains_key(&sender) {
                latest.insert(sender, (number.unsigned_abs(), values));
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
