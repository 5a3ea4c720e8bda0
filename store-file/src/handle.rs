//! The calls of a store, on any [`Engine`].

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{self, Effect, Lifecycle, Wakeups};
use store_core::{Bytes, Result, Store, StoreInfo};

use crate::disk;
use crate::engine::{Attempt, Engine};
use crate::worker::Worker;

pub(crate) struct Handle<E> {
    pub(crate) life: Lifecycle,
    pub(crate) worker: Worker<E>,
    pub(crate) wakeups: Wakeups,
}

fn owned(keys: &[&str]) -> Vec<String> {
    keys.iter().map(|&key| key.to_owned()).collect()
}

impl<E: Engine> Handle<E> {
    pub(crate) async fn open(
        path: &Path,
        info: StoreInfo,
        open: impl Fn(Wakeups) -> Attempt<E> + Send + 'static,
    ) -> Result<Arc<Self>> {
        let wakeups = Wakeups::default();
        let to_wake = wakeups.clone();
        let open = move || open(to_wake.clone());
        let worker = Worker::start(path, info.timeout(), wakeups.clone(), open).await;
        Ok(Arc::new(Self {
            worker: worker.map_err(|error| error.with_store(info.url()))?,
            life: Lifecycle::new(info.with_limits(disk::limits())),
            wakeups,
        }))
    }

    pub(crate) async fn leave(&self) -> Result<()> {
        let info = self.life.info();
        let left = self.worker.leave(info.timeout()).await;
        left.map_err(|error| error.with_store(info.url()))
    }

    /// Gives a call the handle's deadline.
    pub(crate) async fn call<T>(
        &self,
        effect: Effect,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let outcome = self.life.call(effect, call).await;
        outcome.map_err(|error| self.worker.explain(error))
    }

    /// A transaction on one key and some values, which are checked before they are copied.
    pub(crate) async fn on_key<T: Send + 'static, const N: usize>(
        &self,
        effect: Effect,
        key: &str,
        values: [&[u8]; N],
        body: impl Fn(&mut E, &str, &[Bytes; N]) -> Attempt<T> + Send + 'static,
    ) -> Result<T> {
        let limits = self.life.info().limits();
        limits.check_key(key)?;
        (values.iter()).try_for_each(|value| limits.check_value_len(value.len()))?;
        let (key, values) = (key.to_owned(), values.map(Bytes::copy_from_slice));
        let body = move |engine: &mut E| body(engine, &key, &values);
        self.worker.transact(effect, body).await
    }

    async fn read_each<T: Send + 'static>(
        &self,
        keys: &[&str],
        read: fn(&E, &str) -> Attempt<T>,
    ) -> Result<Vec<T>> {
        self.life.info().limits().check_keys(keys)?;
        let keys = owned(keys);
        let body = move |engine: &mut E| keys.iter().map(|key| read(engine, key)).collect();
        self.worker.transact(Effect::Read, body).await
    }

    pub(crate) async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let set = |engine: &mut E, key: &str, [value]: &[Bytes; 1]| engine.put(key, value);
        self.call(Effect::Write, self.on_key(Effect::Write, key, [value], set))
            .await
    }

    pub(crate) async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        let reading = self.on_key(Effect::Read, key, [], |engine, key, []| engine.get(key));
        self.call(Effect::Read, reading).await
    }

    pub(crate) async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let adding = self.on_key(Effect::Write, key, [], move |engine, key, []| {
            let sum = backend::add_to_counter(key, engine.get(key)?.as_deref(), delta)?;
            engine.put(key, sum.to_string().as_bytes())?;
            Ok(sum)
        });
        self.call(Effect::Write, adding).await
    }

    pub(crate) async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        let values = [expected, desired];
        let comparing = self.on_key(
            Effect::Write,
            key,
            values,
            |engine, key, [expected, desired]| {
                let current = engine.get(key)?;
                if !backend::compare_matches(current.as_deref(), expected) {
                    return Ok(current);
                }
                engine.put(key, desired)?;
                Ok(Some(desired.clone()))
            },
        );
        self.call(Effect::Write, comparing).await
    }

    pub(crate) async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let appending = self.on_key(Effect::Write, key, [bytes], |engine, key, [bytes]| {
            let current = engine.get(key)?.unwrap_or_default();
            disk::limits().check_value_len(current.len() + bytes.len())?;
            engine.put(key, &[&current[..], bytes].concat())
        });
        self.call(Effect::Write, appending).await
    }

    pub(crate) async fn delete_key(&self, key: &str) -> Result<bool> {
        let deleting = self.on_key(Effect::Write, key, [], |engine, key, []| engine.delete(key));
        self.call(Effect::Write, deleting).await
    }

    pub(crate) async fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        self.call(Effect::Write, async {
            self.life.info().limits().check_pairs(pairs)?;
            let pairs: Vec<_> = (pairs.iter())
                .map(|&(key, value)| (key.to_owned(), value.to_vec()))
                .collect();
            let body = move |engine: &mut E| pairs.iter().try_for_each(|(k, v)| engine.put(k, v));
            self.worker.transact(Effect::Write, body).await
        })
        .await
    }

    pub(crate) async fn check(&self, keys: &[&str]) -> Result<bool> {
        let present = self.call(Effect::Read, self.read_each(keys, E::contains));
        Ok(!present.await?.contains(&false))
    }

    pub(crate) async fn num_keys(&self) -> Result<u64> {
        let counting = self.worker.transact(Effect::Read, |engine| engine.count());
        self.call(Effect::Read, counting).await
    }

    pub(crate) async fn list_keys(&self, prefix: &str) -> Result<Vec<String>> {
        let prefix = prefix.to_owned();
        let listing = self
            .worker
            .transact(Effect::Read, move |engine| engine.list(&prefix));
        self.call(Effect::Read, listing).await
    }

    pub(crate) async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        let until_present = backend::until_present(
            keys,
            |keys| async move { self.read_each(&keys, E::contains).await },
            |key| std::future::ready(Ok(self.wakeups.listen(key.as_bytes()).woken())),
        );
        let presence = |keys| self.read_each(keys, E::contains);
        let outcome = self.life.wait(keys, timeout, until_present, presence).await;
        outcome.map_err(|error| self.worker.explain(error))
    }

    pub(crate) async fn multi_get_for(
        &self,
        store: &impl Store,
        keys: &[&str],
        timeout: Duration,
    ) -> Result<Vec<Bytes>> {
        let reading = backend::read_when_present(store, keys, timeout, |keys| async move {
            self.read_each(&keys, E::get).await
        });
        let outcome = self.life.until_closed(Effect::Read, reading).await;
        outcome.map_err(|error| self.worker.explain(error))
    }
}

