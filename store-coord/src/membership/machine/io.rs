//! What goes into the machine, and what comes out.

use std::time::Instant;

use store_core::{Bytes, Error, Result};

use crate::encoding::from_json;
use crate::errors::corrupt;
use crate::membership::agreement::{Agreement, Formed};
use crate::parts::Look;

/// What the application has asked for.
#[derive(Clone, Default, PartialEq)]
pub(in crate::membership) struct Wishes {
    /// It wants a generation that is later than this one.
    pub join_after: Option<u64>,
    /// A generation, and the reason to end it.
    pub abort: Option<(u64, String)>,
    /// A generation, and what to add to this member's seat there.
    pub note: Option<(u64, serde_json::Value)>,
    /// What it tells the policy: with its answers, and before those if it has aborted its generation.
    pub statement: serde_json::Value,
    /// The member is about to go, for this reason. Its generation ends now, and the next waits until it has gone.
    pub notice: Option<String>,
    /// The ids of all other members that it has found dead so far.
    pub dead: Vec<String>,
    /// The member is done, but goes on watching.
    pub has_finished: bool,
    pub departure: Option<Departure>,
}

impl Wishes {
    /// Whether these differ from those `before` in wanting a generation or not, and in nothing else.
    pub(super) fn differ_only_in_joining(&self, before: &Self) -> bool {
        let but_for_joining = Self {
            join_after: before.join_after,
            ..self.clone()
        };
        self.join_after != before.join_after && but_for_joining == *before
    }
}

/// How a member goes.
#[derive(Clone, PartialEq)]
pub(in crate::membership) enum Departure {
    /// The generation goes on without it.
    Leave,
    /// It ends the generation. The text follows the member's name in the cause.
    Quit(String),
    /// As `Quit`, and it closes the membership as failed.
    Fail(String),
}

/// What the machine's driver is to do next.
pub(in crate::membership) enum Action {
    /// Make this request, and give the machine its response. At the deadline, give it a timeout instead.
    Call {
        request: Request,
        deadline: Option<Instant>,
    },
    /// Ask again at `until`, or after telling the machine that a key has come or a wish has changed.
    Wait { until: Instant, keys: Vec<String> },
    /// The member has gone, or has failed.
    Stop(Result<()>),
}

/// One call on the store.
pub(in crate::membership) enum Request {
    /// Gives the values, without waiting.
    Get(Vec<String>),
    Set(Vec<(String, Vec<u8>)>),
    /// Gives the sum.
    Add(String, i64),
    /// Gives the value afterwards.
    CompareSet {
        key: String,
        expected: Bytes,
        desired: Vec<u8>,
    },
    /// Gives the signs of life of these members.
    Look(Vec<String>),
    /// Deletes the signs of life of these members.
    Forget(Vec<String>),
    /// Deletes all under a prefix, if the store can.
    DeletePrefix(String),
}

/// What a [`Request`] has given. Each kind of request has the fields that it says, and leaves the rest.
#[derive(Default)]
pub(in crate::membership) struct Response {
    pub values: Vec<Option<Bytes>>,
    pub sum: i64,
    pub look: Option<Look>,
}

impl Response {
    pub(super) fn value(mut self) -> Option<Bytes> {
        self.values.pop().flatten()
    }

    pub(super) fn json<T: serde::de::DeserializeOwned>(self) -> Result<Option<T>> {
        self.value().as_deref().map(from_json).transpose()
    }

    pub(super) fn look(self) -> Result<Look> {
        self.look.ok_or_else(corrupt)
    }
}

/// News for the application, or work that the machine does not wait for.
pub(in crate::membership) enum Event {
    /// The machine has taken in a record.
    Record,
    /// The silent members of the generation that runs are others now, or none.
    Silence { number: u64, cause: Option<String> },
    /// This member is in a new generation, of the record that the machine now has.
    Seated { formed: Formed, rank: u32 },
    /// This member's latest generation is over for it.
    Unseated(Error),
    /// This member has formed a generation. The keys of the one `before` can go, with the signs of the `dead`.
    Formed {
        before: Box<Agreement>,
        dead: Vec<String>,
    },
}
