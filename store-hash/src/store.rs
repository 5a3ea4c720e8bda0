use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::backend::{self, Deadline, Effect, Lifecycle};
use store_core::{
    Appending, Bytes, Error, KeyCounting, KeyDeletion, KeyListing, Queues, Result, Store,
    StoreInfo, StoreUrl, async_trait,
};
use tokio::sync::oneshot;

use crate::named;
use crate::table::{Table, WaiterId};

type WakingTable = Table<oneshot::Sender<()>>;
pub(crate) type SharedTable = Mutex<WakingTable>;

/// A store in this process's memory, with every capability and no limits.
///
/// ```
/// use store_core::{Store, StoreExt};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> store_core::Result<()> {
/// let store = store_hash::HashStore::new();
/// store.set("greeting", b"hello").await?;
/// assert_eq!(store.get("greeting").await?, "hello");
/// # Ok(()) }
/// ```
pub struct HashStore {
    table: Arc<SharedTable>,
    life: Lifecycle,
}

impl HashStore {
    /// A handle on a new, private table.
    pub fn new() -> Self {
        Self {
            table: Arc::default(),
            life: Lifecycle::new(StoreInfo::new("hash://")),
        }
    }

    pub(crate) fn open(url: &StoreUrl) -> Result<Self> {
        url.reject_credentials()?;
        url.reject_path()?;
        let life = Lifecycle::new(url.finish()?);
        let table = match url.authority() {
            "" => Arc::default(),
            name => named::table(name),
        };
        Ok(Self { table, life })
    }

    /// Uses the table, then wakes those whom that satisfied.
    fn with_table<T>(&self, operation: impl FnOnce(&mut WakingTable) -> T) -> T {
        let mut table = self.table.lock();
        let outcome = operation(&mut table);
        for waiter in table.take_woken() {
            // A receiver that is gone was dropped just now, and its `Parked` cleans up.
            let _ = waiter.send(());
        }
        outcome
    }

    async fn call<T>(&self, operation: impl FnOnce(&mut WakingTable) -> T) -> Result<T> {
        self.try_call(|table| Ok(operation(table))).await
    }

    async fn try_call<T>(
        &self,
        operation: impl FnOnce(&mut WakingTable) -> Result<T>,
    ) -> Result<T> {
        // Nothing here ever blocks, so a caller's loop would otherwise starve its runtime.
        tokio::task::coop::consume_budget().await;
        let call = async { self.with_table(operation) };
        self.life.until_closed(Effect::Read, call).await
    }

    /// Waits until all of `names` are present. If dropped, it passes on a wake-up from `queue`.
    async fn until_present<'a>(&self, names: impl Iterator<Item = &'a [u8]>, queue: Option<&[u8]>) {
        let (sender, woken) = oneshot::channel();
        let Some(id) = self.with_table(|table| table.wait(names, sender)) else {
            return;
        };
        let mut parked = Parked {
            store: self,
            id,
            queue,
        };
        // The sender is dropped unused only by `parked`.
        let _ = woken.await;
        parked.queue = None;
    }
}

/// Removes a waiter when its future is dropped.
struct Parked<'a> {
    store: &'a HashStore,
    id: WaiterId,
    queue: Option<&'a [u8]>,
}

impl Drop for Parked<'_> {
    fn drop(&mut self) {
        self.store.with_table(|table| {
            if let (false, Some(queue)) = (table.cancel(self.id), self.queue) {
                table.pass_on_wake(queue);
            }
        });
    }
}

/// The table lets a wait see keys and queues alike. A byte that UTF-8 never has keeps them apart.
fn queue_name(queue: &str) -> Vec<u8> {
    [&[0xff], queue.as_bytes()].concat()
}

impl Default for HashStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for HashStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HashStore({})", self.info().url())
    }
}

