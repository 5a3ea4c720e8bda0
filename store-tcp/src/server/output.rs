use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use store_core::Bytes;
use tokio::io::AsyncWrite;

/// A shorter value is cheaper to copy than to give a slice of its own.
pub(super) const SHARE_FROM: usize = 512;
/// With this much unsent, a connection's further requests wait.
const FULL_AT: usize = 256 << 10;
const SLICES_PER_WRITE: usize = 128;

#[derive(Debug)]
struct Chunk {
    bytes: Bytes,
    /// The address of the stored value that it is part of.
    pins: Option<usize>,
}

/// The replies that a connection has yet to send. Empty, it holds no memory.
#[derive(Debug, Default)]
pub(super) struct Output {
    /// What goes before `tail`. Large values are here as references to the stored ones.
    chunks: VecDeque<Chunk>,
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

    /// The addresses of the stored values that it keeps alive.
    pub(super) fn pins(&self) -> impl Iterator<Item = usize> {
        self.chunks.iter().filter_map(|chunk| chunk.pins)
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

    pub(super) fn put(&mut self, bytes: &[u8]) {
        self.tail.extend_from_slice(bytes);
        self.len += bytes.len();
    }

    pub(super) fn put_size(&mut self, size: usize) {
        self.put(&(size as u64).to_le_bytes());
    }

    pub(super) fn put_field(&mut self, field: &[u8]) {
        self.put_size(field.len());
        self.put(field);
    }

    pub(super) fn put_value(&mut self, value: &Bytes) {
        if value.len() < SHARE_FROM {
            return self.put_field(value);
        }
        self.put_size(value.len());
        self.seal_tail();
        self.chunks.push_back(Chunk {
            bytes: value.clone(),
            pins: Some(value.as_ptr().addr()),
        });
        self.len += value.len();
        self.shared_len += value.len();
        self.pins_made += 1;
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            self.chunks.push_back(Chunk {
                bytes: std::mem::take(&mut self.tail).into(),
                pins: None,
            });
        }
    }

    pub(super) fn poll_flush(
        &mut self,
        stream: &mut (impl AsyncWrite + Unpin),
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while !self.is_empty() {
            let stream = Pin::new(&mut *stream);
            let written = ready!(if self.chunks.is_empty() {
                stream.poll_write(cx, &self.tail)
            } else {
                self.seal_tail();
                let chunks = self.chunks.iter().take(SLICES_PER_WRITE);
                let slices: Vec<_> = chunks.map(|chunk| IoSlice::new(&chunk.bytes)).collect();
                stream.poll_write_vectored(cx, &slices)
            })?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.discard(written);
        }
        // TLS buffers what it has taken.
        Pin::new(stream).poll_flush(cx)
    }

    fn discard(&mut self, mut written: usize) {
        self.len -= written;
        if self.is_empty() {
            *self = Self::default();
            return;
        }
        self.seal_tail();
        while let Some(mut chunk) = self.chunks.pop_front() {
            let gone = written.min(chunk.bytes.len());
            self.shared_len -= if chunk.pins.is_some() { gone } else { 0 };
            if written < chunk.bytes.len() {
                chunk.bytes = chunk.bytes.slice(written..);
                return self.chunks.push_front(chunk);
            }
            written -= gone;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn large_values_are_shared_and_survive_short_writes() {
        let large = Bytes::from_iter((0..=255).cycle().take(1000));
        let (mut output, mut expected) = (Output::default(), Vec::new());
        for value in [&large, &Bytes::from("small"), &large, &Bytes::new()] {
            output.put_value(value);
            expected.extend((value.len() as u64).to_le_bytes());
            expected.extend(value);
        }
        assert_eq!(output.chunks[1].bytes.as_ptr(), large.as_ptr());

        let (mut near, mut far) = tokio::io::duplex(7);
        let mut received = vec![0; expected.len()];
        let flush = poll_fn(|cx| output.poll_flush(&mut near, cx));
        tokio::try_join!(flush, far.read_exact(&mut received)).unwrap();
        assert_eq!(received, expected);
        assert_eq!(output.tail.capacity() + output.chunks.capacity(), 0);
    }
}
