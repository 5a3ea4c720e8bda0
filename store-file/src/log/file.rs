//! Locking, reading and extending the log, in step with PyTorch.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::io::Errno;
use store_core::backend::{Effect, Wakeups, add_to_counter};
use store_core::{Bytes, Error, ErrorKind, Result};

use super::records::{self, CLEANUP, Contents, DELETED_KEY, KEY, REFCOUNT, Tail};
use crate::disk::{self, Identity, gone, io_error, is_gone};
use crate::engine::{Attempt, AttemptError, Engine};
use crate::flock::{Locked, Locker};

#[derive(Clone, Copy)]
pub(super) enum Role {
    /// Keeps the counters, as PyTorch's handles do.
    Member { world_size: Option<u32> },
    /// Touches neither counter, so it neither hastens nor prevents the file's removal.
    Visitor,
}

/// The engine of a [`FileStore`](super::FileStore).
#[allow(missing_debug_implementations)] // No caller can get at one.
pub struct LogFile {
    path: PathBuf,
    role: Role,
    identity: Identity,
    /// The file is held open so that no other can get its identity. It is never locked: a forked child would
    /// inherit it, and keep the lock of a parent that died.
    _pin: File,
    locker: Rc<Locker>,
    contents: Contents,
    cached_tail: Option<CachedTail>,
    /// The records of the transaction in progress.
    pending: Vec<u8>,
    wakeups: Wakeups,
}

/// What was found behind the last whole record, which holds until the file changes.
struct CachedTail {
    file: Version,
    tail: Tail,
}

/// A file's length, and the time of its last change.
type Version = (u64, i64, i64);

/// Reads on from an offset, with no system call to seek.
struct ReaderAt<'a>(&'a File, u64);

impl Read for ReaderAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read_at(buffer, self.1)?;
        self.1 += len as u64;
        Ok(len)
    }
}

/// Spares each new key a lock while nobody listens. Whoever starts to listen meanwhile looks next.
fn waker(wakeups: &Wakeups) -> impl Fn(&[u8]) {
    let has_listeners = !wakeups.is_empty();
    move |key| {
        if has_listeners {
            wakeups.wake(key);
        }
    }
}

/// NFS sends a write when a descriptor is closed, and reports its failure only then. Closing a copy
/// keeps the lock, so that a failed write can be undone before anyone sees it.
fn write_and_flush(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let copy = file.try_clone()?;
    copy.write_all_at(bytes, offset)?;
    Ok(nix::unistd::close(copy)?)
}

impl LogFile {
    pub(super) fn open(
        path: &Path,
        role: Role,
        wakeups: Wakeups,
        locker: Rc<Locker>,
    ) -> Attempt<Self> {
        let is_new = disk::inspect(path)?.is_none();
        let may_create = is_new || matches!(role, Role::Member { .. });
        let mut options = OpenOptions::new();
        options.read(true).write(may_create).create(may_create);
        let failed = |cause| io_error("open", path, cause);
        let pin = options.open(path).map_err(failed)?;
        let mut file = Self {
            path: path.to_owned(),
            role,
            identity: Identity::of(&pin.metadata().map_err(failed)?),
            _pin: pin,
            locker,
            contents: Contents::default(),
            cached_tail: None,
            pending: Vec::new(),
            wakeups,
        };
        let joined = match role {
            Role::Visitor => file.catch_up(),
            Role::Member { .. } => {
                file.transact(Effect::Write, |file| file.add_to(REFCOUNT, 1).map(drop))
            }
        };
        match joined {
            // The last handle of an earlier job removed it just now, so the next attempt creates it.
            Err(AttemptError::Failed(error)) if error.kind() == ErrorKind::StoreReset => {
                Err(AttemptError::Busy)
            }
            joined => joined.map(|()| file),
        }
    }

