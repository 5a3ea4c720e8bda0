//! Notices a cluster that was replaced, or restored from a snapshot.
//!
//! A snapshot keeps the epoch, and a restored cluster's revision may be anything. So a handle also
//! remembers two changes that it has seen, and every transaction checks that they still happened.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use store_core::backend::nonce;
use store_core::{Bytes, Result};

use crate::failure::{is_compacted, is_future_revision, reset, restored, unexpected_reply};
use crate::members::Members;
use crate::messages::{Compare, KeyValue, Range, RangeReply};

/// A longer key would not fit a request beside the largest key and value.
const MAX_KNOWN_KEY_LEN: usize = 4 << 10;

/// A key that the handle knows was put at a revision. If that is undone, etcd was restored.
#[derive(Clone, PartialEq)]
pub(crate) struct KnownPut {
    pub(crate) key: Bytes,
    pub(crate) revision: i64,
    /// Until when nobody deletes the key, if that is known.
    pub(crate) kept_until: Option<SystemTime>,
}

/// What a handle has seen. A request is checked against a copy that was made before it was sent.
#[derive(Clone)]
pub(crate) struct SeenHistory {
    epoch_key: Bytes,
    epoch: Bytes,
    revision: i64,
    /// The receipt of the last write.
    written: Option<KnownPut>,
    /// The newest key that was read, if it is newer than the last write.
    read: Option<KnownPut>,
}

impl SeenHistory {
    fn known_puts(&self) -> impl Iterator<Item = &KnownPut> {
        self.written.iter().chain(&self.read)
    }

    pub(crate) fn same_epoch(&self) -> Compare {
        Compare::has_value(self.epoch_key.clone(), self.epoch.clone())
    }

    /// The conditions of a write. They also fail if the key of a known put was merely deleted.
    pub(crate) fn guards(&self) -> impl Iterator<Item = Compare> {
        let known_puts = self.known_puts();
        let kept = known_puts.map(|seen| Compare::modified_since(seen.key.clone(), seen.revision));
        kept.chain([self.same_epoch()])
    }

    /// What to read for [`History::verify`].
    pub(crate) fn probes(&self) -> impl Iterator<Item = Range> {
        let known_puts = self.known_puts();
        let known_puts = known_puts.map(|seen| Range::presence_of(seen.key.clone()));
        std::iter::once(Range::of(self.epoch_key.clone())).chain(known_puts)
    }
}

pub(crate) struct History {
    seen: Mutex<SeenHistory>,
    /// The time in the epoch, or 0 if it has none. Revisions grow more slowly than microseconds do, so with
    /// this added they go on growing in a namespace that takes this one's place.
    pub(crate) began: u64,
}

/// A random id, and the time in microseconds.
pub(crate) fn new_epoch() -> Bytes {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    format!("{}@{}", nonce(), now.as_micros()).into()
}

fn time_of(epoch: &[u8]) -> Option<u64> {
    str::from_utf8(epoch).ok()?.split_once('@')?.1.parse().ok()
}

impl History {
    pub(crate) fn new(epoch: KeyValue, revision: i64) -> Self {
        let began = time_of(&epoch.value).unwrap_or(0);
        let seen = Mutex::new(SeenHistory {
            epoch_key: epoch.key,
            epoch: epoch.value,
            revision,
            written: None,
            read: None,
        });
        Self { seen, began }
    }

    pub(crate) fn seen(&self) -> SeenHistory {
        self.seen.lock().clone()
    }

    pub(crate) fn note_write(&self, receipt: KnownPut) {
        let mut seen = self.seen.lock();
        seen.read.take_if(|read| read.revision <= receipt.revision);
        if (seen.written.as_ref()).is_none_or(|written| written.revision < receipt.revision) {
            seen.written = Some(receipt);
        }
    }

    pub(crate) fn note_read(&self, found: &KeyValue) {
        let mut seen = self.seen.lock();
        let is_newest = (seen.known_puts()).all(|put| put.revision < found.mod_revision);
        if is_newest && found.key.len() <= MAX_KNOWN_KEY_LEN {
            seen.read = Some(KnownPut {
                // The key is copied, since it shares its buffer with the whole reply.
                key: Bytes::copy_from_slice(&found.key),
                revision: found.mod_revision,
                kept_until: None,
            });
        }
    }

    /// Fails if a reply's `revision` is older than one that came before its request was sent.
    pub(crate) fn advance(&self, before: &SeenHistory, revision: i64) -> Result<()> {
        if revision < before.revision {
            return Err(restored());
        }
        let mut seen = self.seen.lock();
        seen.revision = seen.revision.max(revision);
        Ok(())
    }

    /// Judges the answers to the probes of `before`, which were read at `revision`.
    pub(crate) async fn verify(
        &self,
        members: &Arc<Members>,
        before: &SeenHistory,
        revision: i64,
        answers: &[RangeReply],
    ) -> Result<()> {
        let (epoch, answers) = answers.split_first().ok_or_else(unexpected_reply)?;
        if (epoch.kvs.first()).is_none_or(|epoch| epoch.value != before.epoch) {
            return Err(reset());
        }
        self.advance(before, revision)?;
        for (put, answer) in before.known_puts().zip(answers) {
            match answer.kvs.first() {
                Some(found) if found.mod_revision >= put.revision => {}
                None if was_deleted(members, put).await? => {
                    let mut seen = self.seen.lock();
                    seen.written.take_if(|written| written == put);
                    seen.read.take_if(|read| read == put);
                }
                _ => return Err(restored()),
            }
        }
        Ok(())
    }
}

/// Whether a known put whose key is missing was once there.
async fn was_deleted(members: &Arc<Members>, put: &KnownPut) -> Result<bool> {
    let at_its_revision = Range {
        revision: put.revision,
        ..Range::presence_of(put.key.clone())
    };
    match members.range(at_its_revision).await {
        Ok(found) => Ok((found.kvs.iter()).any(|found| found.mod_revision == put.revision)),
        Err(error) if is_future_revision(&error) => Ok(false),
        // A restore that bumps the revision marks all before it as compacted.
        Err(error) if is_compacted(&error) => {
            Ok((put.kept_until).is_none_or(|until| until < SystemTime::now()))
        }
        Err(error) => Err(error),
    }
}
