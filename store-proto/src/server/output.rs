//! Replies on their way out.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytes::Bytes;

use super::sendfile::{SENDFILE_FROM, SendfileCache, SendfileCopy};

/// A shorter value is cheaper to copy than to give a slice of its own.
pub const SHARE_FROM: usize = 512;
/// With this much unsent, a connection's further requests wait.
const FULL_AT: usize = 256 << 10;
const SLICES_PER_WRITE: usize = 128;

/// The largest buffer that is kept for the next connection.
const LARGEST_SPARE: usize = 4 << 20;

thread_local! {
    /// Most replies leave at once, so connections build them in one buffer, which is warm and has grown.
    static SPARE: Cell<Vec<u8>> = Cell::default();
}

/// What a connection has to write next.
#[derive(Debug)]
pub enum Unsent<'a> {
    /// One buffer.
    Bytes(&'a [u8]),
    /// Several, in order.
    Slices(&'a [IoSlice<'a>]),
    /// A part of a file from the service's [`CopyToFile`](super::CopyToFile).
    File(&'a File, Range<usize>),
}

#[derive(Debug)]
struct Chunk {
    bytes: Bytes,
    /// The address of the stored value that it is part of.
    pins: Option<usize>,
    /// What is sent in place of `bytes`.
    copy: Option<Arc<SendfileCopy>>,
}

impl Chunk {
    fn len(&self) -> usize {
        self.copy.as_ref().map_or(self.bytes.len(), |copy| copy.len)
    }
}

/// The replies that a connection has yet to send. Empty, it holds no memory.
#[derive(Debug, Default)]
pub(super) struct Output {
    /// What goes before `tail`. Large values are here as references to the stored ones.
    chunks: VecDeque<Chunk>,
    /// How much of the first chunk has left.
    sent: usize,
    tail: Vec<u8>,
    len: usize,
    /// The part of `len` that is in such references.
    shared_len: usize,
    pins_made: usize,
}

