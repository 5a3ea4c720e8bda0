//! `sqlite://`: the embedded store that lasts.

mod database;
mod forks;
mod place;
mod schema;

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{Driven, Effect, QueueSource, Wake};
use store_core::{Bytes, Result, StoreUrl};

use crate::disk::LIMITS;
use crate::handle::Handle;
use database::{Database, Settings, queue_signal};

/// How long a pop waits for the lock before checking that its caller is still there.
const POP_PATIENCE: Duration = Duration::from_millis(50);

/// A store in a SQLite database on a local disk, which `sqlite://` opens. It has every capability.
///
/// An acknowledged write survives the death of any process. With `sync=true` it survives a power cut
/// too.
pub type SqliteStore = Driven<Handle<Database>>;

pub(crate) async fn open(url: StoreUrl) -> Result<SqliteStore> {
    let path = url.file_path()?;
    let settings = Settings {
        path: path.clone(),
        syncs: url.bool_option("sync")?.unwrap_or(false),
        is_one_machine: url.bool_option("one_machine")?.unwrap_or(false),
    };
    let info = url.finish()?.with_limits(LIMITS);
    let open = move |wakeups| Database::open(&settings, wakeups);
    let handle = Handle::open(&path, &info, open).await?;
    Ok(Driven::with_queues(handle, info))
}

impl Handle<Database> {
    async fn has_item(&self, queue: &str) -> Result<bool> {
        self.on_key(Effect::Read, queue, [], |db, queue, []| db.has_item(queue))
            .await
    }
}

impl QueueSource for Handle<Database> {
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

    async fn until_item(self: &Arc<Self>, queue: &str) -> Result<Wake> {
        let listener = self.wakeups.listen(&queue_signal(queue.as_bytes()));
        if !self.has_item(queue).await? {
            listener.woken().await;
        }
        Ok(Wake::default())
    }
}
