//! What a round gives to its server, its senders and its readers.

use std::collections::BTreeMap;

use store_core::{Bytes, Result};

use crate::encoding::{from_json, unpack};
use crate::errors::corrupt;

/// What the server's function is given: by sender, the values by name.
pub type Contributions = BTreeMap<String, BTreeMap<String, Bytes>>;

/// What became of a [`send`](crate::FanIn::send).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "the round may have been missed"]
pub enum Delivery {
    /// The round was open. If more senders came than it needs, [`RoundResult::senders`] says who
    /// counted.
    Sent,
    /// The round had closed, so this send is not used, though an earlier one may be. The result can
    /// still be read while it is kept. A send that ends after its round has expired is missed too.
    Missed,
}

/// The outcome of a round.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoundResult {
    /// What the server's function gave.
    pub value: Bytes,
    /// The senders whose values the function was given, sorted.
    pub senders: Vec<String>,
}

pub(super) fn decode_result(result: Bytes) -> Result<RoundResult> {
    let [senders, value] = unpack(result)?.try_into().map_err(|_| corrupt())?;
    Ok(RoundResult {
        value,
        senders: from_json(&senders)?,
    })
}
