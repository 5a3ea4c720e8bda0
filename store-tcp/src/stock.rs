//! `check` and `wait` as a stock PyTorch client means them, on any store: a queue that has an item counts
//! as a key that exists.

use std::time::Duration;

use store_core::backend::{Backoff, Deadline};
use store_core::{ErrorKind, Queues, Result, Store, StoreExt};

use crate::client::ServerCalls;

/// Whether each of `names` is a key, or a queue with an item.
pub async fn check(store: &dyn Store, names: &[&str]) -> Result<bool> {
    match unseen_queues(store) {
        Some(queues) => Ok(from_first_absent(store, queues, names).await?.is_empty()),
        None => store.check(names).await,
    }
}

/// As [`Store::wait_for`], for what [`check`] counts as present.
pub async fn wait_for(store: &dyn Store, names: &[&str], timeout: Duration) -> Result<()> {
    let as_keys = store.wait_for(names, timeout);
    let Some(queues) = unseen_queues(store) else {
        return as_keys.await;
    };
    let mut pauses = unlikely_queue_pauses();
    let polling = poll_until_present(store, queues, names, || {
        tokio::time::sleep(pauses.next_pause())
    });
    let timeout = tokio::select! {
        () = polling => return Ok(()),
        waited = as_keys => match waited {
            Err(error) if error.kind() == ErrorKind::Timeout => error,
            waited => return waited,
        },
    };
    match Deadline::grace().run(check(store, names)).await {
        Some(Ok(true)) => Ok(()),
        _ => Err(timeout),
    }
}

/// The store's queues, unless its own `check` and `wait` see them, as those of a `tcp://` server do.
pub(crate) fn unseen_queues(store: &dyn Store) -> Option<&dyn Queues> {
    (store.as_queues()).filter(|_| store.extension::<dyn ServerCalls>().is_err())
}

/// For the polls beside a wait that most likely means keys.
pub(crate) fn unlikely_queue_pauses() -> Backoff {
    Backoff::new(Duration::from_millis(20), Duration::from_secs(2))
}

/// What is left of `names` from the first that is neither a key nor a queue with an item.
async fn from_first_absent<'a>(
    store: &dyn Store,
    queues: &dyn Queues,
    mut names: &'a [&'a str],
) -> Result<&'a [&'a str]> {
    while !store.check(names).await? {
        // By halves, so that many names cost few requests.
        let mut candidates = names.len();
        while candidates > 1 {
            let half = candidates / 2;
            match store.check(&names[..half]).await? {
                true => (names, candidates) = (&names[half..], candidates - half),
                false => candidates = half,
            }
        }
        match names.split_first() {
            Some((name, rest)) if queues.queue_len(name).await? > 0 => names = rest,
            _ => return Ok(names),
        }
    }
    Ok(&[])
}

/// Ends once each of `names` has been a key or a queue with an item. No store can wait for an item without
/// taking it, so this runs beside a wait for the keys, and leaves failures for that to report.
///
/// `pause` comes before each poll, and what it gives is kept until the poll is over.
pub(crate) async fn poll_until_present<Pause: Future>(
    store: &dyn Store,
    queues: &dyn Queues,
    names: &[&str],
    mut pause: impl FnMut() -> Pause,
) {
    let mut left = names;
    while !left.is_empty() {
        let _turn = pause().await;
        left = match names {
            // The wait beside this one sees a key.
            [name] if queues.queue_len(name).await.is_ok_and(|len| len > 0) => &[],
            [_] => left,
            _ => from_first_absent(store, queues, left).await.unwrap_or(left),
        };
    }
}