    /// Takes the lock and reads what is new. Under the exclusive lock it also cuts off a torn tail.
    fn lock(&mut self, effect: Effect) -> Attempt<Locked> {
        let writes = effect == Effect::Write;
        // The file is opened afresh each time, which is also what makes NFS show other machines' writes.
        let opened = OpenOptions::new().read(true).write(writes).open(&self.path);
        let file = opened.map_err(|cause| self.failed("open", cause))?;
        let locked = self.locker.try_lock(file, effect);
        let locked =
            (locked.map_err(|cause| self.lock_refused(cause))?).ok_or(AttemptError::Busy)?;

        let metadata = locked
            .0
            .metadata()
            .map_err(|cause| self.failed("read", cause))?;
        let is_same = Identity::of(&metadata) == self.identity && metadata.nlink() > 0;
        if !is_same || metadata.len() < self.contents.len {
            return Err(gone(&self.path).into());
        }
        let tail = self.read_new(&locked.0, &metadata);
        match tail.map_err(|cause| self.failed("read", cause))? {
            tail @ (Tail::Foreign | Tail::Ambiguous) => return Err(self.refusal(tail).into()),
            Tail::Torn if writes => {
                let truncated = locked.0.set_len(self.contents.len);
                truncated.map_err(|cause| self.failed("mend", cause))?;
                let (path, offset) = (&self.path, self.contents.len);
                let len = metadata.len() - offset;
                tracing::warn!("cut a half-written record of {len} bytes off {path:?} at {offset}");
            }
            Tail::Torn | Tail::None => {}
        }
        Ok(locked)
    }

    fn read_new(&mut self, file: &File, metadata: &Metadata) -> io::Result<Tail> {
        let (start, end) = (self.contents.len, metadata.len());
        let version = (end, metadata.ctime(), metadata.ctime_nsec());
        let cached_tail = self
            .cached_tail
            .take()
            .filter(|cached_tail| cached_tail.file == version);
        if start == end {
            return Ok(Tail::None);
        }
        // Times are coarse, so the head of a cached tail is read again: it may have been cut off, and
        // followed by just as many bytes.
        let capacity = if cached_tail.is_some() {
            256
        } else {
            256 << 10
        };
        let log =
            BufReader::with_capacity((end - start).min(capacity) as usize, ReaderAt(file, start));
        let tail = (self.contents).replay(log, end - start, waker(&self.wakeups))?;
        if tail != Tail::Torn {
            return Ok(tail);
        }
        let tail = match cached_tail {
            Some(cached_tail) if self.contents.len == start => cached_tail.tail,
            _ => {
                let mut fragment = vec![0; (end - self.contents.len) as usize];
                file.read_exact_at(&mut fragment, self.contents.len)?;
                match records::ends_in_record(&fragment) {
                    true => Tail::Ambiguous,
                    false => Tail::Torn,
                }
            }
        };
        self.cached_tail = Some(CachedTail {
            file: version,
            tail,
        });
        Ok(tail)
    }

    fn commit(&mut self, locked: &Locked) -> Result<()> {
        let mut records = std::mem::take(&mut self.pending);
        if records.is_empty() {
            return Ok(());
        }
        if self.contents.len == 0 && matches!(self.role, Role::Visitor) {
            // This first record is what marks a file as a store.
            let mut marked = Vec::new();
            records::encode(&mut marked, REFCOUNT, "", b"0");
            records = [marked, records].concat();
        }
        if let Err(cause) = write_and_flush(&locked.0, &records, self.contents.len) {
            let error = self.failed("write to", cause);
            return Err(match locked.0.set_len(self.contents.len) {
                Ok(()) => error,
                Err(_) => error.with_unknown_outcome(),
            });
        }
        let wake = waker(&self.wakeups);
        let replayed = self
            .contents
            .replay(&records[..], records.len() as u64, wake);
        replayed
            .map(drop)
            .map_err(|cause| self.failed("read", cause))
    }

    /// Adds to one of the two counters.
    fn add_to(&mut self, counter: &[u8], delta: i64) -> Attempt<i64> {
        let current = match counter {
            REFCOUNT => &self.contents.refcount,
            _ => &self.contents.cleanup,
        };
        let sum = add_to_counter("", current.as_deref(), delta).map_err(|_| {
            let (path, counter) = (&self.path, counter.escape_ascii());
            let message = format!("{path:?} is damaged: its {counter} is no number");
            Error::new(ErrorKind::CorruptData, message)
        })?;
        records::encode(&mut self.pending, counter, "", sum.to_string().as_bytes());
        Ok(sum)
    }

