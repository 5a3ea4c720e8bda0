//! One collective call: each rank puts its value in its seat, and rank 0 publishes the outcome.

use std::fmt;
use std::time::Duration;

use store_core::internal::borrowed;
use store_core::{Bytes, Error, ErrorKind, Result};

use super::meeting::Meeting;
use crate::records::{await_long, corrupt, finish_long, pack, unpack, write_long};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Call {
    Barrier,
    Broadcast { root: u32 },
    Gather { root: u32 },
    AllGather,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Barrier => write!(f, "barrier"),
            Self::Broadcast { root } => write!(f, "broadcast from root {root}"),
            Self::Gather { root } => write!(f, "gather to root {root}"),
            Self::AllGather => write!(f, "all_gather"),
        }
    }
}

/// How far a call has got. A repeat goes on from there, with the first call's value.
pub(super) struct Round {
    pub(super) call: Call,
    message: Vec<u8>,
    is_seated: bool,
}

pub(super) enum Outcome {
    Values(Vec<Bytes>),
    Disagreement(Error),
}

impl Round {
    pub(super) fn new(call: Call, value: &[u8]) -> Self {
        Self {
            call,
            message: pack([call.to_string().as_bytes(), value]),
            is_seated: false,
        }
    }

    /// It has no deadline. Each write is the same when it is repeated.
    pub(super) async fn run(&mut self, meeting: &Meeting<'_>) -> Result<Outcome> {
        let (store, rank) = (&*meeting.rank.store, meeting.rank.member.rank);
        meeting.rank.check_claim().await?;
        if !self.is_seated {
            meeting
                .litter
                .add(write_long(store, &meeting.own_seat(), &self.message).await?);
            meeting.outdate_census().await?;
            self.is_seated = true;
        }
        let mut outcome = match rank {
            0 => self.conclude(meeting).await?,
            _ => {
                let outcome = meeting.key("outcome");
                // Waiting first spares a read, since rank 0 has only just seen this seat at best.
                store.wait_for(&[&outcome], Duration::MAX).await?;
                unpack(await_long(store, &outcome).await?)?
            }
        };
        let complaint = outcome.pop().ok_or_else(corrupt)?;
        if !complaint.is_empty() {
            let (name, how) = (&meeting.rank.name, String::from_utf8_lossy(&complaint));
            let message = format!("the ranks of the group {name:?} made different calls: {how}");
            return Ok(Outcome::Disagreement(Error::new(
                ErrorKind::Disagreement,
                message,
            )));
        }
        if rank != 0 && self.call == (Call::Gather { root: rank }) {
            outcome = unpack(await_long(store, &meeting.key("gathered")).await?)?;
        }
        Ok(Outcome::Values(outcome))
    }

    /// Gives the values, and then a complaint, which is empty if the ranks agree.
    async fn conclude(&self, meeting: &Meeting<'_>) -> Result<Vec<Bytes>> {
        let (store, seats) = (&*meeting.rank.store, meeting.seats());
        let seats = borrowed(&seats);
        // Waiting first spares a read of every empty seat.
        store.wait_for(&seats, Duration::MAX).await?;
        let heads = store.multi_get_for(&seats, Duration::MAX).await?;
        let (call, mut values, mut complaint) = (self.call.to_string(), Vec::new(), String::new());
        for (rank, (seat, head)) in seats.iter().zip(heads).enumerate() {
            let message = unpack(finish_long(store, seat, head).await?)?;
            let [their_call, value] = message.try_into().map_err(|_| corrupt())?;
            if their_call != call && complaint.is_empty() {
                let their_call = their_call.escape_ascii();
                complaint = format!("rank 0 called {call}, and rank {rank} called {their_call}");
            }
            values.push(value);
        }
        let mut public = match self.call {
            _ if !complaint.is_empty() => Vec::new(),
            Call::Barrier | Call::Gather { root: 0 } => Vec::new(),
            Call::Broadcast { root } => vec![values[root as usize].clone()],
            Call::AllGather => std::mem::take(&mut values),
            Call::Gather { .. } => {
                meeting
                    .litter
                    .add(write_long(store, &meeting.key("gathered"), &pack(&values)).await?);
                Vec::new()
            }
        };
        public.push(complaint.into());
        meeting
            .litter
            .add(write_long(store, &meeting.key("outcome"), &pack(&public)).await?);
        Ok(match self.call {
            Call::Gather { root: 0 } => [values, public].concat(),
            _ => public,
        })
    }
}
