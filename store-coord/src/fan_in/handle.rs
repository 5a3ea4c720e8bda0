//! The handle, its settings and the names of its keys.

use std::sync::Arc;
use std::time::Duration;

use store_core::{Result, Store};

use crate::deadlines::writing_within;
use crate::encoding::to_json;
use crate::errors::invalid;
use crate::keys::key_prefix;
use crate::parts::Log;

/// Added to a round's counter to close it.
pub(super) const CLOSED: u64 = 1 << 40;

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
    pub(super) store: Arc<dyn Store>,
    pub(super) name: String,
    pub(super) fan_in: u32,
    pub(super) rounds_kept: usize,
    pub(super) timeout: Duration,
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

    pub(super) fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}", key_prefix("fan-in", &self.name))
    }

    pub(super) fn round_key(&self, round: u64, name: impl std::fmt::Display) -> String {
        self.key(format_args!("{round}/{name}"))
    }

    /// A round's sends. Its counter also says whether the round is [`CLOSED`].
    pub(super) fn sends(&self, round: u64) -> Log {
        Log::new(self.round_key(round, ""), self.round_key(round, "tickets"))
    }

    /// Changes the fan-in, for the round that is open and for later ones. Any process may.
    pub async fn set_fan_in(&self, fan_in: u32) -> Result<()> {
        let (key, fan_in) = (self.key("fan-in"), to_json(&check_fan_in(fan_in)?));
        writing_within(&*self.store, self.timeout, self.store.set(&key, &fan_in)).await
    }
}
