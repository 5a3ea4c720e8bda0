//! `sqlite://`: the embedded store that lasts.

mod database;
mod forks;
mod place;
mod schema;

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{Departure, Effect, QueueSource, Takers};
use store_core::{Bytes, Queues, Result, StoreUrl, async_trait};

use crate::handle::Handle;
use database::{Database, Settings, queue_signal};

/// How long a pop waits for the lock before checking that its caller is still there.
const POP_PATIENCE: Duration = Duration::from_millis(50);

/// A store in a SQLite database on a local disk, which `sqlite://` opens. It has every capability.
///
/// An acknowledged write survives the death of any process. With `sync=true` it survives a power cut
/// too.
pub struct SqliteStore {
    handle: Arc<Handle<Database>>,
    takers: Takers<Handle<Database>>,
    departure: Departure,
}

impl SqliteStore {
    pub(crate) async fn open(url: StoreUrl) -> Result<Self> {
        let path = url.file_path()?;
        let settings = Settings {
            path: path.clone(),
            syncs: url.bool_option("sync")?.unwrap_or(false),
            is_one_machine: url.bool_option("one_machine")?.unwrap_or(false),
        };
        let open = move |wakeups| Database::open(&settings, wakeups);
        let handle = Handle::open(&path, url.finish()?, open).await?;
        let takers = Takers::new(Arc::clone(&handle));
        let (leaving, holding) = (Arc::clone(&handle), takers.clone());
        let departure = Departure::spawn(async move {
            leaving.life.closed().await;
            let pushed_back = holding.push_back(leaving.life.info()).await;
            pushed_back.and(leaving.leave().await)
        });
        Ok(Self {
            handle,
            takers,
            departure,
        })
    }
}

impl_store!(SqliteStore {
    fn as_queues(&self) -> Option<&dyn Queues> {
        Some(self)
    }
});

impl Handle<Database> {
    async fn has_item(&self, queue: &str) -> Result<bool> {
        self.on_key(Effect::Read, queue, [], |db, queue, []| db.has_item(queue))
            .await
    }
}

impl QueueSource for Handle<Database> {
    type Wake = ();

    async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.on_key(Effect::Write, queue, [item], |db, queue, [item]| {
            db.push(queue, item)
        })
        .await
    }

    async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        // Idle takers then never compete for the write lock.
        if !self.has_item(queue).await? {
            return Ok(None);
        }
        let queue = queue.to_owned();
        let pop = move |db: &mut Database| db.pop(&queue);
        (self.worker.transact_for(Effect::Write, POP_PATIENCE, pop)).await
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        self.on_key(Effect::Read, queue, [], |db, queue, []| db.queue_len(queue))
            .await
    }

    async fn until_item(self: &Arc<Self>, queue: &str) -> Result<()> {
        let listener = self.wakeups.listen(&queue_signal(queue.as_bytes()));
        if !self.has_item(queue).await? {
            listener.woken().await;
        }
        Ok(())
    }
}

// A pop that is cut short keeps its item for the next one, so it counts as a read.
#[async_trait]
impl Queues for SqliteStore {
    async fn queue_push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.handle
            .call(Effect::Write, self.handle.push(queue, item))
            .await
    }

    async fn queue_pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        let popping = self.takers.pop_for(queue, timeout);
        let outcome = self.handle.life.until_closed(Effect::Read, popping).await;
        outcome.map_err(|error| self.handle.worker.explain(error))
    }

    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        self.handle
            .call(Effect::Read, self.takers.try_pop(queue))
            .await
    }

    async fn queue_len(&self, queue: &str) -> Result<u64> {
        self.handle.call(Effect::Read, self.takers.len(queue)).await
    }
}
