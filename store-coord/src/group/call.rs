//! One collective call: each rank puts its value in its slot, and rank 0 publishes the outcome.

use std::fmt;
use std::time::Duration;

use store_core::backend::borrowed;
use store_core::{Bytes, Error, ErrorKind, Result};

use super::rendezvous::Rendezvous;
use crate::chunked::{self, Written};
use crate::encoding::{pack, unpack};
use crate::errors::corrupt;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Collective {
    Barrier,
    Broadcast { root: u32 },
    Gather { root: u32 },
    AllGather,
}

impl fmt::Display for Collective {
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
pub(super) struct PendingCall {
    pub(super) call: Collective,
    message: Vec<u8>,
    pub(super) has_written_slot: bool,
    pub(super) written: Written,
}

pub(super) enum Conclusion {
    Values(Vec<Bytes>),
    Disagreement(Error),
}

impl PendingCall {
    pub(super) fn new(call: Collective, value: &[u8]) -> Self {
        Self {
            call,
            message: pack([call.to_string().as_bytes(), value]),
            has_written_slot: false,
            written: Written::default(),
        }
    }

    /// Runs the call, with no deadline. Each write is the same when it is repeated.
    pub(super) async fn run(&mut self, rendezvous: &Rendezvous<'_>) -> Result<Conclusion> {
        let (store, rank) = (&*rendezvous.rank.store, rendezvous.rank.member.rank);
        rendezvous.rank.check_claim().await?;
        if !self.has_written_slot {
            (self
                .written
                .write(store, &rendezvous.own_slot(), &self.message))
            .await?;
            rendezvous.invalidate_report().await?;
            self.has_written_slot = true;
        }
        let mut outcome = match rank {
            0 => self.conclude(rendezvous).await?,
            _ => {
                let outcome = rendezvous.key("outcome");
                // Waiting first spares a read, since rank 0 has only just seen this slot at best.
                store.wait_for(&[&outcome], Duration::MAX).await?;
                unpack(chunked::wait_for(store, &outcome).await?)?
            }
        };
        let mismatch = outcome.pop().ok_or_else(corrupt)?;
        if !mismatch.is_empty() {
            let (name, how) = (&rendezvous.rank.name, String::from_utf8_lossy(&mismatch));
            let message = format!("the ranks of the group {name:?} made different calls: {how}");
            return Ok(Conclusion::Disagreement(Error::new(
                ErrorKind::Disagreement,
                message,
            )));
        }
        if rank != 0 && self.call == (Collective::Gather { root: rank }) {
            outcome = unpack(chunked::wait_for(store, &rendezvous.key("gathered")).await?)?;
        }
        Ok(Conclusion::Values(outcome))
    }

    /// Gives the values, and then a mismatch, which is empty if the ranks agree.
    async fn conclude(&mut self, rendezvous: &Rendezvous<'_>) -> Result<Vec<Bytes>> {
        let (store, slots) = (
            &*rendezvous.rank.store,
            rendezvous.slots(0..rendezvous.world_size),
        );
        let slots = borrowed(&slots);
        // Waiting first spares a read of every empty slot.
        store.wait_for(&slots, Duration::MAX).await?;
        let heads = store.multi_get_for(&slots, Duration::MAX).await?;
        let (call, mut values, mut mismatch) = (self.call.to_string(), Vec::new(), String::new());
        for (rank, (slot, head)) in slots.iter().zip(heads).enumerate() {
            let message = match chunked::read_rest(store, slot, head).await? {
                Some(message) => unpack(message)?,
                // The slot has been swept, which the monitor beside this call finds out.
                None => unpack(chunked::wait_for(store, slot).await?)?,
            };
            let [their_call, value] = message.try_into().map_err(|_| corrupt())?;
            if their_call != call && mismatch.is_empty() {
                let their_call = their_call.escape_ascii();
                mismatch = format!("rank 0 called {call}, and rank {rank} called {their_call}");
            }
            values.push(value);
        }
        let mut public = match self.call {
            _ if !mismatch.is_empty() => Vec::new(),
            Collective::Barrier | Collective::Gather { root: 0 } => Vec::new(),
            Collective::Broadcast { root } => vec![values[root as usize].clone()],
            Collective::AllGather => std::mem::take(&mut values),
            Collective::Gather { .. } => {
                (self
                    .written
                    .write(store, &rendezvous.key("gathered"), &pack(&values)))
                .await?;
                Vec::new()
            }
        };
        public.push(mismatch.into());
        (self
            .written
            .write(store, &rendezvous.key("outcome"), &pack(&public)))
        .await?;
        Ok(match self.call {
            Collective::Gather { root: 0 } => [values, public].concat(),
            _ => public,
        })
    }
}
