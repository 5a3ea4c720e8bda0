//! `sqlite://`: the embedded store that lasts.

mod boots;
mod checkpoints;
mod clock;
mod database;
mod forks;
mod lease_table;
mod leases;
mod paths;
mod priority;
mod schema;

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{Driven, Effect, QueueSource, Wake};
use store_core::{Bytes, Result, StoreUrl, async_trait};

use crate::disk::LIMITS;
use crate::driver::FileDriver;
use clock::Clock;
use database::{Database, Settings, queue_signal};
use leases::SqliteLeases;

/// How long a pop waits for the lock before checking that its caller is still there.
const POP_LOCK_TIMEOUT: Duration = Duration::from_millis(50);

/// A store in a SQLite database on a local disk, which `sqlite://` opens. It has every capability,
/// though leases need Linux.
///
/// An acknowledged write survives the death of any process. With `sync=true` it survives a power cut
/// too.
pub type SqliteStore = Driven<FileDriver<Database>>;

pub(crate) async fn open(url: StoreUrl) -> Result<SqliteStore> {
    let path = url.file_path()?;
    let settings = Settings {
        path: path.clone(),
        syncs: url.bool_option("sync")?.unwrap_or(false),
        is_one_machine: url.bool_option("one_machine")?.unwrap_or(false),
        files: Arc::default(),
        lease_writes: Arc::default(),
        is_for_leases: false,
        clock: Clock::of_this_machine(),
    };
    let info = url.finish()?.with_limits(LIMITS);
    let to_open = settings.clone();
    let open = move |wakeups, _| Database::open(&to_open, wakeups);
    let mut driver = FileDriver::open(&path, &info, open).await?;
    driver.leases = SqliteLeases::offer(Arc::clone(&driver.worker), settings);
    driver.queues = |driver| Some(driver);
    Ok(Driven::new(driver, info))
}

impl FileDriver<Database> {
    async fn has_item(&self, queue: &str) -> Result<bool> {
        self.on_key(Effect::Read, queue, [], |db, queue, []| db.has_item(queue))
            .await
    }
}

#[async_trait]
impl QueueSource for FileDriver<Database> {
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
        (self
            .worker
            .transact_for(Effect::Write, POP_LOCK_TIMEOUT, pop))
        .await
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        self.on_key(Effect::Read, queue, [], |db, queue, []| db.queue_len(queue))
            .await
    }

    async fn until_item(&self, queue: &str) -> Result<Wake> {
        let listener = self.wakeups.listen(&queue_signal(queue.as_bytes()));
        if !self.has_item(queue).await? {
            listener.woken().await;
        }
        Ok(Wake::default())
    }
}
