//! What someone who is no member may change.

use store_core::{KeyDeletion, Result, Store, StoreExt};

use super::agreement::Agreement;
use super::keys::Keys;
use super::tidying::delete_under;
use crate::errors::invalid;
use crate::parts::Record;

/// Deletes a membership that has no living member, and says whether there was one.
pub async fn remove(store: &dyn Store, name: &str) -> Result<bool> {
    let keys = Keys::new(name);
    delete_under(store, &keys.all).await?;
    let deletion = store.capability::<dyn KeyDeletion>()?;
    deletion.delete_key(&keys.record).await
}

/// Changes the labels of the members who get no seat, and the policy's state. It gives the labels as they then are.
/// `change` is applied to the latest of both, again and again, until it leaves them alone or fails.
pub async fn amend(
    store: &dyn Store,
    name: &str,
    change: impl Fn(&mut Vec<String>, &mut serde_json::Value) -> Result<()>,
) -> Result<Vec<String>> {
    let key = Keys::new(name).record;
    let mut found = Record::<Agreement>::read(store, &key).await?;
    while let Some(record) = found {
        let mut next = (*record).clone();
        change(&mut next.barred, &mut next.state)?;
        if next == *record {
            return Ok(next.barred);
        }
        next.version = next.version.saturating_add(1);
        found = Record::replace(store, &key, record.bytes(), &next).await?;
    }
    Err(invalid(format!("{name:?} has just been removed")))
}