#[async_trait]
impl Store for HashStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let value = Bytes::copy_from_slice(value);
        self.call(|table| drop(table.set(key.as_bytes(), value)))
            .await
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        self.call(|table| table.get(key.as_bytes()).cloned()).await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.try_call(|table| {
            let current = table.get(key.as_bytes()).map(|value| &value[..]);
            let sum = backend::add_to_counter(key, current, delta)?;
            table.set(key.as_bytes(), sum.to_string().into());
            Ok(sum)
        })
        .await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        self.call(|table| {
            table
                .compare_set(key.as_bytes(), expected, desired)
                .cloned()
        })
        .await
    }

    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        let until_present = async {
            let names: Vec<_> = keys.iter().map(|key| key.as_bytes()).collect();
            self.until_present(names.into_iter(), None).await;
            Ok(())
        };
        let presence = |keys: &[&str]| {
            let table = self.table.lock();
            let present = keys.iter().map(|key| table.is_present(key.as_bytes()));
            std::future::ready(Ok(present.collect()))
        };
        self.life.wait(keys, timeout, until_present, presence).await
    }

    async fn close(&self) -> Result<()> {
        self.life.close();
        Ok(())
    }

    fn info(&self) -> &StoreInfo {
        self.life.info()
    }

    async fn check(&self, keys: &[&str]) -> Result<bool> {
        self.call(|table| keys.iter().all(|key| table.is_present(key.as_bytes())))
            .await
    }

    async fn multi_get_for(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Bytes>> {
        backend::read_when_present(self, keys, timeout, |keys| {
            self.call(move |table| {
                let values = keys.iter().map(|key| table.get(key.as_bytes()).cloned());
                values.collect()
            })
        })
        .await
    }

    async fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        self.call(|table| {
            for (key, value) in pairs {
                table.set(key.as_bytes(), Bytes::copy_from_slice(value));
            }
        })
        .await
    }

    fn as_key_counting(&self) -> Option<&dyn KeyCounting> {
        Some(self)
    }

    fn as_key_deletion(&self) -> Option<&dyn KeyDeletion> {
        Some(self)
    }

    fn as_key_listing(&self) -> Option<&dyn KeyListing> {
        Some(self)
    }

    fn as_appending(&self) -> Option<&dyn Appending> {
        Some(self)
    }

    fn as_queues(&self) -> Option<&dyn Queues> {
        Some(self)
    }
}

#[async_trait]
impl KeyCounting for HashStore {
    async fn num_keys(&self) -> Result<u64> {
        self.call(|table| table.keys().len() as u64).await
    }
}

#[async_trait]
impl KeyDeletion for HashStore {
    async fn delete_key(&self, key: &str) -> Result<bool> {
        self.call(|table| table.delete(key.as_bytes()).is_some())
            .await
    }
}

#[async_trait]
impl KeyListing for HashStore {
    async fn list_keys(&self, prefix: &str) -> Result<Vec<String>> {
        let listing = self.call(|table| {
            let keys = table.keys().filter(|k| k.starts_with(prefix.as_bytes()));
            keys.map(|key| String::from_utf8_lossy(key).into_owned())
                .collect()
        });
        let mut keys: Vec<String> = listing.await?;
        keys.sort_unstable();
        Ok(keys)
    }
}

#[async_trait]
impl Appending for HashStore {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.call(|table| table.append(key.as_bytes(), bytes)).await
    }
}

#[async_trait]
impl Queues for HashStore {
    async fn queue_push(&self, queue: &str, item: &[u8]) -> Result<()> {
        let item = Bytes::copy_from_slice(item);
        self.call(|table| table.push(&queue_name(queue), item))
            .await
    }

    async fn queue_pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        let name = queue_name(queue);
        let deadline = Deadline::after(timeout);
        let popping = async {
            loop {
                if let Some(item) = self.with_table(|table| table.pop(&name)) {
                    return Ok(item);
                }
                let woken = self.until_present(std::iter::once(&name[..]), Some(&name));
                if deadline.run(woken).await.is_none() {
                    return Err(Error::timeout(deadline.elapsed()).with_missing_keys(&[queue]));
                }
            }
        };
        self.life.until_closed(Effect::Read, popping).await
    }

    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        self.call(|table| table.pop(&queue_name(queue))).await
    }

    async fn queue_len(&self, queue: &str) -> Result<u64> {
        self.call(|table| table.queue_len(&queue_name(queue)) as u64)
            .await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::poll;

    use super::*;

    #[tokio::test]
    async fn dropped_and_timed_out_waits_leave_no_waiter() {
        let store = HashStore::new();
        let mut wait = store.wait_for(&["a", "b"], Duration::MAX);
        let mut pop = store.queue_pop("q");
        assert!(poll!(&mut wait).is_pending() && poll!(&mut pop).is_pending());
        assert_eq!(store.table.lock().waiter_count(), 2);
        drop((wait, pop));
        let timeout = Duration::from_millis(1);
        store.wait_for(&["c"], timeout).await.unwrap_err();
        assert_eq!(store.table.lock().waiter_count(), 0);
    }

    #[test]
    fn a_named_table_lasts_as_long_as_its_handles() {
        let open = |url: &str| HashStore::open(&url.parse().unwrap()).unwrap();
        let has_key = |store: HashStore| store.table.lock().is_present(b"k");
        let first = open("hash://lasting");
        first.table.lock().set(b"k", Bytes::new());
        assert!(has_key(open("hash://lasting/")));
        assert!(!has_key(open("hash://other")) && !has_key(open("hash://")));
        drop(first);
        assert!(!has_key(open("hash://lasting")));
    }
}
