//! An in-memory store with a choice of flaws.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use conformance_tests::{Fixture, unique_name};
use parking_lot::Mutex;
use store_core::{
    Appending, Bytes, Error, ErrorKind, KeyCounting, KeyDeletion, KeyListing, Limits,
    PrefixDeletion, PrefixStore, Queues, Registry, Result, Store, StoreExt, StoreInfo, async_trait,
};
use tokio::sync::{Notify, RwLock};
use tokio::task::yield_now;

use crate::network::Network;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    None,
    NoHooks,
    LostWakeUp,
    WaitsForAnyKey,
    WaitLocksHandle,
    RacyAdd,
    AddInDoubles,
    RacyCompareSet,
    EmptyIsMissing,
    NormalisesKeys,
    LeakingPrefix,
    ListsEverything,
    AppendUnsupported,
    HidesQueues,
    DeleteSaysYes,
    BlamesEveryKey,
    DroppedPopLosesItem,
    IgnoresClose,
    IgnoresLimit,
    ResendsAdd,
    HalfReplyIsCorruption,
    HalfSumIsCorruption,
    IgnoresRestart,
    PrefixIsAPattern,
    PrefixDeletionLeavesItsNamespace,
    PrefixDeletionCountsFirst,
    PrefixDeletionKeepsQueues,
    PrefixDeletionEndsWaits,
    KeepsFetchedItem,
}

pub async fn fixture(flaw: Flaw) -> Result<Fixture> {
    let network = Network::default();
    let (name, shared) = (unique_name(), network.clone());
    let fixture = Fixture::new(move |timeout| open(name.clone(), timeout, flaw, shared.clone()));
    Ok(match flaw {
        Flaw::NoHooks => fixture,
        _ => fixture.with_faults(network),
    })
}

async fn open(
    name: String,
    timeout: Duration,
    flaw: Flaw,
    network: Network,
) -> Result<Arc<dyn Store>> {
    let mut registry = Registry::new();
    store_hash::register(&mut registry);
    let life = *network.restarts.borrow();
    let bare = registry.open(&format!("hash://{name}-{life}")).await?;
    let inner = PrefixStore::new("inside", Arc::clone(&bare));
    let mut limits = Limits::default();
    limits.max_value_len = Some(1 << 20);
    Ok(Arc::new(Flawed {
        info: inner
            .info()
            .clone()
            .with_timeout(timeout)
            .with_limits(limits),
        lock: RwLock::default(),
        on_prefix_deletion: Notify::new(),
        fetched: Mutex::default(),
        inner,
        bare,
        flaw,
        network,
        life,
    }))
}

#[derive(Debug)]
struct Flawed {
    inner: PrefixStore,
    bare: Arc<dyn Store>,
    info: StoreInfo,
    lock: RwLock<()>,
    on_prefix_deletion: Notify,
    /// Taken by a pop that was then dropped.
    fetched: Mutex<Option<Bytes>>,
    flaw: Flaw,
    network: Network,
    life: u32,
}

impl Flawed {
    fn reset(&self) -> Result<()> {
        if *self.network.restarts.borrow() == self.life || self.flaw == Flaw::IgnoresRestart {
            return Ok(());
        }
        Err(Error::new(ErrorKind::StoreReset, "restarted"))
    }

    /// The inner store, for a call that carries `value`.
    fn store(&self, value: &[u8]) -> Result<&PrefixStore> {
        self.reset()?;
        if self.flaw != Flaw::IgnoresLimit {
            self.info.limits().check_value_len(value.len())?;
        }
        Ok(&self.inner)
    }

    fn key(&self, key: &str) -> String {
        match self.flaw {
            Flaw::NormalisesKeys => key.replace("//", "/"),
            _ => key.to_owned(),
        }
    }
}