/// Implements `Store`, and the capabilities of both formats, for a type with the fields `handle`
/// and `departure`. Further accessors go in the braces.
macro_rules! impl_store {
    ($store:ident { $($accessors:tt)* }) => {
        const _: () = {
            use std::time::Duration;

            use store_core::{
                Appending, Bytes, KeyCounting, KeyDeletion, KeyListing, Result, Store, StoreInfo,
                async_trait,
            };

            impl Drop for $store {
                fn drop(&mut self) {
                    self.handle.life.close();
                }
            }

            impl std::fmt::Debug for $store {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    write!(f, "{}({})", stringify!($store), self.info().url())
                }
            }

            #[async_trait]
            impl Store for $store {
                async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
                    self.handle.set(key, value).await
                }

                async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
                    self.handle.try_get(key).await
                }

                async fn add(&self, key: &str, delta: i64) -> Result<i64> {
                    self.handle.add(key, delta).await
                }

                async fn compare_set(
                    &self,
                    key: &str,
                    expected: &[u8],
                    desired: &[u8],
                ) -> Result<Option<Bytes>> {
                    self.handle.compare_set(key, expected, desired).await
                }

                async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
                    self.handle.wait_for(keys, timeout).await
                }

                async fn close(&self) -> Result<()> {
                    self.handle.life.close();
                    self.departure.finished().await
                }

                fn info(&self) -> &StoreInfo {
                    self.handle.life.info()
                }

                async fn check(&self, keys: &[&str]) -> Result<bool> {
                    self.handle.check(keys).await
                }

                async fn multi_get_for(
                    &self,
                    keys: &[&str],
                    timeout: Duration,
                ) -> Result<Vec<Bytes>> {
                    self.handle.multi_get_for(self, keys, timeout).await
                }

                async fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
                    self.handle.multi_set(pairs).await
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

                $($accessors)*
            }

            #[async_trait]
            impl KeyCounting for $store {
                async fn num_keys(&self) -> Result<u64> {
                    self.handle.num_keys().await
                }
            }

            #[async_trait]
            impl KeyDeletion for $store {
                async fn delete_key(&self, key: &str) -> Result<bool> {
                    self.handle.delete_key(key).await
                }
            }

            #[async_trait]
            impl KeyListing for $store {
                async fn list_keys(&self, prefix: &str) -> Result<Vec<String>> {
                    self.handle.list_keys(prefix).await
                }
            }

            #[async_trait]
            impl Appending for $store {
                async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
                    self.handle.append(key, bytes).await
                }
            }
        };
    };
}
