//! One connection, and the statements on it.
//!
//! Nothing here opens the database as a plain file: closing that descriptor would drop the POSIX
//! locks of every connection in the process.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::types::FromSql;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, Params, Row};
use store_core::backend::{Effect, Wakeups};
use store_core::{Bytes, Error, ErrorKind};

use super::boots::LiveBoots;
use super::checkpoints::{Checkpoints, LOG_LIMIT};
use super::clock::Clock;
use super::forks::{Registration, refuse_inherited};
use super::paths::{self, NO_DATABASE, refusal, write_ahead_log};
use super::priority::PendingWrites;
use super::schema::{self, SchemaState};
use crate::disk::{Identity, gone, io_error, is_gone};
use crate::engine::{Attempt, AttemptError, Engine};

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) path: PathBuf,
    pub(super) syncs: bool,
    pub(super) is_one_machine: bool,
    /// The files that the handle's first connection found.
    pub(super) files: Arc<OnceLock<Vec<(PathBuf, Identity)>>>,
    pub(super) lease_writes: Arc<PendingWrites>,
    pub(super) is_for_leases: bool,
    /// Without a clock there are no leases.
    pub(super) clock: Option<Clock>,
}

/// The engine of a [`SqliteStore`](super::SqliteStore).
#[allow(missing_debug_implementations)] // No caller can get at one.
pub struct Database {
    connection: Connection,
    path: PathBuf,
    /// The database and its log. SQLite would go on writing to them where nobody else can see it.
    files: Vec<(PathBuf, Identity)>,
    checkpoints: Checkpoints,
    gives_way_to: Option<Arc<PendingWrites>>,
    registration: Option<Registration>,
    live_boots: Option<LiveBoots>,
    wakeups: Wakeups,
    /// The last ids that waiters were told of.
    last_entry: i64,
    last_item: i64,
}

/// What a queue's takers listen for. No key has this byte, which UTF-8 never uses.
pub(super) fn queue_signal(queue: &[u8]) -> Vec<u8> {
    [&[0xff], queue].concat()
}

/// The names that start with `prefix` are from the first up to the second.
pub(super) fn bounds(prefix: &str) -> (&[u8], Vec<u8>) {
    (prefix.as_bytes(), [prefix.as_bytes(), &[0xff]].concat())
}

impl Database {
    pub(super) fn open(settings: &Settings, wakeups: Wakeups) -> Attempt<Self> {
        let path = &settings.path;
        refuse_inherited(path)?;
        // A later connection must not create what was removed.
        log_len(settings.files.get().map_or(&[], Vec::as_slice))?;
        paths::check(path, settings.is_one_machine)?;
        let connection = connect(settings).map_err(|cause| match classify(path, cause) {
            AttemptError::Failed(error) => paths::explain_leftover_files(path, error).into(),
            busy => busy,
        })?;
        let connection = connection.map_err(|why| refusal(path, &why))?;
        let mut database = Self {
            connection,
            path: path.clone(),
            files: Vec::new(),
            checkpoints: Checkpoints::default(),
            gives_way_to: (!settings.is_for_leases).then(|| Arc::clone(&settings.lease_writes)),
            registration: None,
            live_boots: None,
            wakeups,
            last_entry: 0,
            last_item: 0,
        };
        database.last_entry = database.number("SELECT ifnull(max(id), 0) FROM entries", [])?;
        database.last_item = database.number("SELECT ifnull(max(id), 0) FROM items", [])?;
        // By now those reads have made sure that there is a log.
        for file in [path.clone(), write_ahead_log(path)] {
            let metadata = (file.metadata()).map_err(|cause| io_error("open", &file, cause))?;
            database.files.push((file, Identity::of(&metadata)));
        }
        database.registration = database
            .files
            .first()
            .map(|(_, identity)| Registration::new(*identity));
        if let Some(clock) = &settings.clock {
            let log = write_ahead_log(path);
            let joined = LiveBoots::join(&log, &clock.boot);
            database.live_boots = Some(joined.map_err(|cause| io_error("lock", &log, cause))?);
        }
        settings.files.get_or_init(|| database.files.clone());
        Ok(database)
    }

    /// Whether a connection that has this boot id is open, in any process.
    pub(super) fn is_live(&self, boot: &str) -> Attempt<bool> {
        let is_live = (self.live_boots.as_ref()).map_or(Ok(false), |live| live.contains(boot));
        Ok(is_live.map_err(|cause| io_error("test a lock of", &self.path, cause))?)
    }

    pub(super) fn execute(&self, sql: &str, params: impl Params) -> Attempt<usize> {
        let statement = self.connection.prepare_cached(sql);
        let changed = statement.and_then(|mut statement| statement.execute(params));
        changed.map_err(|cause| classify(&self.path, cause))
    }

