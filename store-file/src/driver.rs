//! The operations of a store, on any [`Engine`].

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{
    self, AppendSource, CountSource, DeleteSource, Driver, Effect, LeaseSource, ListSource,
    PrefixDeleteSource, QueueSource, Wakeups,
};
use store_core::{Bytes, Error, Result, StoreInfo, async_trait};

use crate::disk::LIMITS;
use crate::engine::{Attempt, Engine};
use crate::flock::Locker;
use crate::worker::Worker;

/// These limits keep each hold of the lock short while a prefix is deleted.
const DELETIONS_PER_TRANSACTION: usize = 1000;
const KEY_BYTES_PER_TRANSACTION: usize = 4 << 20;

/// The driver of both formats.
#[allow(missing_debug_implementations)] // No caller can get at one.
pub struct FileDriver<E> {
    pub(crate) worker: Arc<Worker<E>>,
    pub(crate) wakeups: Wakeups,
    pub(crate) leases: Option<Arc<dyn LeaseSource>>,
    /// Only SQLite has queues.
    pub(crate) queues: fn(Arc<Self>) -> Option<Arc<dyn QueueSource>>,
    timeout: Duration,
}

#[allow(private_bounds)] // The type is public only to be named in an alias.
impl<E: Engine> FileDriver<E> {
    pub(crate) async fn open(
        path: &Path,
        info: &StoreInfo,
        open: impl Fn(Wakeups, Rc<Locker>) -> Attempt<E> + Send + 'static,
    ) -> Result<Self> {
        let (wakeups, timeout) = (Wakeups::default(), info.timeout());
        let to_wake = wakeups.clone();
        let open = move |locker| open(to_wake.clone(), locker);
        let worker = Worker::start(path, timeout, wakeups.clone(), open).await;
        Ok(Self {
            worker: Arc::new(worker.map_err(|error| error.with_store(info.url()))?),
            leases: None,
            queues: |_| None,
            wakeups,
            timeout,
        })
    }

    /// A transaction on one key and some values.
    pub(crate) async fn on_key<T: Send + 'static, const N: usize>(
        &self,
        effect: Effect,
        key: &str,
        values: [&[u8]; N],
        body: impl Fn(&mut E, &str, &[Bytes; N]) -> Attempt<T> + Send + 'static,
    ) -> Result<T> {
        let (key, values) = (key.to_owned(), values.map(Bytes::copy_from_slice));
        let body = move |engine: &mut E| body(engine, &key, &values);
        self.worker.transact(effect, body).await
    }

    async fn read_each<T: Send + 'static>(
        &self,
        keys: &[&str],
        read: fn(&E, &str) -> Attempt<T>,
    ) -> Result<Vec<T>> {
        let keys = Vec::from_iter(keys.iter().map(|&key| key.to_owned()));
        let body = move |engine: &mut E| keys.iter().map(|key| read(engine, key)).collect();
        self.worker.transact(Effect::Read, body).await
    }
}

