//! The generations that a group's name has had, and how their keys go without a listing.
//!
//! Each generation that is over links to the one before it. Its slots follow from its world size, and
//! the keys of its calls from the number of the call that rank 0 last began.

use serde::{Deserialize, Serialize};
use store_core::Result;

use super::rank::Rank;
use super::rendezvous::Rendezvous;
use crate::encoding::{from_json, to_json};
use crate::keys::{read_json, remove, remove_prefix};

/// A smaller group's keys cost less to delete one by one than a search of the store may.
const LEAST_RANKS_FOR_PREFIX_DELETION: u32 = 256;

/// The names of the variants are stored.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Purpose {
    Gathering,
    /// A liveness check: only live ranks fill its slots, so a timeout can name the dead.
    RollCall,
    Final,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Generation {
    pub(super) id: String,
    pub(super) purpose: Purpose,
    /// The rank that made it, and that rank's world size.
    pub(super) maker: (u32, u32),
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) previous: Option<Link>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Verdict {
    Next(Generation),
    Formed,
    Disagreement(String),
}

/// What it takes to find a generation's keys.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Link {
    id: String,
    world_size: u32,
}

impl Generation {
    pub(super) fn link(&self) -> Link {
        Link {
            id: self.id.clone(),
            world_size: self.maker.1,
        }
    }
}

impl Link {
    /// Where ranks take slots to join.
    pub(super) fn rendezvous<'a>(&self, rank: &'a Rank) -> Rendezvous<'a> {
        Rendezvous {
            rank,
            key_prefix: format!("{}g/{}/", rank.key_prefix, self.id),
            world_size: self.world_size,
            is_join: true,
        }
    }

    /// As [`sweep`](Self::sweep), for the one rank whose task that is. Every late rank sweeps too, and
    /// must not cost a search of the store.
    pub(super) async fn sweep_at_once(&self, rank: &Rank) -> Result<()> {
        let (store, rendezvous) = (&*rank.store, self.rendezvous(rank));
        if self.world_size >= LEAST_RANKS_FOR_PREFIX_DELETION
            && let Some(Verdict::Formed) = read_json(store, &rendezvous.key("verdict")).await?
            && remove_prefix(store, &rendezvous.key_prefix).await
        {
            return Ok(());
        }
        self.sweep(rank).await
    }

    pub(super) async fn sweep(&self, rank: &Rank) -> Result<()> {
        let (store, rendezvous) = (&*rank.store, self.rendezvous(rank));
        if let Some(Verdict::Formed) = read_json(store, &rendezvous.key("verdict")).await? {
            let last: u64 = read_json(store, &rendezvous.key("round"))
                .await?
                .unwrap_or(0);
            // All have come to the call before, and so have deleted their keys of any earlier than
            // these. Rank 0 may have ended the next before it could note that.
            for round in last.saturating_sub(3)..=last.saturating_add(2) {
                rendezvous.round(round).sweep().await?;
            }
        }
        rendezvous.sweep().await?;
        let others = ["round", "departure", "left", "deserted", "verdict"];
        remove(store, &others.map(|name| rendezvous.key(name))).await?;
        remove(store, &[rendezvous.key("previous")]).await
    }
}

/// `newest` and those before it that have not been swept, oldest first. Sweeping in that order keeps
/// the rest linked if it is cut short.
pub(super) async fn unswept_chain(rank: &Rank, mut newest: Option<Link>) -> Result<Vec<Link>> {
    let mut links = Vec::new();
    while let Some(link) = newest {
        newest = read_json(&*rank.store, &link.rendezvous(rank).key("previous")).await?;
        links.push(link);
    }
    links.reverse();
    Ok(links)
}

/// Moves `current` past the generations that have a successor, and gives where it ends.
pub(super) async fn catch_up(rank: &Rank) -> Result<Option<Generation>> {
    let (store, key) = (&*rank.store, rank.current_key());
    let mut stored = store.try_get(&key).await?;
    while let Some(current) = stored.filter(|current| !current.is_empty()) {
        let generation: Generation = from_json(&current)?;
        let verdict = generation.link().rendezvous(rank).key("verdict");
        let Some(Verdict::Next(next)) = read_json(store, &verdict).await? else {
            return Ok(Some(generation));
        };
        stored = store.compare_set(&key, &current, &to_json(&next)).await?;
    }
    Ok(None)
}

/// The generations that a later join will sweep. A slow rank may write to others after their sweep.
pub(super) async fn linked(rank: &Rank) -> Result<Vec<Link>> {
    let Some(newest) = catch_up(rank).await? else {
        return Ok(Vec::new());
    };
    let mut links = unswept_chain(rank, newest.previous.clone()).await?;
    links.push(newest.link());
    Ok(links)
}
