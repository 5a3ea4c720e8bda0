//! A store with a link for each member, which a test can slow, cut or stall, and whose data can go back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use store_core::backend::{
    DeleteSource, Driven, Driver, LeaseClaim, LeaseSource, PrefixDeleteSource, add_to_counter,
    compare_matches,
};
use store_core::{Bytes, Error, ErrorKind, Leases, Result, Store, StoreInfo, async_trait};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

/// Runs a scenario for each of so many seeds, on a clock that jumps ahead.
pub fn simulate(seeds: u64, scenario: impl AsyncFn(u64, &mut Rng)) {
    for seed in 0..seeds {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        let run = std::panic::AssertUnwindSafe(|| {
            runtime.block_on(scenario(seed, &mut Rng::with_seed(seed)))
        });
        assert!(std::panic::catch_unwind(run).is_ok(), "seed {seed}");
    }
}

/// What a [`World`] stores.
#[derive(Clone, Debug, Default)]
pub struct Data {
    /// The values.
    pub keys: BTreeMap<String, Bytes>,
    /// The holder, who is also the token, and the end.
    leases: BTreeMap<String, (u64, Instant)>,
}

/// How a store, a link or a process fares.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    /// Requests and replies pass.
    Up,
    /// Requests and replies wait, as those of a frozen process do.
    Stalled,
    /// They fail.
    Cut,
}

/// The store. It is meant for a runtime whose clock is paused.
#[derive(Debug)]
pub struct World {
    /// What it holds.
    pub data: Mutex<Data>,
    /// The health of all links at once.
    pub health: watch::Sender<Health>,
    /// While it is set, writes wait and reads pass.
    pub holds_writes: watch::Sender<bool>,
    /// Requests, and the keys and leases in them.
    pub cost: Mutex<(usize, usize)>,
    on_write: Mutex<BTreeMap<String, Arc<Notify>>>,
    has_leases: bool,
    rng: Mutex<Rng>,
}

/// One handle's way to the store.
#[derive(Debug)]
pub struct Link {
    world: Arc<World>,
    /// Once it is stalled, the member is dead.
    pub process: watch::Sender<Health>,
    /// The health of the network on this way.
    pub health: watch::Sender<Health>,
}

#[derive(Clone)]
struct Client(Arc<Link>);

impl World {
    /// The `seed` decides the delays of requests and replies.
    pub fn new(seed: u64, has_leases: bool) -> Arc<Self> {
        Arc::new(Self {
            data: Mutex::default(),
            health: watch::Sender::new(Health::Up),
            holds_writes: watch::Sender::new(false),
            cost: Mutex::default(),
            on_write: Mutex::default(),
            has_leases,
            rng: Mutex::new(Rng::with_seed(seed)),
        })
    }

    /// A new handle, and its link.
    pub fn connect(self: &Arc<Self>) -> (Arc<dyn Store>, Arc<Link>) {
        let link = Arc::new(Link {
            world: Arc::clone(self),
            process: watch::Sender::new(Health::Up),
            health: watch::Sender::new(Health::Up),
        });
        (
            Arc::new(Driven::new(
                Client(Arc::clone(&link)),
                StoreInfo::new("simulated://"),
            )),
            link,
        )
    }

    /// The number of keys and leases, and the bytes of the keys.
    pub fn size(&self) -> (usize, usize) {
        let data = self.data.lock();
        let bytes = data
            .keys
            .iter()
            .map(|(key, value)| key.len() + value.len())
            .sum();
        (data.keys.len() + data.leases.len(), bytes)
    }
}

impl Client {
    async fn travel(&self) -> Result<()> {
        let delay = self.0.world.rng.lock().u64(..10);
        sleep(Duration::from_millis(delay)).await;
        for health in [&self.0.health, &self.0.world.health, &self.0.process] {
            if *health
                .subscribe()
                .wait_for(|health| *health != Health::Stalled)
                .await
                .unwrap()
                == Health::Cut
            {
                return Err(Error::new(ErrorKind::ConnectionLost, "cut").with_unknown_outcome());
            }
        }
        Ok(())
    }

    async fn call<T>(&self, keys: usize, apply: impl FnOnce(&mut Data) -> T) -> Result<T> {
        self.travel().await?;
        let reply = {
            let (mut cost, mut data) = (self.0.world.cost.lock(), self.0.world.data.lock());
            *cost = (cost.0 + 1, cost.1 + keys);
            data.leases.retain(|_, (_, end)| *end > Instant::now());
            apply(&mut data)
        };
        self.travel().await.map(|()| reply)
    }