#[async_trait]
impl<E: Engine> Driver for FileDriver<E> {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        self.read_each(keys, E::get).await
    }

    async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
        self.read_each(keys, E::contains).await
    }

    async fn until_present(&self, keys: &[&str]) -> Result<()> {
        let presence = |keys: Vec<_>| async move { self.presence(&keys).await };
        let listen =
            |key: &str| std::future::ready(Ok(self.wakeups.listen(key.as_bytes()).woken()));
        backend::until_present(keys, presence, listen).await
    }

    async fn write(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        let pairs =
            Vec::from_iter((pairs.iter()).map(|&(key, value)| (key.to_owned(), value.to_vec())));
        let body = move |engine: &mut E| pairs.iter().try_for_each(|(k, v)| engine.put(k, v));
        self.worker.transact(Effect::Write, body).await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.on_key(Effect::Write, key, [], move |engine, key, []| {
            let sum = backend::add_to_counter(key, engine.get(key)?.as_deref(), delta)?;
            engine.put(key, sum.to_string().as_bytes())?;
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
        let compare = |engine: &mut E, key: &str, [expected, desired]: &[Bytes; 2]| {
            let current = engine.get(key)?;
            if !backend::compare_matches(current.as_deref(), expected) {
                return Ok(current);
            }
            engine.put(key, desired)?;
            Ok(Some(desired.clone()))
        };
        (self.on_key(Effect::Write, key, [expected, desired], compare)).await
    }

    fn offer_appending(self: Arc<Self>) -> Option<Arc<dyn AppendSource>> {
        Some(self)
    }

    fn offer_deletion(self: Arc<Self>) -> Option<Arc<dyn DeleteSource>> {
        Some(self)
    }

    fn offer_counting(self: Arc<Self>) -> Option<Arc<dyn CountSource>> {
        Some(self)
    }

    fn offer_listing(self: Arc<Self>) -> Option<Arc<dyn ListSource>> {
        Some(self)
    }

    fn offer_prefix_deletion(self: Arc<Self>) -> Option<Arc<dyn PrefixDeleteSource>> {
        Some(self)
    }

    fn offer_queues(self: Arc<Self>) -> Option<Arc<dyn QueueSource>> {
        (self.queues)(self)
    }

    fn offer_leases(self: Arc<Self>) -> Option<Arc<dyn LeaseSource>> {
        self.leases.clone()
    }

    async fn leave(&self) -> Result<()> {
        self.worker.leave(self.timeout).await
    }

    fn explain(&self, error: Error) -> Error {
        self.worker.explain(error)
    }
}

#[async_trait]
impl<E: Engine> AppendSource for FileDriver<E> {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.on_key(Effect::Write, key, [bytes], |engine, key, [bytes]| {
            let current = engine.get(key)?.unwrap_or_default();
            LIMITS.check_value_len(current.len() + bytes.len())?;
            engine.put(key, &[&current[..], bytes].concat())
        })
        .await
    }
}

#[async_trait]
impl<E: Engine> DeleteSource for FileDriver<E> {
    async fn delete(&self, key: &str) -> Result<bool> {
        (self.on_key(Effect::Write, key, [], |engine, key, []| engine.delete(key))).await
    }
}

#[async_trait]
impl<E: Engine> CountSource for FileDriver<E> {
    async fn count(&self) -> Result<u64> {
        (self.worker.transact(Effect::Read, |engine| engine.count())).await
    }
}

#[async_trait]
impl<E: Engine> ListSource for FileDriver<E> {
    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        (self.on_key(Effect::Read, prefix, [], |engine, prefix, []| {
            engine.list(prefix)
        }))
        .await
    }

    async fn count_prefix(&self, prefix: &str) -> Result<u64> {
        (self.on_key(Effect::Read, prefix, [], |engine, prefix, []| {
            engine.count_prefix(prefix)
        }))
        .await
    }
}

#[async_trait]
impl<E: Engine> PrefixDeleteSource for FileDriver<E> {
    /// The keys are listed once, since the log has no index and would be searched again for each batch.
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let keys = self.list(prefix).await?;
        let sizes = keys.iter().map(String::len);
        let batches = backend::batches(sizes, DELETIONS_PER_TRANSACTION, KEY_BYTES_PER_TRANSACTION);
        let (mut deleted, mut transactions) = (0, 0);
        let deleting = async {
            for batch in batches {
                transactions += 1;
                let keys = keys[batch].to_vec();
                let body = move |engine: &mut E| -> Attempt<u64> {
                    (keys.iter().map(|key| engine.delete(key).map(u64::from))).sum()
                };
                deleted += self.worker.transact(Effect::Write, body).await?;
            }
            loop {
                transactions += 1;
                let items = self.on_key(Effect::Write, prefix, [], |engine, prefix, []| {
                    engine.delete_items(prefix, DELETIONS_PER_TRANSACTION)
                });
                if items.await? < DELETIONS_PER_TRANSACTION {
                    return Ok(());
                }
            }
        };
        let outcome = deleting.await;
        backend::written_in_parts(transactions, outcome).map(|()| deleted)
    }
}
