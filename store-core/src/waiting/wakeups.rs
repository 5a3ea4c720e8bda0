//! Waiting, for a backend that is told when a key appears.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::Result;

/// The tasks of one handle that wait, by the name that each listens for. Waking a name costs time
/// for its own listeners only. Clones share one list.
#[derive(Clone, Debug, Default)]
pub struct Wakeups(Arc<Mutex<HashMap<Vec<u8>, watch::Sender<()>>>>);

impl Wakeups {
    /// Starts listening. Do this before looking at the store, or a wake-up can fall in between.
    pub fn listen(&self, name: &[u8]) -> Listener {
        let woken = self.0.lock().entry(name.to_vec()).or_default().subscribe();
        Listener {
            wakeups: self.clone(),
            name: name.to_vec(),
            woken,
        }
    }

    /// Wakes those who listen for `name`.
    pub fn wake(&self, name: &[u8]) {
        if let Some(listeners) = self.0.lock().get(name) {
            listeners.send_replace(());
        }
    }

    /// Wakes everyone, as is due when news may have been missed.
    pub fn wake_all(&self) {
        (self.0.lock().values()).for_each(|listeners| listeners.send_replace(()));
    }

    /// Whether anyone listens for `name`.
    pub fn has_listener(&self, name: &[u8]) -> bool {
        self.0.lock().contains_key(name)
    }

    /// Whether nobody listens.
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

/// One task's interest in a name. Dropping it leaves nothing behind.
#[derive(Debug)]
pub struct Listener {
    wakeups: Wakeups,
    name: Vec<u8>,
    woken: watch::Receiver<()>,
}

impl Listener {
    /// Ends once the name has been woken since listening began.
    pub async fn woken(mut self) {
        // The sender stays listed for as long as this exists.
        let _ = self.woken.changed().await;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut names = self.wakeups.0.lock();
        // Let go under the lock, so that of two last listeners one sees that it is the last.
        self.woken = watch::channel(()).1;
        if (names.get(&self.name)).is_some_and(|listeners| listeners.is_closed()) {
            names.remove(&self.name);
        }
    }
}

/// Ends when each of `keys` has been seen present. It has no deadline.
///
/// `presence` says which of some keys exist. `listen` starts listening for one key, and gives a
/// future that ends when that key may have appeared.
///
/// It listens for one missing key at a time, chosen at random. About half of the others have come by
/// the time that one does, so a wait for `n` keys is woken about `ln n` times and looks at `2n`.
pub async fn until_present<'k, Look, Listening, Woken>(
    keys: &[&'k str],
    presence: impl Fn(Vec<&'k str>) -> Look,
    listen: impl Fn(&'k str) -> Listening,
) -> Result<()>
where
    Look: Future<Output = Result<Vec<bool>>>,
    Listening: Future<Output = Result<Woken>>,
    Woken: Future<Output = ()>,
{
    let mut missing = keys.to_vec();
    while !missing.is_empty() {
        let mut present = presence(missing.clone()).await?.into_iter();
        missing.retain(|_| present.next() != Some(true));
        if let Some(&key) = fastrand::choice(&missing) {
            let woken = listen(key).await?;
            if presence(vec![key]).await? != [true] {
                woken.await;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::ready;

    use super::*;

    #[test]
    fn the_last_listener_unlists_its_name() {
        let wakeups = Wakeups::default();
        let (first, second) = (wakeups.listen(b"k"), wakeups.listen(b"k"));
        drop(first);
        assert!(!wakeups.is_empty());
        drop(second);
        assert!(wakeups.is_empty());
    }

    #[tokio::test]
    async fn keys_that_come_one_by_one_cost_a_linear_number_of_looks() {
        fastrand::seed(1);
        let names: Vec<_> = (0..10_000).map(|n| n.to_string()).collect();
        let keys: Vec<_> = names.iter().map(String::as_str).collect();
        let number = |key: &str| key.parse::<usize>().unwrap();
        let (arrived, looks) = (&Cell::new(0), Cell::new(0));
        let presence = |keys: Vec<&str>| {
            looks.set(looks.get() + keys.len());
            ready(Ok(keys.iter().map(|k| number(k) < arrived.get()).collect()))
        };
        let listen = |key| ready(Ok(async move { arrived.set(number(key) + 1) }));
        until_present(&keys, presence, listen).await.unwrap();
        assert_eq!(arrived.get(), 10_000);
        assert!(looks.get() < 60_000, "{}", looks.get());
    }
}
