//! The caller's keys and their values, in few allocations, since opening a file reads them all.

use std::hash::BuildHasher;

use bytes::BytesMut;
use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};
use store_core::Bytes;

/// Short records share blocks of this size. One that lives on keeps its whole block.
const BLOCK: usize = 2048;

#[derive(Debug)]
struct Pair {
    /// The key, then its value.
    bytes: Bytes,
    key_len: u32,
    /// The hash is kept so that the table grows without reading every key again.
    hash: u32,
}

impl Pair {
    fn key(&self) -> &[u8] {
        &self.bytes[..self.key_len as usize]
    }

    fn value(&self) -> Bytes {
        self.bytes.slice(self.key_len as usize..)
    }
}

/// The table takes some bits from each end.
fn widened(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

#[derive(Debug, Default)]
pub(super) struct Values {
    pairs: HashTable<Pair>,
    hasher: DefaultHashBuilder,
    block: BytesMut,
}

impl Values {
    fn hash(&self, key: &[u8]) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    fn find(&self, key: &[u8]) -> Option<&Pair> {
        (self.pairs).find(widened(self.hash(key)), |pair| pair.key() == key)
    }

    pub(super) fn get(&self, key: &[u8]) -> Option<Bytes> {
        self.find(key).map(Pair::value)
    }

    pub(super) fn contains(&self, key: &[u8]) -> bool {
        self.find(key).is_some()
    }

    pub(super) fn keys(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.pairs.iter().map(Pair::key)
    }

    /// Gives `key`, followed by `value`.
    pub(super) fn allocate(&mut self, key: &[u8], value: &[u8]) -> Bytes {
        let len = key.len() + value.len();
        if len > BLOCK / 8 {
            return [key, value].concat().into();
        }
        if len > self.block.capacity() {
            self.block = BytesMut::with_capacity(BLOCK);
        }
        self.block.extend_from_slice(key);
        self.block.extend_from_slice(value);
        self.block.split().freeze()
    }

    /// `bytes` is `key`, then its value. It says whether the key is new.
    pub(super) fn insert(&mut self, key: &[u8], bytes: Bytes) -> bool {
        let pair = Pair {
            bytes,
            // The format holds no longer one.
            key_len: key.len() as u32,
            hash: self.hash(key),
        };
        let is_same = |other: &Pair| other.hash == pair.hash && other.key() == key;
        let entry = (self.pairs).entry(widened(pair.hash), is_same, |pair| widened(pair.hash));
        let is_new = matches!(entry, Entry::Vacant(_));
        entry.insert(pair);
        is_new
    }

    pub(super) fn remove(&mut self, key: &[u8]) {
        let hash = widened(self.hash(key));
        if let Ok(entry) = self.pairs.find_entry(hash, |pair| pair.key() == key) {
            entry.remove();
        }
    }
}
