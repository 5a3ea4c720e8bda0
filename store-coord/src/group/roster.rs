//! A *roster* is one try at forming a group: a random id, under which each rank has a slot.
//!
//! The keys of old rosters go without a listing, since each roster that is over links to the one before it.
//! A roster's slots follow from its world size, and the keys of its calls from the number of the call that
//! rank 0 last began.

use serde::{Deserialize, Serialize};
use store_core::Result;

use super::rank::Rank;
use super::rendezvous::Rendezvous;
use crate::encoding::{from_json, to_json};
use crate::keys::{read_json, remove, remove_all_under};

/// The key that has the number of the call that rank 0 last began.
pub(super) const LAST_CALL: &str = "round";
/// A smaller group's keys cost less to delete one by one than a search of the store may.
const LEAST_RANKS_FOR_PREFIX_DELETION: u32 = 256;

/// What a roster is for. The names of the variants are stored.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Purpose {
    Gathering,
    /// A liveness check: only live ranks fill its slots, so a timeout can name the dead.
    RollCall,
    Final,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Roster {
    pub(super) id: String,
    pub(super) purpose: Purpose,
    /// The rank that made the roster, and that rank's world size.
    pub(super) maker: (u32, u32),
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) previous: Option<RosterLink>,
}

/// How a roster ended.
#[derive(Serialize, Deserialize)]
pub(super) enum Verdict {
    Next(Roster),
    Formed,
    Disagreement(String),
}

/// What it takes to find a roster's keys.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct RosterLink {
    id: String,
    world_size: u32,
}

impl Roster {
    pub(super) fn link(&self) -> RosterLink {
        RosterLink {
            id: self.id.clone(),
            world_size: self.maker.1,
        }
    }
}

impl RosterLink {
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
        {
            return remove_all_under(store, &rendezvous.key_prefix, self.sweep(rank)).await;
        }
        self.sweep(rank).await
    }

    pub(super) async fn sweep(&self, rank: &Rank) -> Result<()> {
        let (store, rendezvous) = (&*rank.store, self.rendezvous(rank));
        if let Some(Verdict::Formed) = read_json(store, &rendezvous.key("verdict")).await? {
            let last: u64 = read_json(store, &rendezvous.key(LAST_CALL))
                .await?
                .unwrap_or(0);
            // All ranks have come to the call before `last`, and so have deleted their keys of calls
            // earlier than these. Rank 0 may have ended the next call before it could note its number.
            for number in last.saturating_sub(3)..=last.saturating_add(2) {
                rendezvous.of_call(number).sweep().await?;
            }
        }
        rendezvous.sweep().await?;
        let others = [LAST_CALL, "departure", "left", "deserted", "verdict"];
        remove(store, &others.map(|name| rendezvous.key(name))).await?;
        remove(store, &[rendezvous.key("previous")]).await
    }
}

/// `newest` and the rosters before it that have not been swept, oldest first. Sweeping in that order keeps
/// the rest linked if it is cut short.
pub(super) async fn unswept_chain(
    rank: &Rank,
    mut newest: Option<RosterLink>,
) -> Result<Vec<RosterLink>> {
    let mut links = Vec::new();
    while let Some(link) = newest {
        newest = read_json(&*rank.store, &link.rendezvous(rank).key("previous")).await?;
        links.push(link);
    }
    links.reverse();
    Ok(links)
}

/// Moves `current` past the rosters that have a successor, and gives where it ends.
pub(super) async fn catch_up(rank: &Rank) -> Result<Option<Roster>> {
    let (store, key) = (&*rank.store, rank.current_key());
    let mut stored = store.try_get(&key).await?;
    while let Some(current) = stored.filter(|current| !current.is_empty()) {
        let roster: Roster = from_json(&current)?;
        let verdict = roster.link().rendezvous(rank).key("verdict");
        let Some(Verdict::Next(next)) = read_json(store, &verdict).await? else {
            return Ok(Some(roster));
        };
        stored = store.compare_set(&key, &current, &to_json(&next)).await?;
    }
    Ok(None)
}

/// The rosters that a later join will sweep. A slow rank may write to other rosters after their sweep.
pub(super) async fn linked(rank: &Rank) -> Result<Vec<RosterLink>> {
    let Some(newest) = catch_up(rank).await? else {
        return Ok(Vec::new());
    };
    let mut links = unswept_chain(rank, newest.previous.clone()).await?;
    links.push(newest.link());
    Ok(links)
}
