//! A backend written against the public API alone. It adds the scheme `toy://`, and running this
//! example puts it through the conformance suite.
//!
//! ```text
//! cargo run --example custom_backend
//! ```

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::Duration;

use conformance_tests::{Fixture, Hook, Limit, Suite};
use rankstore::backend::{Effect, Lifecycle, add_to_counter, compare_matches};
use rankstore::{Bytes, KeyDeletion, Registry, Result, Store, StoreInfo, StoreUrl, async_trait};
use tokio::sync::watch;

type Map = HashMap<String, Bytes>;

/// A map that tells every waiter of every change. That is simple, and slow with many waiters.
#[derive(Debug)]
struct ToyStore {
    map: watch::Sender<Map>,
    life: Lifecycle,
}

impl ToyStore {
    fn open(url: &StoreUrl, map: watch::Sender<Map>) -> Result<Self> {
        let mut limits = rankstore::Limits::default();
        limits.max_keys_per_call = url.parsed_option("max_keys")?;
        // After reading our own options: this rejects any others.
        let info = url.finish()?.with_limits(limits);
        let life = Lifecycle::new(info);
        Ok(Self { map, life })
    }

    async fn update<T>(&self, change: impl FnOnce(&mut Map) -> Result<T>) -> Result<T> {
        let updating = async {
            let mut outcome = None;
            self.map.send_modify(|map| outcome = Some(change(map)));
            outcome.expect("send_modify calls its closure")
        };
        self.life.call(Effect::Write, updating).await
    }
}

#[async_trait]
impl Store for ToyStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.update(|map| {
            map.insert(key.into(), Bytes::copy_from_slice(value));
            Ok(())
        })
        .await
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        let reading = async { Ok(self.map.borrow().get(key).cloned()) };
        self.life.call(Effect::Read, reading).await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.update(|map| {
            let sum = add_to_counter(key, map.get(key).map(|value| &value[..]), delta)?;
            map.insert(key.into(), sum.to_string().into());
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
        self.update(|map| {
            if compare_matches(map.get(key).map(|value| &value[..]), expected) {
                map.insert(key.into(), Bytes::copy_from_slice(desired));
            }
            Ok(map.get(key).cloned())
        })
        .await
    }

    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        let until_present = async {
            let mut changes = self.map.subscribe();
            for key in keys {
                // It fails only without a sender, and `self` is one.
                let _ = changes.wait_for(|map| map.contains_key(*key)).await;
            }
            Ok(())
        };
        let presence = |keys: &[&str]| {
            let map = self.map.borrow();
            std::future::ready(Ok(keys.iter().map(|key| map.contains_key(*key)).collect()))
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

    fn as_key_deletion(&self) -> Option<&dyn KeyDeletion> {
        Some(self)
    }
}

#[async_trait]
impl KeyDeletion for ToyStore {
    async fn delete_key(&self, key: &str) -> Result<bool> {
        self.update(|map| Ok(map.remove(key).is_some())).await
    }
}

/// The built-in schemes and `toy://`, whose handles all share one new map.
fn registry() -> Registry {
    let map = watch::Sender::new(Map::new());
    let mut registry = rankstore::registry();
    registry.register("toy", move |url| {
        std::future::ready(ToyStore::open(&url, map.clone()))
    });
    registry
}

fn main() -> ExitCode {
    let fresh_store = || async { Fixture::from_url(registry(), "toy://?max_keys=100000") };
    let suite = Suite::new("toy", fresh_store)
        .expecting(&["KeyDeletion"])
        .without_hooks(Hook::ALL)
        .without_limits(&[Limit::KeyLen, Limit::ValueLen]);
    conformance_tests::main([suite])
}
