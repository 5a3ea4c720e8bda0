//! A connection as a source of leases.

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{Effect, LeaseClaim, LeaseSource, Wakeups};
use store_core::{Leases, Result, async_trait};

use super::clock::Clock;
use super::database::{Database, Settings};
use super::lease_table::LeaseTable;
use crate::engine::Attempt;
use crate::worker::Worker;

pub(super) struct SqliteLeases {
    worker: Arc<Worker<Database>>,
    settings: Settings,
    clock: Clock,
}

impl SqliteLeases {
    pub(super) fn offer(
        worker: Arc<Worker<Database>>,
        settings: Settings,
    ) -> Option<Arc<dyn LeaseSource>> {
        Some(Arc::new(Self {
            worker,
            clock: settings.clock.clone()?,
            settings,
        }))
    }

    async fn write<T: Send + 'static>(
        &self,
        claim: &LeaseClaim,
        change: fn(LeaseTable<'_>, &LeaseClaim) -> Attempt<T>,
    ) -> Result<T> {
        let _pending = self.settings.lease_writes.begin();
        let (claim, clock) = (claim.clone(), self.clock.clone());
        let body = move |db: &mut Database| change(LeaseTable::new(db, &clock), &claim);
        self.worker.transact(Effect::Write, body).await
    }
}

#[async_trait]
impl LeaseSource for SqliteLeases {
    async fn with_own_connections(self: Arc<Self>) -> Result<Arc<dyn LeaseSource>> {
        let settings = Settings {
            is_for_leases: true,
            ..self.settings.clone()
        };
        let open = move |_| Database::open(&settings, Wakeups::default());
        let worker = Worker::start(&self.settings.path, Duration::MAX, Wakeups::default(), open);
        Ok(Arc::new(Self {
            worker: Arc::new(worker.await?),
            settings: self.settings.clone(),
            clock: self.clock.clone(),
        }))
    }

    async fn acquire(&self, claim: &LeaseClaim) -> Result<Option<u64>> {
        self.write(claim, |table, claim| table.acquire(claim)).await
    }

    async fn renew(&self, claim: &LeaseClaim) -> Result<bool> {
        self.write(claim, |table, claim| table.renew(claim)).await
    }

    async fn release(&self, claim: &LeaseClaim) -> Result<()> {
        self.write(claim, |table, claim| table.release(claim)).await
    }

    async fn list(&self, prefix: &str) -> Result<Leases> {
        let (prefix, clock) = (prefix.to_owned(), self.clock.clone());
        let body = move |db: &mut Database| LeaseTable::new(db, &clock).list(&prefix);
        self.worker.transact(Effect::Read, body).await
    }

    async fn disconnect(&self) {
        let _ = self.worker.leave(Duration::MAX).await;
    }
}
