use std::fmt;
use std::time::Duration;

use store_core::backend::{Deadline, Driven, Effect};
use store_core::{Bytes, Error, Queues, Result, Store, StoreInfo, StoreUrl, async_trait};

use crate::driver::{HashDriver, queue_name};
use crate::machine::Command;
use crate::named;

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
    driven: Driven<HashDriver>,
    driver: HashDriver,
}

impl HashStore {
    /// A handle on a new, private table.
    pub fn new() -> Self {
        Self::on(HashDriver::default(), StoreInfo::new("hash://"))
    }

    pub(crate) fn open(url: &StoreUrl) -> Result<Self> {
        url.reject_credentials()?;
        url.reject_path()?;
        let info = url.finish()?;
        let driver = match url.authority() {
            "" => HashDriver::default(),
            name => HashDriver(named::table(name)),
        };
        Ok(Self::on(driver, info))
    }

    fn on(driver: HashDriver, info: StoreInfo) -> Self {
        let driven = Driven::in_memory(driver.clone(), info);
        Self { driven, driver }
    }

    /// As `try_get`, without a future, for the Python package. A closed handle finds nothing.
    #[doc(hidden)]
    pub fn peek(&self, key: &str) -> Option<Bytes> {
        let is_open = !self.driven.lifecycle().is_closed();
        is_open.then(|| self.driver.0.get(key.as_bytes()))?
    }

    /// None of these calls can be cut short once it has changed the table.
    async fn on_queue<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.driven
            .lifecycle()
            .until_closed(Effect::Read, call)
            .await
    }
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

store_core::forward_store!(HashStore {
    async fn close(&self) -> Result<()> {
        self.driven.close().await
    }

    fn as_queues(&self) -> Option<&dyn Queues> {
        Some(self)
    }
});

// An item is handed over in the step that takes it, so these need none of a driver's care for one in flight.
#[async_trait]
impl Queues for HashStore {
    async fn queue_push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.on_queue(self.driver.push(queue, item)).await
    }

    async fn queue_pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        let name = queue_name(queue);
        let deadline = Deadline::after(timeout);
        let popping = async {
            loop {
                if let Some(item) = self.driver.pop_now(&name)? {
                    return Ok(item);
                }
                let woken = self
                    .driver
                    .0
                    .wait(Command::Wait(std::iter::once(&name[..])), Some(&name));
                if deadline.run(woken).await.is_none() {
                    return Err(Error::timeout(deadline.elapsed()).with_missing_keys(&[queue]));
                }
            }
        };
        self.on_queue(popping).await
    }

    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        self.on_queue(async {
            tokio::task::coop::consume_budget().await;
            self.driver.pop_now(&queue_name(queue))
        })
        .await
    }

    async fn queue_len(&self, queue: &str) -> Result<u64> {
        self.on_queue(self.driver.queue_len(queue)).await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, poll};

    use super::*;

    #[tokio::test]
    async fn dropped_and_timed_out_waits_leave_no_waiter() {
        let store = HashStore::new();
        let mut wait = store.wait_for(&["a", "b"], Duration::MAX);
        let mut pop = store.queue_pop("q");
        assert!(poll!(&mut wait).is_pending() && poll!(&mut pop).is_pending());
        assert_eq!(store.driver.0.waiter_count(), 2);
        drop((wait, pop));
        let timeout = Duration::from_millis(1);
        store.wait_for(&["c"], timeout).await.unwrap_err();
        assert_eq!(store.driver.0.waiter_count(), 0);
    }

    #[test]
    fn it_needs_no_runtime() {
        let store = HashStore::new();
        assert_eq!(store.add("n", 2).now_or_never().unwrap().unwrap(), 2);
        store.close().now_or_never().unwrap().unwrap();
    }

    #[tokio::test]
    async fn tokens_grow_past_a_named_table_that_was_dropped() {
        let mut before = 0;
        for _ in 0..3 {
            let store = loop {
                let store = HashStore::open(&"hash://reopened".parse().unwrap()).unwrap();
                // The thread that renews leases may keep the last table for a moment.
                if store.add("opened", 1).await.unwrap() == 1 {
                    break store;
                }
            };
            let leasing = store.as_leasing().unwrap();
            let lease = leasing.acquire_lease("l", b"", Duration::from_secs(60));
            let token = lease.await.unwrap().unwrap().token();
            assert!(token > before, "{token} came after {before}");
            before = token;
            store.close().await.unwrap();
        }
    }

    #[test]
    fn a_named_table_lasts_as_long_as_its_handles() {
        let open = |url: &str| HashStore::open(&url.parse().unwrap()).unwrap();
        let has_key = |store: HashStore| store.check(&["k"]).now_or_never().unwrap().unwrap();
        let first = open("hash://lasting");
        first.set("k", b"").now_or_never().unwrap().unwrap();
        assert!(has_key(open("hash://lasting/")));
        assert!(!has_key(open("hash://other")) && !has_key(open("hash://")));
        drop(first);
        assert!(!has_key(open("hash://lasting")));
    }
}
