//! Elects one process to work for all.
//!
//! The leader's id is a field of a [`Record`](super::Record). The others watch only the leader's signs of
//! life. Once those stop, each tries to write its own id there, and the `compare_set` lets one win. An old
//! leader may go on for a moment, so each of a leader's decisions must be a `compare_set` too.
//!
//! Processes that give no signs of life elect one for a single result, with [`compute_once`].

use std::time::Duration;

use store_core::{Bytes, ErrorKind, Result, Store, StoreExt};

use super::Observer;
use crate::chunked::chunk_key;
use crate::keys::first_wins;

/// How long the process that [`compute_once`] has elected has, before another is elected.
const TERM: Duration = Duration::from_millis(500);

/// Where one process stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Election<'a> {
    /// This process is the leader.
    Won,
    /// Another is the leader, and is not known to be dead. This process must keep looking at its signs.
    Follow(&'a str),
    /// There is no leader, or a silent one. This process should stand.
    Open,
}

impl<'a> Election<'a> {
    /// `leader` is as the record has it.
    pub(crate) fn of(leader: Option<&'a str>, own_id: &str, observer: &Observer) -> Self {
        match leader {
            Some(leader) if leader == own_id => Self::Won,
            Some(leader) if !observer.is_silent(leader) => Self::Follow(leader),
            _ => Self::Open,
        }
    }
}

/// Gives the value of `key`, which one of the callers computes for all. It has no deadline.
///
/// The first to claim a term is elected for it. If the term passes without a value, all stand for the next.
/// The claims are named as chunks of `key`, so that [`remove`](crate::chunked::remove) deletes them with it.
pub(crate) async fn compute_once<Computing: Future<Output = Result<Vec<u8>>>>(
    store: &dyn Store,
    key: &str,
    own_id: &str,
    compute: impl Fn() -> Computing,
) -> Result<Bytes> {
    let mut term = 0;
    loop {
        term += 1;
        let elected = first_wins(store, &chunk_key(key, term), own_id.as_bytes()).await?;
        if elected == own_id && !store.check(&[key]).await? {
            first_wins(store, key, &compute().await?).await?;
        }
        match store.get_for(key, TERM).await {
            Err(error) if error.kind() == ErrorKind::Timeout => {}
            value => return value,
        }
    }
}
