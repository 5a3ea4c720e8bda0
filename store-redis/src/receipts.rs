//! Numbers a handle's writes, so that the script can tell a resent one from a new one.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;

use crate::layout::Shard;

#[derive(Default)]
struct Book {
    last_id: u64,
    in_use: BTreeSet<u64>,
    /// A copy of some write may yet arrive, which only the receipts would stop.
    has_stray_copy: bool,
}

#[derive(Default)]
pub(crate) struct Receipts(Mutex<HashMap<Shard, Book>>);

/// One write's id. Once it is dropped, later writes tell the script to forget it.
pub(crate) struct Ticket<'a> {
    receipts: &'a Receipts,
    shard: Shard,
    pub(crate) id: u64,
    /// The lowest id in use.
    pub(crate) floor: u64,
    /// Set once every copy that was sent has been answered.
    pub(crate) is_settled: bool,
}

impl Receipts {
    pub(crate) fn issue(&self, shard: Shard) -> Ticket<'_> {
        let mut books = self.0.lock();
        let book = books.entry(shard).or_default();
        book.last_id += 1;
        book.in_use.insert(book.last_id);
        Ticket {
            receipts: self,
            shard,
            id: book.last_id,
            floor: book.in_use.first().copied().unwrap_or(book.last_id),
            is_settled: false,
        }
    }

    /// The shards whose receipts can be removed without waiting for them to expire.
    pub(crate) fn settled_shards(&self) -> Vec<Shard> {
        let books = self.0.lock();
        let settled =
            (books.iter()).filter(|(_, book)| book.in_use.is_empty() && !book.has_stray_copy);
        settled.map(|(shard, _)| *shard).collect()
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        if let Some(book) = self.receipts.0.lock().get_mut(&self.shard) {
            book.in_use.remove(&self.id);
            book.has_stray_copy |= !self.is_settled;
        }
    }
}
