//! Recognises our databases, and creates them.

use rusqlite::Connection;

/// "RKST".
pub(super) const APPLICATION_ID: i32 = 0x524B_5354;
const VERSION: i32 = 1;

pub(super) const FOREIGN: &str = "is another application's database";

/// Keys are blobs, so that NUL is ordinary and the order is that of their bytes. Ids only grow, so a
/// waiter finds what is new by asking for the ids past the last that it saw.
const TABLES: &str = "
    CREATE TABLE entries (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        key BLOB NOT NULL UNIQUE,
        value BLOB NOT NULL
    ) STRICT;
    CREATE TABLE items (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        queue BLOB NOT NULL,
        item BLOB NOT NULL
    ) STRICT;
    CREATE INDEX items_by_queue ON items (queue, id);
";

/// The first lease creates this table, so that opening needs no write.
pub(super) const LEASE_TABLE: [&str; 2] = [
    "CREATE TABLE IF NOT EXISTS leases (
        token INTEGER PRIMARY KEY AUTOINCREMENT,
        name BLOB NOT NULL UNIQUE,
        holder INTEGER NOT NULL,
        boot TEXT NOT NULL,
        expiry INTEGER NOT NULL,
        value BLOB NOT NULL
    ) STRICT",
    "CREATE INDEX IF NOT EXISTS leases_by_expiry ON leases (boot, expiry)",
];

pub(super) enum SchemaState {
    Ours,
    Blank,
    /// The text is the reason, as the rest of a sentence about the file.
    Unusable(String),
}

/// Finds what the database holds, without a write.
pub(super) fn identify(connection: &Connection) -> rusqlite::Result<SchemaState> {
    let query = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
                 FROM pragma_application_id, pragma_user_version";
    let marks: (i32, i32, i64) = connection.query_row(query, [], |row| row.try_into())?;
    Ok(match marks {
        (APPLICATION_ID, VERSION, _) => SchemaState::Ours,
        (APPLICATION_ID, version, _) => SchemaState::Unusable(format!(
            "has schema version {version}, and this rankstore knows only version {VERSION}"
        )),
        (0, 0, 0) => SchemaState::Blank,
        _ => SchemaState::Unusable(FOREIGN.into()),
    })
}

/// Creates the tables, unless another process was quicker. Gives what is there afterwards.
pub(super) fn create(connection: &mut Connection) -> rusqlite::Result<SchemaState> {
    let transaction =
        connection.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate)?;
    if matches!(identify(&transaction)?, SchemaState::Blank) {
        transaction.execute_batch(TABLES)?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", VERSION)?;
    }
    let found = identify(&transaction)?;
    transaction.commit()?;
    Ok(found)
}
