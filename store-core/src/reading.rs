//! Reading many keys of any store.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use bytes::Bytes;

use crate::call::{Backoff, Deadline};
use crate::{Error, ErrorKind, Result, Store};

/// Runs [`Store::multi_get_for`] for a backend that can read many keys at once.
///
/// `read` gives the value of each key, or `None` for one to wait for and read again. Keys that are
/// present cost that one read.
pub async fn read_when_present<'k, S, Read>(
    store: &S,
    keys: &[&'k str],
    timeout: Duration,
    read: impl Fn(Vec<&'k str>) -> Read,
) -> Result<Vec<Bytes>>
where
    S: Store + ?Sized,
    Read: Future<Output = Result<Vec<Option<Bytes>>>>,
{
    let deadline = Deadline::after(timeout);
    let mut values = vec![None; keys.len()];
    let unread = |values: &[Option<Bytes>]| -> Vec<&'k str> {
        let pairs = keys.iter().zip(values);
        pairs
            .filter_map(|(key, value)| value.is_none().then_some(*key))
            .collect()
    };
    let timed_out = || Error::timeout(deadline.elapsed());
    let reading = async {
        store.info().limits().check_keys(keys)?;
        let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(250));
        let mut has_waited = false;
        loop {
            let found = read(unread(&values)).await?;
            let gaps = values.iter_mut().filter(|value| value.is_none());
            gaps.zip(found).for_each(|(gap, value)| *gap = value);
            let missing = unread(&values);
            if missing.is_empty() {
                return Ok(());
            }
            // The wait ended and yet a key is missing: it was deleted, or it names a queue.
            if has_waited && deadline.run(backoff.pause()).await.is_none() {
                return Err(timed_out().with_missing_keys(&missing));
            }
            match store.wait_for(&missing, deadline.remaining()).await {
                Err(error) if error.kind() == ErrorKind::Timeout => {
                    // Restated, because the wait knows only its own share of the time.
                    return Err(error.after(deadline.elapsed()));
                }
                outcome => outcome?,
            }
            has_waited = true;
        }
    };
    let outcome = deadline.with_grace().run(reading).await;
    outcome
        .unwrap_or_else(|| Err(timed_out().with_missing_keys(&unread(&values)).unanswered()))
        .map_err(|error| error.with_store(store.info().url()))?;
    Ok(values.into_iter().flatten().collect())
}

/// As many keys as a busy store can look up within a call's grace.
const KEYS_PER_LOOKUP: usize = 1024;

pub(crate) async fn try_multi_get(
    store: &(impl Store + ?Sized),
    keys: &[&str],
) -> Result<Vec<Option<Bytes>>> {
    let (mut found, mut distinct) = (HashMap::new(), keys.to_vec());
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
    Ok(keys.iter().map(|key| found.get(key).cloned()).collect())
}

pub(crate) async fn absent(
    store: &(impl Store + ?Sized),
    keys: &[&str],
) -> Result<HashSet<String>> {
    let mut absent = HashSet::new();
    for keys in keys.chunks(KEYS_PER_LOOKUP) {
        match store.wait_for(keys, Duration::ZERO).await {
            Err(error) if error.kind() == ErrorKind::Timeout && !error.is_unanswered() => {
                absent.extend(error.missing_keys().iter().cloned());
            }
            outcome => outcome?,
        }
    }
    Ok(absent)
}
