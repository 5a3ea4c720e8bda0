//! Finds what SQLite would get wrong about a path, or report only as "unable to open database file".

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use store_core::{Error, ErrorKind};

use super::schema::{APPLICATION_ID, FOREIGN};
use crate::disk::{self, io_error};
use crate::engine::{Attempt, AttemptError};

/// SQLite's smallest page. It would take a file of one byte for an empty one, and overwrite it.
const SHORTEST_DATABASE: u64 = 512;
const JOURNAL_MAGIC: &[u8] = b"\xd9\xd5\x05\xf9\x20\xa1\x63\xd7";
/// Linux follows this many links.
const MOST_LINKS: usize = 40;

pub(super) const NO_DATABASE: &str = "is not a SQLite database";

pub(super) fn refusal(path: &Path, why: &str) -> AttemptError {
    let message = format!("{path:?} {why}; it was left untouched");
    Error::new(ErrorKind::CorruptData, message).into()
}

/// The file that `path` leads to, which need not exist yet.
fn target(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let chain = std::iter::successors(Some(path.to_owned()), follow);
    chain.take(MOST_LINKS).last().unwrap_or_default()
}

/// SQLite puts its other files beside the real one, if the path is a link.
fn sidecar_file(path: &Path, suffix: &str) -> PathBuf {
    let mut name = target(path).into_os_string();
    name.push(suffix);
    name.into()
}

pub(super) fn write_ahead_log(path: &Path) -> PathBuf {
    sidecar_file(path, "-wal")
}

pub(super) fn check(path: &Path, is_one_machine: bool) -> Attempt<()> {
    let path = &target(path);
    let len = disk::inspect(path)?;
    if len.is_some_and(|len| (1..SHORTEST_DATABASE).contains(&len)) {
        return Err(refusal(path, NO_DATABASE));
    }
    if len.is_some() && has_foreign_journal(path) {
        return Err(refusal(path, FOREIGN));
    }
    if let (Some(system), false) = (disk::network_file_system(path), is_one_machine) {
        let message = format!(
            "{path:?} is on a network file system ({system}), where SQLite's log cannot be shared \
             between machines; use file://, or add one_machine=true if all processes run on this one"
        );
        return Err(Error::new(ErrorKind::Unsupported, message).into());
    }
    // The log is created beside the database, so the folder must be writable too.
    for place in len.map(|_| &**path).into_iter().chain(path.parent()) {
        let access = rustix::fs::access(place, Access::WRITE_OK);
        access.map_err(|cause| io_error("write to", place, io::Error::from(cause)))?;
    }
    Ok(())
}

/// Merely reading a database rolls back a journal that a crash left. We write one only to fill a
/// blank database, and to switch to WAL, when it holds the page with our id.
fn has_foreign_journal(path: &Path) -> bool {
    let mut journal = Vec::new();
    let read = File::open(sidecar_file(path, "-journal"))
        .and_then(|file| file.take(256 << 10).read_to_end(&mut journal));
    let pages_before = journal.get(16..).and_then(<[u8]>::first_chunk);
    read.is_ok()
        && journal.starts_with(JOURNAL_MAGIC)
        && pages_before.is_some_and(|pages| u32::from_be_bytes(*pages) > 1)
        && !(journal.windows(4)).any(|bytes| bytes == APPLICATION_ID.to_be_bytes())
}

/// Adds the likely cause to a bare "disk I/O error" while opening.
pub(super) fn explain_leftover_files(path: &Path, error: Error) -> Error {
    let index = sidecar_file(path, "-shm");
    if !error.to_string().ends_with("disk I/O error") || !index.exists() {
        return error;
    }
    let message = format!(
        "{error}; if some of its files were removed while in use, stop the processes that have it \
         open, and remove {index:?} too"
    );
    Error::new(error.kind(), message)
}