    pub(super) fn first<T: FromSql>(&self, sql: &str, params: impl Params) -> Attempt<Option<T>> {
        let statement = self.connection.prepare_cached(sql);
        let row = statement.and_then(|mut statement| statement.query_row(params, |row| row.get(0)));
        row.optional().map_err(|cause| classify(&self.path, cause))
    }

    fn number(&self, sql: &str, params: impl Params) -> Attempt<i64> {
        Ok(self.first(sql, params)?.unwrap_or(0))
    }

    pub(super) fn rows<T>(&self, sql: &str, params: impl Params) -> Attempt<Vec<T>>
    where
        T: for<'row> TryFrom<&'row Row<'row>, Error = rusqlite::Error>,
    {
        let statement = self.connection.prepare_cached(sql);
        let rows = statement
            .and_then(|mut statement| statement.query_map(params, |row| row.try_into())?.collect());
        rows.map_err(|cause| classify(&self.path, cause))
    }

    /// Visits the rows of a query that gives an id and a name.
    fn each(
        &self,
        sql: &str,
        params: impl Params,
        mut visit: impl FnMut(i64, &[u8]),
    ) -> Attempt<()> {
        let visiting = || {
            let mut statement = self.connection.prepare_cached(sql)?;
            let mut rows = statement.query(params)?;
            while let Some(row) = rows.next()? {
                visit(row.get(0)?, row.get_ref(1)?.as_blob()?);
            }
            Ok(())
        };
        visiting().map_err(|cause| classify(&self.path, cause))
    }

    pub(super) fn push(&self, queue: &str, item: &[u8]) -> Attempt<()> {
        let sql = "INSERT INTO items (queue, item) VALUES (?, ?)";
        self.execute(sql, (queue.as_bytes(), item)).map(drop)
    }

    pub(super) fn pop(&self, queue: &str) -> Attempt<Option<Bytes>> {
        let sql = "DELETE FROM items WHERE id = (SELECT min(id) FROM items WHERE queue = ?)
                   RETURNING item";
        Ok(self
            .first::<Vec<u8>>(sql, [queue.as_bytes()])?
            .map(Bytes::from))
    }

    pub(super) fn has_item(&self, queue: &str) -> Attempt<bool> {
        Ok(self.number("SELECT 1 FROM items WHERE queue = ?", [queue.as_bytes()])? == 1)
    }

    pub(super) fn queue_len(&self, queue: &str) -> Attempt<u64> {
        let sql = "SELECT count(*) FROM items WHERE queue = ?";
        Ok(self.number(sql, [queue.as_bytes()])?.unsigned_abs())
    }
}

impl Engine for Database {
    fn transact<T>(
        &mut self,
        effect: Effect,
        body: impl FnOnce(&mut Self) -> Attempt<T>,
    ) -> Attempt<T> {
        let log_len = log_len(&self.files)?;
        let writes = effect == Effect::Write;
        if writes {
            if self
                .gives_way_to
                .as_ref()
                .is_some_and(|others| others.exist())
            {
                return Err(AttemptError::Busy);
            }
            self.checkpoints.before_write(&self.connection, log_len)?;
        }
        self.execute(if writes { "BEGIN IMMEDIATE" } else { "BEGIN" }, [])?;
        let outcome = body(self).and_then(|value| match self.execute("COMMIT", []) {
            // If only the sync failed, the commit is in the log, and a recovery would find it.
            Err(AttemptError::Failed(error)) if writes => Err(error.with_unknown_outcome().into()),
            committed => committed.map(|_| value),
        });
        if !self.connection.is_autocommit() {
            self.execute("ROLLBACK", [])?;
        }
        outcome
    }

    fn get(&self, key: &str) -> Attempt<Option<Bytes>> {
        let value =
            self.first::<Vec<u8>>("SELECT value FROM entries WHERE key = ?", [key.as_bytes()]);
        Ok(value?.map(Bytes::from))
    }

