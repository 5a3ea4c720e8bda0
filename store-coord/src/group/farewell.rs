//! Lets a rank that hosts the store stop it, although others may connect again.

use store_core::Result;
use store_core::internal::borrowed;

use super::Group;
use crate::records::within;

/// Tells the rank in [`leave_last`] that this one needs the store no more.
pub async fn leave(group: Group) -> Result<()> {
    let (store, seat) = (&*group.rank.store, group.meeting("left").own_seat());
    within(store, group.rank.timeout, store.set(&seat, b"")).await
}

/// Waits until all other ranks have called [`leave`].
pub async fn leave_last(group: Group) -> Result<()> {
    let (store, mut seats) = (&*group.rank.store, group.meeting("left").seats());
    seats.swap_remove(group.rank() as usize);
    store.wait_for(&borrowed(&seats), group.rank.timeout).await
}
