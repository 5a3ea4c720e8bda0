//! Looking at many names of any store, and polling those that it cannot wait for.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use crate::ext::borrowed;
use crate::remote::Backoff;
use crate::{Bytes, ErrorKind, Queues, Result, Store};

/// As many as a busy store can look up within a call's grace.
pub const KEYS_PER_LOOKUP: usize = 1024;

/// The value of each key, without waiting for those that are missing.
pub async fn read_present(store: &dyn Store, keys: &[String]) -> Result<Vec<Option<Bytes>>> {
    let (mut found, mut distinct) = (HashMap::new(), borrowed(keys));
    // A key that is named again must not cost another copy of its value.
    let mut named = HashSet::with_capacity(keys.len());
    distinct.retain(|key| named.insert(*key));
    for keys in distinct.chunks(KEYS_PER_LOOKUP) {
        let mut wanted = keys.to_vec();
        while !wanted.is_empty() {
            match store.multi_get_for(&wanted, Duration::ZERO).await {
                Ok(values) => found.extend(wanted.drain(..).zip(values)),
                Err(error) if error.is_unanswered() || error.missing_keys().is_empty() => {
                    return Err(error);
                }
                Err(error) => {
                    let missing: HashSet<_> =
                        error.missing_keys().iter().map(String::as_str).collect();
                    wanted.retain(|key| !missing.contains(key));
                }
            }
        }
    }
    Ok(keys.iter().map(|key| found.get(&**key).cloned()).collect())
}

/// Those of `keys` that the store lacks.
pub async fn absent(store: &dyn Store, keys: &[String]) -> Result<HashSet<String>> {
    let mut absent = HashSet::new();
    for keys in keys.chunks(KEYS_PER_LOOKUP) {
        match store.wait_for(&borrowed(keys), Duration::ZERO).await {
            Err(error) if error.kind() == ErrorKind::Timeout && !error.is_unanswered() => {
                absent.extend(error.missing_keys().iter().cloned());
            }
            outcome => outcome?,
        }
    }
    Ok(absent)
}

/// What is left of `names` from the first that is neither a key nor a queue with an item.
pub async fn from_first_absent<'a>(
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
pub async fn poll_until_present(
    store: &dyn Store,
    queues: &dyn Queues,
    names: &[&str],
    mut pauses: Backoff,
) {
    let mut left = names;
    while !left.is_empty() {
        pauses.pause().await;
        left = from_first_absent(store, queues, left).await.unwrap_or(left);
    }
}
