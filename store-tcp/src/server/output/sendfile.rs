//! Copies of large values that many clients read, in files in memory.
//!
//! The kernel sends from such a file by reference. From our own memory it would make a copy for every
//! client, which is most of the cost of a broadcast.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use store_core::Bytes;
use tokio::io::Interest;
use tokio::net::TcpStream;

/// A shorter value gains too little to be worth a system call of its own.
pub(in crate::server) const SENDFILE_FROM: usize = 64 << 10;
const READS_BEFORE_COPYING: u32 = 4;
/// Each copy takes a descriptor.
const MAX_COPIES: usize = 8;
const MAX_BYTES: usize = 64 << 20;

/// A value as a reply, so behind its head. It is never written again.
#[derive(Debug)]
pub(in crate::server) struct SendfileCopy {
    file: File,
    pub(in crate::server) len: usize,
}

impl SendfileCopy {
    fn of(head: &[u8], value: &[u8]) -> io::Result<Self> {
        let len = head.len() + value.len();
        let mut file = system::file_in_memory(len)?;
        file.write_all(head)?;
        file.write_all(value)?;
        Ok(Self { file, len })
    }

    /// Sends some of what follows `start`, and says how much.
    pub(in crate::server) fn poll_send(
        &self,
        start: usize,
        socket: &TcpStream,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(socket.poll_write_ready(cx))?;
            let send = || system::send(&self.file, start..self.len, socket);
            match socket.try_io(Interest::WRITABLE, send) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                sent => return Poll::Ready(sent),
            }
        }
    }
}

struct Recent {
    value: Bytes,
    reads: u32,
    copy: Option<Arc<SendfileCopy>>,
}

pub(in crate::server) struct SendfileCache {
    /// The large values that were read of late, oldest first.
    recent: VecDeque<Recent>,
    /// Those that only unsent replies keep alive too.
    copies: Vec<Weak<SendfileCopy>>,
    max_bytes: usize,
}

impl SendfileCache {
    pub(in crate::server) fn within(max_bytes: usize) -> Self {
        Self {
            recent: VecDeque::new(),
            copies: Vec::new(),
            max_bytes: max_bytes.min(MAX_BYTES),
        }
    }

    /// For values that are not stored, which a lasting cache would keep alive.
    pub(in crate::server) fn none() -> Self {
        Self::within(0)
    }

    /// Counts a read of a stored value, and gives its copy if it has earned one and there is room.
    pub(in crate::server) fn read(
        &mut self,
        head: &[u8],
        value: &Bytes,
    ) -> Option<Arc<SendfileCopy>> {
        let is_it = |recent: &&mut Recent| recent.value.as_ptr() == value.as_ptr();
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
                recent.copy = SendfileCopy::of(head, value).ok().map(Arc::new);
                self.copies.extend(recent.copy.as_ref().map(Arc::downgrade));
            }
        }
        recent.copy.clone()
    }

    /// For a value that has left the table.
    pub(in crate::server) fn forget(&mut self, value: &Bytes) {
        (self.recent).retain(|recent| recent.value.as_ptr() != value.as_ptr());
    }
}

#[cfg(target_os = "linux")]
mod system {
    use rustix::fs::{MemfdFlags, memfd_create, sendfile};

    use super::{File, Range, TcpStream, io};

    pub(in crate::server) fn file_in_memory(len: usize) -> io::Result<File> {
        // Writing past this limit would end the process.
        if len as u64 > rlimit::Resource::FSIZE.get_soft()? {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(memfd_create("rankstore-value", MemfdFlags::CLOEXEC)?.into())
    }

    pub(in crate::server) fn send(
        file: &File,
        part: Range<usize>,
        socket: &TcpStream,
    ) -> io::Result<usize> {
        Ok(sendfile(
            socket,
            file,
            Some(&mut (part.start as u64)),
            part.len(),
        )?)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{File, Range, TcpStream, io};

    pub(in crate::server) fn file_in_memory(_: usize) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(in crate::server) fn send(_: &File, _: Range<usize>, _: &TcpStream) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    fn read_often(cache: &mut SendfileCache, value: &Bytes) -> Option<Arc<SendfileCopy>> {
        for _ in 0..READS_BEFORE_COPYING {
            assert!(cache.read(&[0; 8], value).is_none());
        }
        cache.read(&[0; 8], value)
    }

    #[test]
    fn copies_that_replies_hold_count_against_both_limits() {
        for (max_bytes, fitting) in [(usize::MAX, MAX_COPIES), (350, 3)] {
            let mut cache = SendfileCache::within(max_bytes);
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
