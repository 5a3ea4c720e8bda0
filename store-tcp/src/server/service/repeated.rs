//! Keeps the reply to a long read that is repeated, as when all ranks ask for the same keys.

use store_core::Bytes;

use super::local::Service;
use crate::protocol::Fields;
use crate::server::output::SHARE_FROM;

/// A shorter list of keys is as quick to look up.
const SHORTEST_LIST: usize = 2 << 10;
/// The list and the reply may each take one part in so many of the memory, and no more than `LARGEST`.
const SHARE: usize = 64;
const LARGEST: usize = 16 << 20;

#[derive(Default)]
pub(super) struct LastRead {
    keys: Vec<u8>,
    /// It holds while the machine has not seen one of those keys change.
    values: Option<Bytes>,
}

impl Service {
    /// Whether these are the keys of the reply that is kept, which are so all present.
    #[inline]
    pub(super) fn has_reply_for(&self, keys: &Fields<'_>) -> bool {
        self.last_read.values.is_some()
            && self.last_read.keys == keys.encoded()
            && self.machine.is_unchanged()
    }

    /// The values of `keys`, each behind its length, if the last long read was of the same keys.
    #[inline]
    pub(in crate::server) fn repeated_read(&mut self, keys: &Fields<'_>) -> Option<Bytes> {
        if keys.encoded().len() < SHORTEST_LIST {
            return None;
        }
        if !self.has_reply_for(keys) {
            self.note_read(keys);
        }
        self.last_read.values.clone()
    }

    fn note_read(&mut self, keys: &Fields<'_>) {
        let (last, room) = (&mut self.last_read, LARGEST.min(self.memory.limit / SHARE));
        if let Some(outdated) = last.values.take() {
            self.memory.sendfile_cache.forget(&outdated);
            last.keys.clear();
        }
        if last.keys == keys.encoded() {
            self.last_read.values = self.encode(keys, room);
        } else if keys.encoded().len() <= room {
            keys.encoded().clone_into(&mut last.keys);
        }
    }

    /// The protocols differ on a missing value, and a large one is sent by reference anyway.
    fn encode(&mut self, keys: &Fields<'_>, room: usize) -> Option<Bytes> {
        let mut values = Vec::new();
        for key in keys.clone() {
            let value = self.machine.get(key);
            let value = value.filter(|value| value.len() < SHARE_FROM && values.len() < room)?;
            values.extend((value.len() as u64).to_le_bytes());
            values.extend_from_slice(value);
        }
        self.machine
            .look_out_for_changes(keys.clone().min()?, keys.clone().max()?);
        Some(values.into())
    }
}
