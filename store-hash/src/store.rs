use std::fmt;

use store_core::backend::{AsDriven, Driven};
use store_core::{Bytes, Result, Store, StoreInfo, StoreUrl};

use crate::driver::HashDriver;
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
pub struct HashStore(Driven<HashDriver>);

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
        Self(Driven::in_memory(driver, info))
    }

    /// As [`Store::try_get`], without a future. A closed handle finds nothing.
    #[doc(hidden)]
    pub fn peek(&self, key: &str) -> Option<Bytes> {
        let is_open = !self.0.lifecycle().is_closed();
        is_open.then(|| self.0.driver().0.get(key.as_bytes()))?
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

impl AsDriven for HashStore {
    type Driver = HashDriver;

    fn as_driven(&self) -> &Driven<HashDriver> {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::{FutureExt, poll};
    use store_core::Queues;

    use super::*;

    #[tokio::test]
    async fn dropped_and_timed_out_waits_leave_no_waiter() {
        let store = HashStore::new();
        let mut wait = store.wait_for(&["a", "b"], Duration::MAX);
        let mut pop = store.queue_pop("q");
        assert!(poll!(&mut wait).is_pending() && poll!(&mut pop).is_pending());
        // A task waits at the table for the pop.
        tokio::task::yield_now().await;
        assert_eq!(store.0.driver().0.waiter_count(), 2);
        drop((wait, pop));
        let timeout = Duration::from_millis(1);
        store.wait_for(&["c"], timeout).await.unwrap_err();
        assert_eq!(store.0.driver().0.waiter_count(), 0);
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