#[async_trait]
impl Store for Flawed {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let _turn = self.lock.read().await;
        self.store(value)?.set(&self.key(key), value).await
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        if self.network.cuts_reply() {
            yield_now().await;
            if self.flaw == Flaw::HalfReplyIsCorruption {
                return Err(Error::new(ErrorKind::CorruptData, "half a reply"));
            }
        }
        let value = self.store(b"")?.try_get(&self.key(key)).await?;
        Ok(value.filter(|value| !value.is_empty() || self.flaw != Flaw::EmptyIsMissing))
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let store = self.store(b"")?;
        match self.flaw {
            Flaw::RacyAdd => {
                let sum = store.add(key, 0).await? + delta;
                yield_now().await;
                store.set(key, sum.to_string().as_bytes()).await?;
                Ok(sum)
            }
            Flaw::AddInDoubles => store.add(key, delta as f64 as i64).await,
            Flaw::ResendsAdd if self.network.cuts.swap(0, Ordering::SeqCst) > 0 => {
                store.add(key, delta * 2).await
            }
            Flaw::HalfSumIsCorruption if self.network.cuts_reply() => {
                yield_now().await;
                Err(Error::new(ErrorKind::CorruptData, "half a sum").with_unknown_outcome())
            }
            _ => store.add(key, delta).await,
        }
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        let store = self.store(desired)?;
        if self.flaw == Flaw::RacyCompareSet
            && store.try_get(key).await?.unwrap_or_default() == expected
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
            store.set(key, desired).await?;
            return Ok(Some(Bytes::copy_from_slice(desired)));
        }
        store.compare_set(key, expected, desired).await
    }

    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        let store = self.store(b"")?;
        match self.flaw {
            Flaw::LostWakeUp if !store.check(keys).await? => {
                tokio::time::sleep(timeout).await;
                store.wait_for(keys, Duration::ZERO).await
            }
            Flaw::WaitsForAnyKey => store.wait_for(&keys[..1], timeout).await,
            Flaw::WaitLocksHandle => {
                let _exclusive = self.lock.write().await;
                store.wait_for(keys, timeout).await
            }
            Flaw::BlamesEveryKey => {
                let outcome = store.wait_for(keys, timeout).await;
                outcome.map_err(|error| error.with_missing_keys(keys))
            }
            _ => {
                let mut life = self.network.restarts.subscribe();
                tokio::select! {
                    biased;
                    () = self.on_prefix_deletion.notified() => Err(Error::new(ErrorKind::Io, "swept")),
                    outcome = store.wait_for(keys, timeout) => outcome,
                    _ = life.changed(), if self.flaw != Flaw::IgnoresRestart => self.reset(),
                }
            }
        }
    }

    async fn close(&self) -> Result<()> {
        match self.flaw {
            Flaw::IgnoresClose => Ok(()),
            _ => self.inner.close().await,
        }
    }

    fn info(&self) -> &StoreInfo {
        &self.info
    }

    fn as_key_counting(&self) -> Option<&dyn KeyCounting> {
        Some(self)
    }

    fn as_key_deletion(&self) -> Option<&dyn KeyDeletion> {
        match self.flaw {
            Flaw::LeakingPrefix => self.bare.as_key_deletion(),
            _ => Some(self),
        }
    }

    fn as_key_listing(&self) -> Option<&dyn KeyListing> {
        Some(self)
    }

    fn as_appending(&self) -> Option<&dyn Appending> {
        Some(self)
    }

    fn as_prefix_deletion(&self) -> Option<&dyn PrefixDeletion> {
        Some(self)
    }

    fn as_queues(&self) -> Option<&dyn Queues> {
        (self.flaw != Flaw::HidesQueues).then_some(self)
    }
}

#[async_trait]
impl KeyCounting for Flawed {
    async fn num_keys(&self) -> Result<u64> {
        self.store(b"")?.num_keys().await
    }
}

#[async_trait]
impl KeyDeletion for Flawed {
    async fn delete_key(&self, key: &str) -> Result<bool> {
        Ok(self.store(b"")?.delete_key(key).await? || self.flaw == Flaw::DeleteSaysYes)
    }
}

#[async_trait]
impl KeyListing for Flawed {
    async fn list_keys(&self, prefix: &str) -> Result<Vec<String>> {
        let prefix = if self.flaw == Flaw::ListsEverything {
            ""
        } else {
            prefix
        };
        self.store(b"")?.list_keys(prefix).await
    }
}

#[async_trait]
impl PrefixDeletion for Flawed {
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let store = self.store(b"")?;
        match self.flaw {
            Flaw::PrefixIsAPattern => store.delete_prefix(prefix.trim_end_matches('*')).await,
            Flaw::PrefixDeletionLeavesItsNamespace => {
                store.delete_prefix(prefix.trim_end_matches('/')).await
            }
            Flaw::PrefixDeletionCountsFirst => {
                let counted = store.count_keys(prefix).await?;
                tokio::time::sleep(Duration::from_millis(10)).await;
                store.delete_prefix(prefix).await.and(Ok(counted))
            }
            Flaw::PrefixDeletionKeepsQueues => {
                let mut deleted = 0;
                for key in store.list_keys(prefix).await? {
                    deleted += u64::from(store.delete_key(&key).await?);
                }
                Ok(deleted)
            }
            Flaw::PrefixDeletionEndsWaits => {
                self.on_prefix_deletion.notify_waiters();
                store.delete_prefix(prefix).await
            }
            _ => store.delete_prefix(prefix).await,
        }
    }
}

#[async_trait]
impl Appending for Flawed {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        if self.flaw == Flaw::AppendUnsupported {
            return Err(Error::new(ErrorKind::Unsupported, "not implemented"));
        }
        let appending = self.store(bytes)?.capability::<dyn Appending>()?;
        appending.append(key, bytes).await
    }
}

#[async_trait]
impl Queues for Flawed {
    async fn queue_push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.store(item)?.queue_push(queue, item).await
    }

    async fn queue_pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        let item = self.store(b"")?.queue_pop_for(queue, timeout).await;
        if self.flaw == Flaw::DroppedPopLosesItem {
            yield_now().await;
        }
        item
    }

    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let store = self.store(b"")?;
        if self.flaw != Flaw::KeepsFetchedItem {
            return store.queue_try_pop(queue).await;
        }
        if let Some(item) = store.queue_try_pop(queue).await? {
            *self.fetched.lock() = Some(item);
            yield_now().await;
        }
        Ok(self.fetched.lock().take())
    }

    async fn queue_len(&self, queue: &str) -> Result<u64> {
        self.store(b"")?.queue_len(queue).await
    }
}