    fn failed(&self, action: &str, cause: io::Error) -> Error {
        match is_gone(&cause) {
            true => gone(&self.path),
            false => io_error(action, &self.path, cause),
        }
    }

    fn lock_refused(&self, cause: io::Error) -> Error {
        match Errno::from_io_error(&cause) {
            Some(Errno::NOSYS | Errno::OPNOTSUPP | Errno::NOLCK) => {
                let message = format!(
                    "the file system of {:?} does not support flock, which file:// needs; mount it \
                     with locking (on Lustre, -o flock) or use tcp://",
                    self.path
                );
                Error::new(ErrorKind::Unsupported, message).with_source(cause)
            }
            _ => self.failed("lock", cause),
        }
    }

    fn refusal(&self, tail: Tail) -> Error {
        let (path, offset) = (&self.path, self.contents.len);
        let message = if self.contents.refcount.is_none() {
            format!("{path:?} is not a FileStore file; it was left untouched")
        } else {
            let other_cause = match tail {
                Tail::Ambiguous => {
                    ", or a writer died there, and what looks like later records is part of its \
                     value or was added by PyTorch"
                }
                _ => "",
            };
            format!(
                "{path:?} is damaged from byte {offset} on{other_cause}; it was left untouched. To \
                 go on with only what was stored before that byte, keep a copy of the file and run \
                 `truncate -s {offset}` on it, once"
            )
        };
        Error::new(ErrorKind::CorruptData, message)
    }

    /// Keys that are not UTF-8 are left out, since no call could name them.
    fn keys(&self) -> impl Iterator<Item = &str> {
        let keys = self.contents.values.keys();
        keys.filter_map(|key| str::from_utf8(key).ok())
    }
}

impl Engine for LogFile {
    fn transact<T>(
        &mut self,
        effect: Effect,
        body: impl FnOnce(&mut Self) -> Attempt<T>,
    ) -> Attempt<T> {
        let locked = self.lock(effect)?;
        self.pending.clear();
        let outcome = body(self)?;
        self.commit(&locked)?;
        Ok(outcome)
    }

    fn get(&self, key: &str) -> Attempt<Option<Bytes>> {
        Ok(self.contents.values.get(key.as_bytes()))
    }

    fn contains(&self, key: &str) -> Attempt<bool> {
        Ok(self.contents.values.contains(key.as_bytes()))
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Attempt<()> {
        records::encode(&mut self.pending, KEY, key, value);
        Ok(())
    }

    fn delete(&mut self, key: &str) -> Attempt<bool> {
        let existed = self.contains(key)?;
        if existed {
            records::encode(&mut self.pending, DELETED_KEY, key, b"");
        }
        Ok(existed)
    }

    fn count(&self) -> Attempt<u64> {
        Ok(self.contents.values.keys().len() as u64)
    }

    fn list(&self, prefix: &str) -> Attempt<Vec<String>> {
        let matching = self.keys().filter(|key| key.starts_with(prefix));
        let mut keys: Vec<_> = matching.map(str::to_owned).collect();
        keys.sort_unstable();
        Ok(keys)
    }

    fn count_prefix(&self, prefix: &str) -> Attempt<u64> {
        Ok(self.keys().filter(|key| key.starts_with(prefix)).count() as u64)
    }

    fn catch_up(&mut self) -> Attempt<()> {
        self.lock(Effect::Read).map(drop)
    }

    fn written_file(&self) -> PathBuf {
        self.path.clone()
    }

    fn leave(&mut self) -> Attempt<()> {
        let Role::Member { world_size } = self.role else {
            return Ok(());
        };
        let locked = match self.lock(Effect::Write) {
            Err(AttemptError::Failed(error)) if error.kind() == ErrorKind::StoreReset => {
                return Ok(());
            }
            locked => locked?,
        };
        self.pending.clear();
        let (closed, open) = (self.add_to(CLEANUP, 1)?, self.add_to(REFCOUNT, -1)?);
        self.commit(&locked)?;
        if open == 0 && world_size.is_some_and(|size| closed >= size.into()) {
            // This happens under the lock, so that nobody can join in between.
            match std::fs::remove_file(&self.path) {
                Err(cause) if !is_gone(&cause) => return Err(self.failed("remove", cause).into()),
                _ => {}
            }
        }
        Ok(())
    }
}
