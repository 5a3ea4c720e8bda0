//! Leaving in order. The last rank to leave deletes the group's keys, and a rank that hosts the store
//! learns when it may stop, although others may connect again.

use std::time::Duration;

use store_core::Result;

use super::Group;
use super::roster::unswept_chain;
use crate::deadlines::within;
use crate::encoding::to_json;
use crate::keys::remove;

/// Added to the count of those who have left by a rank that waits in [`leave_last`].
const HOST: i64 = 1 << 32;
/// How long the store has for its first answer to a rank that leaves after a failed call.
const TIMEOUT_AFTER_FAILURE: Duration = Duration::from_secs(3);

impl Group {
    /// Says that this rank is done with the group, without waiting for the others. The last rank to say
    /// so deletes the group's keys. The store stays open.
    ///
    /// Later calls fail as [`Closed`](store_core::ErrorKind::Closed), and closing again does nothing.
    pub async fn close(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.is_closed, true) {
            true => Ok(()),
            false => leave(self).await,
        }
    }
}

async fn leave(group: &Group) -> Result<()> {
    let (rank, rendezvous) = (&group.rank, group.rendezvous());
    let (store, size) = (&*rank.store, i64::from(group.world_size()));
    // Whoever has just waited in vain for the store is not to wait as long again.
    let patience = match group.unfinished {
        Some(_) => rank.timeout.min(TIMEOUT_AFTER_FAILURE),
        None => rank.timeout,
    };
    let leaving = async {
        within(store, patience, rank.release_claim()).await?;
        if group.is_swept().await? {
            return Ok(());
        }
        // A host may stop as soon as this is counted, so the other ranks make no further request.
        match store.add(&rendezvous.key("left"), 1).await? {
            left if left == HOST + size - 1 => store.set(&rendezvous.key("deserted"), b"").await,
            left if left == size && store.as_key_deletion().is_some() => delete_group(group).await,
            _ => Ok(()),
        }
    };
    within(store, rank.timeout, leaving).await
}

async fn delete_group(group: &Group) -> Result<()> {
    let (rank, store) = (&group.rank, &*group.rank.store);
    // No store can compare and delete, so an empty value keeps new ranks waiting until it is gone.
    let (key, own) = (rank.current_key(), to_json(&group.roster));
    if (store.compare_set(&key, &own, b"").await?).is_some_and(|current| !current.is_empty()) {
        // The next join has begun, and will sweep.
        return Ok(());
    }
    remove(store, &[key]).await?;
    for link in unswept_chain(rank, Some(group.roster.link())).await? {
        link.sweep_at_once(rank).await?;
    }
    Ok(())
}

/// Waits until all other ranks have called [`Group::close`].
pub async fn leave_last(group: Group) -> Result<()> {
    let (store, rendezvous) = (&*group.rank.store, group.rendezvous());
    let left = store.add(&rendezvous.key("left"), HOST).await? - HOST;
    if left + 1 < i64::from(group.world_size()) {
        (store.wait_for(&[&rendezvous.key("deserted")], group.rank.timeout)).await?;
    }
    Ok(())
}
