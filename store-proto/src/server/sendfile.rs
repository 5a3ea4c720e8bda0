//! Copies of large values that many clients read, in files in memory.
//!
//! The kernel sends from such a file by reference. From our own memory it would make a copy for every
//! client, which is most of the cost of a broadcast.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::{Arc, Weak};

use bytes::Bytes;

/// Makes a file in memory that holds these pieces, one after the other.
pub type CopyToFile = fn(&[&[u8]]) -> io::Result<File>;

/// A shorter value gains too little to be worth a system call of its own.
pub(super) const SENDFILE_FROM: usize = 64 << 10;
const READS_BEFORE_COPYING: u32 = 4;
/// Each copy takes a descriptor.
const MAX_COPIES: usize = 8;
const MAX_BYTES: usize = 64 << 20;

/// A value as a reply, so behind its head. It is never written again.
#[derive(Debug)]
pub(super) struct SendfileCopy {
    pub(super) file: File,
    pub(super) len: usize,
}

struct Recent {
    value: Bytes,
    reads: u32,
    copy: Option<Arc<SendfileCopy>>,
}

pub(super) struct SendfileCache {
    /// The large values that were read of late, oldest first.
    recent: VecDeque<Recent>,
    /// Those that only unsent replies keep alive too.
    copies: Vec<Weak<SendfileCopy>>,
    max_bytes: usize,
    copy_to_file: Option<CopyToFile>,
}

impl SendfileCache {
    pub(super) fn new(copy_to_file: Option<CopyToFile>, max_bytes: usize) -> Self {
        Self {
            recent: VecDeque::new(),
            copies: Vec::new(),
            max_bytes: max_bytes.min(MAX_BYTES),
            copy_to_file,
        }
    }

    /// For values that are not stored, which a lasting cache would keep alive.
    pub(super) fn none() -> Self {
        Self::new(None, 0)
    }

    /// Counts a read of a stored value, and gives its copy if it has earned one and there is room.
    pub(super) fn read(&mut self, head: &[u8], value: &Bytes) -> Option<Arc<SendfileCopy>> {
        let copy_to_file = self.copy_to_file?;
        // A page of a kept reply starts where that reply does, so the lengths are compared too.
        let is_it = |recent: &&mut Recent| std::ptr::eq(&recent.value[..], &value[..]);
        let Some(recent) = self.recent.iter_mut().find(is_it) else {
            if self.recent.len() == MAX_COPIES {
                self.recent.pop_front();
            }
            self.recent.push_back(Recent {
                value: value.clone(),
                reads: 1,
                copy: None,
            });
            return None;
        };
        recent.reads = recent.reads.saturating_add(1);
        if recent.copy.is_none() && recent.reads > READS_BEFORE_COPYING {
            self.copies.retain(|copy| copy.strong_count() > 0);
            let used: usize = (self.copies.iter().filter_map(Weak::upgrade))
                .map(|copy| copy.len)
                .sum();
            if self.copies.len() < MAX_COPIES && used + value.len() <= self.max_bytes {
                let (file, len) = (copy_to_file(&[head, value]), head.len() + value.len());
                recent.copy = file.ok().map(|file| Arc::new(SendfileCopy { file, len }));
                self.copies.extend(recent.copy.as_ref().map(Arc::downgrade));
            }
        }
        recent.copy.clone()
    }

    /// For a value that has left the table.
    pub(super) fn forget(&mut self, value: &Bytes) {
        (self.recent).retain(|recent| recent.value.as_ptr() != value.as_ptr());
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn read_often(cache: &mut SendfileCache, value: &Bytes) -> Option<Arc<SendfileCopy>> {
        for _ in 0..READS_BEFORE_COPYING {
            assert!(cache.read(&[0; 8], value).is_none());
        }
        cache.read(&[0; 8], value)
    }

    #[test]
    fn a_value_and_its_first_part_have_copies_of_their_own() {
        let mut cache = SendfileCache::new(Some(|_| File::open("/dev/null")), usize::MAX);
        let whole = Bytes::from(vec![0; 100]);
        for value in [&whole, &whole.slice(..60)] {
            assert_eq!(read_often(&mut cache, value).unwrap().len, 8 + value.len());
        }
    }

    #[test]
    fn copies_that_replies_hold_count_against_both_limits() {
        for (max_bytes, fitting) in [(usize::MAX, MAX_COPIES), (350, 3)] {
            let mut cache = SendfileCache::new(Some(|_| File::open("/dev/null")), max_bytes);
            let mut copy_of_new_value = || {
                let value = Bytes::from(vec![0; 100]);
                let copy = read_often(&mut cache, &value);
                cache.forget(&value);
                assert!(value.is_unique());
                copy
            };
            let mut held = Vec::from_iter((0..20).filter_map(|_| copy_of_new_value()));
            assert_eq!(held.len(), fitting);
            held.pop();
            assert!(copy_of_new_value().is_some());
        }
    }
}
