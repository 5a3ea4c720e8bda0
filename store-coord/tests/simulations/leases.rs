//! Leases that run on a simulation's clock. One lasts until it is released or its handle is closed.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use store_core::backend::{Driven, Driver, LeaseClaim, LeaseSource};
use store_core::{Bytes, Leases, Result, Store, StoreInfo, async_trait};

/// The claim that holds each name. Its holder's number is also its token.
#[derive(Clone, Debug, Default)]
pub struct LeaseTable(Arc<Mutex<BTreeMap<String, LeaseClaim>>>);

impl LeaseTable {
    /// A new handle, which has leases and no keys.
    pub fn open(&self) -> Arc<dyn Store> {
        Arc::new(Driven::new(self.clone(), StoreInfo::new("leases://")))
    }
}

#[async_trait]
impl LeaseSource for LeaseTable {
    fn runtime(&self) -> Result<tokio::runtime::Handle> {
        Ok(tokio::runtime::Handle::current())
    }

    async fn with_own_connections(self: Arc<Self>) -> Result<Arc<dyn LeaseSource>> {
        Ok(self)
    }

    async fn acquire(&self, claim: &LeaseClaim) -> Result<Option<u64>> {
        let mut table = self.0.lock();
        let held = table.entry(claim.name.clone()).or_insert(claim.clone());
        Ok((held.holder == claim.holder).then_some(claim.holder))
    }

    async fn renew(&self, claim: &LeaseClaim) -> Result<bool> {
        Ok((self.0.lock().get(&claim.name)).is_some_and(|held| held.holder == claim.holder))
    }

    async fn release(&self, claim: &LeaseClaim) -> Result<()> {
        self.0.lock().retain(|_, held| held.holder != claim.holder);
        Ok(())
    }

    async fn list(&self, prefix: &str) -> Result<Leases> {
        let table = self.0.lock();
        let under = table.values().filter(|held| held.name.starts_with(prefix));
        let leases = under.map(|held| (held.name.clone(), held.holder, held.value.clone()));
        Ok(Leases::new(prefix, leases))
    }
}

/// A [`Link`](crate::link::Link) sends its calls on keys to its probe, so none comes here.
#[async_trait]
impl Driver for LeaseTable {
    async fn read(&self, _: &[&str]) -> Result<Vec<Option<Bytes>>> {
        unreachable!()
    }

    async fn presence(&self, _: &[&str]) -> Result<Vec<bool>> {
        unreachable!()
    }

    async fn until_present(&self, _: &[&str]) -> Result<()> {
        unreachable!()
    }

    async fn write(&self, _: &[(&str, &[u8])]) -> Result<()> {
        unreachable!()
    }

    async fn add(&self, _: &str, _: i64) -> Result<i64> {
        unreachable!()
    }

    async fn compare_set(&self, _: &str, _: &[u8], _: &[u8]) -> Result<Option<Bytes>> {
        unreachable!()
    }

    fn offer_leases(self: Arc<Self>) -> Option<Arc<dyn LeaseSource>> {
        Some(self)
    }

    async fn leave(&self) -> Result<()> {
        Ok(())
    }
}