    async fn change<T>(&self, keys: usize, apply: impl FnOnce(&mut Data) -> T) -> Result<T> {
        let mut holds_writes = self.0.world.holds_writes.subscribe();
        holds_writes.wait_for(|holds| !holds).await.unwrap();
        self.call(keys, apply).await
    }

    fn put(&self, data: &mut Data, key: &str, value: &[u8]) {
        data.keys.insert(key.into(), Bytes::copy_from_slice(value));
        self.0
            .world
            .on_write
            .lock()
            .remove(key)
            .iter()
            .for_each(|waiters| waiters.notify_waiters());
    }
}

#[async_trait]
impl Driver for Client {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        self.call(keys.len(), |data| {
            keys.iter()
                .map(|key| data.keys.get(*key).cloned())
                .collect()
        })
        .await
    }

    async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
        Ok(self.read(keys).await?.iter().map(Option::is_some).collect())
    }

    async fn until_present(&self, keys: &[&str]) -> Result<()> {
        for key in keys {
            let waiters = Arc::clone(
                self.0
                    .world
                    .on_write
                    .lock()
                    .entry((*key).into())
                    .or_default(),
            );
            let written = waiters.notified();
            if self.presence(&[key]).await? == [false] {
                written.await;
                self.travel().await?;
            }
        }
        Ok(())
    }

    async fn write(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        self.change(pairs.len(), |data| {
            pairs
                .iter()
                .for_each(|(key, value)| self.put(data, key, value))
        })
        .await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.change(1, |data| {
            let sum =
                add_to_counter(key, data.keys.get(key).map(|value| &value[..]), delta).unwrap();
            self.put(data, key, sum.to_string().as_bytes());
            sum
        })
        .await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        self.change(1, |data| {
            if compare_matches(data.keys.get(key).map(|value| &value[..]), expected) {
                self.put(data, key, desired);
            }
            data.keys.get(key).cloned()
        })
        .await
    }

    fn offer_deletion(self: Arc<Self>) -> Option<Arc<dyn DeleteSource>> {
        Some(self)
    }

    fn offer_prefix_deletion(self: Arc<Self>) -> Option<Arc<dyn PrefixDeleteSource>> {
        Some(self)
    }

    fn offer_leases(self: Arc<Self>) -> Option<Arc<dyn LeaseSource>> {
        self.0.world.has_leases.then_some(self)
    }

    async fn leave(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl DeleteSource for Client {
    async fn delete(&self, key: &str) -> Result<bool> {
        self.change(1, |data| data.keys.remove(key).is_some()).await
    }
}

#[async_trait]
impl PrefixDeleteSource for Client {
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        self.change(1, |data| {
            data.keys
                .extract_if(.., |key, _| key.starts_with(prefix))
                .count() as u64
        })
        .await
    }
}

#[async_trait]
impl LeaseSource for Client {
    fn runtime(&self) -> Result<tokio::runtime::Handle> {
        Ok(tokio::runtime::Handle::current())
    }

    async fn with_own_connections(self: Arc<Self>) -> Result<Arc<dyn LeaseSource>> {
        Ok(self)
    }

    async fn acquire(&self, claim: &LeaseClaim) -> Result<Option<u64>> {
        self.change(1, |data| {
            *data
                .leases
                .entry(claim.name.clone())
                .or_insert((claim.holder, Instant::now() + claim.ttl))
        })
        .await?;
        Ok(self.renew(claim).await?.then_some(claim.holder))
    }

    async fn renew(&self, claim: &LeaseClaim) -> Result<bool> {
        self.change(1, |data| {
            let own = data
                .leases
                .get_mut(&claim.name)
                .filter(|(holder, _)| *holder == claim.holder);
            own.map(|(_, end)| *end = Instant::now() + claim.ttl)
                .is_some()
        })
        .await
    }

    async fn release(&self, claim: &LeaseClaim) -> Result<()> {
        self.change(1, |data| {
            data.leases.retain(|_, (holder, _)| *holder != claim.holder)
        })
        .await
    }

    async fn list(&self, prefix: &str) -> Result<Leases> {
        let leases = self.call(0, |data| {
            let under = data
                .leases
                .iter()
                .filter(|(name, _)| name.starts_with(prefix));
            Leases::new(
                prefix,
                under.map(|(name, (token, _))| (name.clone(), *token, Bytes::new())),
            )
        });
        let leases = leases.await?;
        self.0.world.cost.lock().1 += leases.len();
        Ok(leases)
    }
}