impl Output {
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address and the length of each value that it keeps alive.
    pub(super) fn pins(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.chunks.iter()).filter_map(|chunk| Some((chunk.pins?, chunk.bytes.len())))
    }

    /// It changes whenever [`pins`](Self::pins) gains one, or is emptied.
    pub(super) fn pins_made(&self) -> usize {
        self.pins_made
    }

    /// About how much memory it has that is not the table's.
    pub(super) fn own_bytes(&self) -> usize {
        self.len - self.shared_len + self.chunks.len() * size_of::<Chunk>()
    }

    pub(super) fn is_full(&self) -> bool {
        self.len >= FULL_AT
    }

    #[inline]
    pub(super) fn put(&mut self, bytes: &[u8]) {
        self.put_with(|tail| tail.extend_from_slice(bytes));
    }

    /// `write` adds to the end of a buffer.
    #[inline]
    pub(super) fn put_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        if self.tail.capacity() == 0 {
            self.tail = SPARE.take();
        }
        let before = self.tail.len();
        write(&mut self.tail);
        self.len += self.tail.len() - before;
    }

    #[inline]
    pub(super) fn put_size(&mut self, size: usize) {
        self.put(&(size as u64).to_le_bytes());
    }

    #[inline]
    pub(super) fn put_field(&mut self, field: &[u8]) {
        self.put_size(field.len());
        self.put(field);
    }

    #[inline]
    pub(super) fn put_value(&mut self, value: &Bytes) {
        match value.len() < SHARE_FROM {
            true => self.put_field(value),
            false => self.put_shared(value, None),
        }
    }

    /// For a value that is in the store, and that many may read.
    #[inline(always)] // An all-gather calls it for every pair of ranks.
    pub(super) fn put_stored(&mut self, value: &Bytes, cache: &mut SendfileCache) {
        match value.len() < SENDFILE_FROM {
            true => self.put_value(value),
            false => self.put_shared(
                value,
                cache.read(&(value.len() as u64).to_le_bytes(), value),
            ),
        }
    }

    /// For a whole reply that many get. It counts as this connection's own, since the table has no part in it.
    pub(super) fn put_encoded(&mut self, bytes: Bytes, cache: &mut SendfileCache) {
        let copy = (bytes.len() >= SENDFILE_FROM)
            .then(|| cache.read(&[], &bytes))
            .flatten();
        self.seal_tail(0);
        self.len += bytes.len();
        self.chunks.push_back(Chunk {
            bytes,
            pins: None,
            copy,
        });
    }

    fn put_shared(&mut self, value: &Bytes, copy: Option<Arc<SendfileCopy>>) {
        if copy.is_none() {
            self.put_size(value.len());
        }
        self.seal_tail(0);
        let chunk = Chunk {
            bytes: value.clone(),
            pins: Some(value.as_ptr().addr()),
            copy,
        };
        self.len += chunk.len();
        self.shared_len += chunk.len();
        self.pins_made += 1;
        self.chunks.push_back(chunk);
    }

    /// Keeps the tail from `start` on, in a chunk of its exact size.
    fn seal_tail(&mut self, start: usize) {
        if start < self.tail.len() {
            self.chunks.push_back(Chunk {
                bytes: Bytes::copy_from_slice(&self.tail[start..]),
                pins: None,
                copy: None,
            });
        }
        let mut spare = std::mem::take(&mut self.tail);
        if (1..=LARGEST_SPARE).contains(&spare.capacity()) {
            spare.clear();
            SPARE.set(spare);
        }
    }

    pub(super) fn poll_flush(
        &mut self,
        mut write: impl FnMut(Unsent<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<()>> {
        if self.chunks.is_empty() && !self.is_empty() {
            let polled = write(Unsent::Bytes(&self.tail));
            let written = match polled {
                Poll::Ready(Ok(written)) => written,
                _ => 0,
            };
            self.seal_tail(written);
            self.len -= written;
            ready!(polled)?;
        }
        self.seal_tail(0);
        while !self.is_empty() {
            match ready!(self.poll_write_chunks(&mut write))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.discard(written),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_write_chunks(
        &self,
        mut write: impl FnMut(Unsent<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if let Some(copy) = self.chunks.front().and_then(|chunk| chunk.copy.as_ref()) {
            return write(Unsent::File(&copy.file, self.sent..copy.len));
        }
        let chunks = self.chunks.iter().take(SLICES_PER_WRITE);
        let chunks = chunks.take_while(|chunk| chunk.copy.is_none());
        let mut slices = Vec::from_iter(chunks.map(|chunk| IoSlice::new(&chunk.bytes)));
        if let Some(first) = slices.first_mut() {
            first.advance(self.sent);
        }
        write(Unsent::Slices(&slices))
    }

    fn discard(&mut self, mut written: usize) {
        self.len -= written;
        if self.is_empty() {
            *self = Self::default();
            return;
        }
        while let Some(chunk) = self.chunks.front().filter(|_| written > 0) {
            let gone = written.min(chunk.len() - self.sent);
            self.shared_len -= if chunk.pins.is_some() { gone } else { 0 };
            (self.sent, written) = (self.sent + gone, written - gone);
            if self.sent == chunk.len() {
                self.chunks.pop_front();
                self.sent = 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_values_are_shared_and_survive_short_writes() {
        let large = Bytes::from_iter((0..=255).cycle().take(1000));
        let (mut output, mut expected) = (Output::default(), Vec::new());
        for value in [&large, &Bytes::from("small"), &large, &Bytes::new()] {
            output.put_value(value);
            expected.extend((value.len() as u64).to_le_bytes());
            expected.extend(value);
        }
        assert_eq!(output.chunks[1].bytes.as_ptr(), large.as_ptr());

        let mut received = Vec::new();
        let flushed = output.poll_flush(|unsent| {
            let Unsent::Slices([first, ..]) = unsent else {
                panic!("{unsent:?}")
            };
            let taken = &first[..first.len().min(7)];
            received.extend_from_slice(taken);
            Poll::Ready(Ok(taken.len()))
        });
        assert!(matches!(flushed, Poll::Ready(Ok(()))));
        assert_eq!(received, expected);
        assert_eq!(output.tail.capacity() + output.chunks.capacity(), 0);
    }
}