    fn contains(&self, key: &str) -> Attempt<bool> {
        Ok(self.number("SELECT 1 FROM entries WHERE key = ?", [key.as_bytes()])? == 1)
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Attempt<()> {
        // An upsert would write the id counter's page on every update too.
        let entry = (key.as_bytes(), value);
        if self.execute("UPDATE entries SET value = ?2 WHERE key = ?1", entry)? == 0 {
            self.execute("INSERT INTO entries (key, value) VALUES (?, ?)", entry)?;
        }
        Ok(())
    }

    fn delete(&mut self, key: &str) -> Attempt<bool> {
        Ok(self.execute("DELETE FROM entries WHERE key = ?", [key.as_bytes()])? > 0)
    }

    fn count(&self) -> Attempt<u64> {
        Ok(self
            .number("SELECT count(*) FROM entries", [])?
            .unsigned_abs())
    }

    fn list(&self, prefix: &str) -> Attempt<Vec<String>> {
        let sql = "SELECT id, key FROM entries WHERE key >= ? AND key < ? ORDER BY key";
        let mut keys = Vec::new();
        self.each(sql, bounds(prefix), |_, key| {
            keys.extend(String::from_utf8(key.to_vec()));
        })?;
        Ok(keys)
    }

    fn count_prefix(&self, prefix: &str) -> Attempt<u64> {
        let sql = "SELECT count(*) FROM entries WHERE key >= ? AND key < ?";
        Ok(self.number(sql, bounds(prefix))?.unsigned_abs())
    }

    fn delete_items(&mut self, prefix: &str, most: usize) -> Attempt<usize> {
        let sql = "DELETE FROM items WHERE id IN
                   (SELECT id FROM items WHERE queue >= ? AND queue < ? ORDER BY queue, id LIMIT ?)";
        let (first, past) = bounds(prefix);
        self.execute(sql, (first, past, most as i64))
    }

    fn catch_up(&mut self) -> Attempt<()> {
        self.transact(Effect::Read, |db| {
            let (mut last_entry, mut last_item) = (db.last_entry, db.last_item);
            db.each(
                "SELECT id, key FROM entries WHERE id > ?",
                [last_entry],
                |id, key| {
                    last_entry = last_entry.max(id);
                    db.wakeups.wake(key);
                },
            )?;
            db.each(
                "SELECT id, queue FROM items WHERE id > ?",
                [last_item],
                |id, queue| {
                    last_item = last_item.max(id);
                    db.wakeups.wake(&queue_signal(queue));
                },
            )?;
            (db.last_entry, db.last_item) = (last_entry, last_item);
            Ok(())
        })
    }

    fn written_file(&self) -> PathBuf {
        write_ahead_log(&self.path)
    }
}

/// The length of the log, which is the last of `files`. It fails if one of them is gone.
fn log_len(files: &[(PathBuf, Identity)]) -> Attempt<u64> {
    let mut len = 0;
    for (file, identity) in files {
        match file.metadata() {
            Ok(metadata) if Identity::of(&metadata) == *identity => len = metadata.len(),
            Err(cause) if !is_gone(&cause) => return Err(io_error("find", file, cause).into()),
            _ => return Err(gone(file).into()),
        }
    }
    Ok(len)
}

/// The inner error says why the file is not for us.
fn connect(settings: &Settings) -> rusqlite::Result<Result<Connection, String>> {
    let had_log = write_ahead_log(&settings.path).exists();
    let flags = OpenFlags::default() - OpenFlags::SQLITE_OPEN_URI;
    let mut connection = Connection::open_with_flags(&settings.path, flags)?;
    // The worker does the waiting, so that it can stop when the caller does.
    connection.busy_timeout(Duration::ZERO)?;
    // Closing would otherwise fold another application's log into its database.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, had_log)?;
    let found = match schema::identify(&connection)? {
        SchemaState::Blank => schema::create(&mut connection)?,
        found => found,
    };
    if let SchemaState::Unusable(why) = found {
        return Ok(Err(why));
    }
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    let mode: String = connection.query_row("PRAGMA journal_mode = WAL", [], |row| row.get(0))?;
    if mode != "wal" {
        return Ok(Err(
            "is on a file system where SQLite cannot keep its log".into()
        ));
    }
    // A log that SQLite starts afresh would otherwise keep its length.
    connection.pragma_update(None, "journal_size_limit", LOG_LIMIT as i64)?;
    let synchronous = if settings.syncs { "FULL" } else { "NORMAL" };
    connection.pragma_update(None, "synchronous", synchronous)?;
    // On macOS a plain fsync stops at the drive's cache.
    connection.pragma_update(None, "fullfsync", settings.syncs)?;
    Ok(Ok(connection))
}

fn classify(path: &Path, cause: rusqlite::Error) -> AttemptError {
    use ErrorCode::{DatabaseBusy, DatabaseCorrupt, DatabaseLocked, FileLockingProtocolFailed};
    let kind = match cause.sqlite_error_code() {
        Some(DatabaseBusy | DatabaseLocked | FileLockingProtocolFailed) => {
            return AttemptError::Busy;
        }
        Some(ErrorCode::NotADatabase) => return refusal(path, NO_DATABASE),
        Some(DatabaseCorrupt) => ErrorKind::CorruptData,
        _ => ErrorKind::Io,
    };
    // SQLite may quote the path, or names from the file.
    let mut cause = cause.to_string().escape_debug().to_string();
    // SQLite reports some ways of running out of space as a bare "disk I/O error".
    let space = path
        .parent()
        .and_then(|folder| fs2::available_space(folder).ok());
    if space == Some(0) && !cause.contains("full") {
        cause.push_str(": the disk is full");
    }
    let message = format!("cannot use {path:?}");
    Error::new(kind, message).with_source(cause).into()
}
