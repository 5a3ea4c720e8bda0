//! Requests that leave together.

use std::borrow::Cow;

use store_core::backend::batches;

use super::replies::{Replies, Shape};
use crate::protocol::c10d::{MAGIC, Opcode};
use crate::protocol::names::behind_slash;
use crate::protocol::{Dialect, Hello, KEY_PREFIX};

/// A key as it goes on the wire.
pub(super) trait WireKey: Copy {
    fn parts(&self) -> (&[u8], Cow<'_, [u8]>);
}

/// A key of the caller's.
impl WireKey for &str {
    fn parts(&self) -> (&[u8], Cow<'_, [u8]>) {
        (KEY_PREFIX.as_bytes(), behind_slash(self))
    }
}

/// A bookkeeping key, sent as it is.
impl WireKey for &[u8] {
    fn parts(&self) -> (&[u8], Cow<'_, [u8]>) {
        (&[], Cow::Borrowed(self))
    }
}

#[derive(Debug, Default)]
pub(super) struct Batch {
    pub(super) bytes: Vec<u8>,
    pub(super) shapes: Vec<Shape>,
    /// Whether sending it twice could change the store twice.
    pub(super) writes: bool,
    /// Tells from the first replies that the server was bound to refuse the rest, by hanging up.
    pub(super) is_refused: Option<fn(&Replies) -> bool>,
    has_ping: bool,
    last_start: usize,
    longest_before_last: usize,
}

impl Batch {
    pub(super) fn for_server(hello: &Hello) -> Self {
        Self {
            bytes: Vec::with_capacity(256),
            has_ping: hello.opcodes.contains(Opcode::Ping),
            ..Self::default()
        }
    }

    pub(super) fn longest_request(&self) -> usize {
        (self.bytes.len() - self.last_start).max(self.longest_before_last)
    }

    fn start(&mut self, opcode: Opcode, reply: Option<Shape>) -> &mut Self {
        (self.longest_before_last, self.last_start) = (self.longest_request(), self.bytes.len());
        self.bytes.push(opcode as u8);
        self.shapes.extend(reply);
        self
    }

    fn start_write(&mut self, opcode: Opcode, reply: Option<Shape>) -> &mut Self {
        self.writes = true;
        self.start(opcode, reply)
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    fn size(&mut self, size: usize) -> &mut Self {
        self.raw(&(size as u64).to_le_bytes())
    }

    fn key(&mut self, key: impl WireKey) -> &mut Self {
        let (prefix, key) = key.parts();
        self.size(prefix.len() + key.len()).raw(prefix).raw(&key)
    }

    fn keys(&mut self, keys: &[impl WireKey]) {
        self.size(keys.len());
        for key in keys {
            self.key(*key);
        }
    }

    fn value(&mut self, value: &[u8]) -> &mut Self {
        self.size(value.len()).raw(value)
    }

    pub(super) fn validate(&mut self) {
        self.start(Opcode::Validate, None).raw(&MAGIC.to_le_bytes());
    }

    pub(super) fn ping(&mut self) {
        self.start(Opcode::Ping, Some(Shape::Nonce)).raw(&[0; 4]);
    }

    /// Asks for any reply, which shows that the unacknowledged writes before it were applied.
    pub(super) fn fence(&mut self) {
        if self.has_ping {
            self.ping();
        } else {
            self.num_keys();
        }
    }

    /// SET, APPEND or QUEUE_PUSH, none of which has a reply.
    pub(super) fn put(&mut self, opcode: Opcode, key: &str, value: &[u8]) {
        self.start_write(opcode, None).key(key).value(value);
    }

    pub(super) fn multi_set(&mut self, pairs: &[(&str, &[u8])]) {
        self.start_write(Opcode::MultiSet, None).size(pairs.len());
        for (key, value) in pairs {
            self.key(*key).value(value);
        }
    }

    pub(super) fn compare_set(&mut self, key: impl WireKey, expected: &[u8], desired: &[u8]) {
        self.start_write(Opcode::CompareSet, Some(Shape::Values(1)));
        self.key(key).value(expected).value(desired);
    }

    /// Reads a key in a way that tells missing from empty: the reply is `marker` if it is missing.
    /// On the libuv server this wakes whoever waits for the key.
    pub(super) fn get_or(&mut self, key: impl WireKey, marker: &[u8]) {
        self.start(Opcode::CompareSet, Some(Shape::Values(1)));
        self.key(key).value(marker).value(marker);
    }

    pub(super) fn get(&mut self, key: impl WireKey) {
        self.start(Opcode::Get, Some(Shape::Values(1))).key(key);
    }

    pub(super) fn multi_get(&mut self, keys: &[impl WireKey]) {
        let reply = Shape::Values(keys.len());
        self.start(Opcode::MultiGet, Some(reply)).keys(keys);
    }

    pub(super) fn add(&mut self, key: impl WireKey, delta: i64) {
        self.start_write(Opcode::Add, Some(Shape::Integer));
        self.key(key).raw(&delta.to_le_bytes());
    }

    pub(super) fn check(&mut self, keys: &[impl WireKey]) {
        self.start(Opcode::Check, Some(Shape::Flag)).keys(keys);
    }

    pub(super) fn wait(&mut self, keys: &[&str]) {
        self.start(Opcode::Wait, Some(Shape::Flag)).keys(keys);
    }

    pub(super) fn barrier(&mut self, key: impl WireKey, world_size: i64) {
        self.start_write(Opcode::Barrier, Some(Shape::Flag));
        self.key(key).raw(&world_size.to_le_bytes());
    }

    pub(super) fn num_keys(&mut self) {
        self.start(Opcode::GetNumKeys, Some(Shape::Integer));
    }

    pub(super) fn list_keys(&mut self) {
        self.start(Opcode::ListKeys, Some(Shape::Listing));
    }

    pub(super) fn delete_key(&mut self, key: impl WireKey) {
        self.start_write(Opcode::DeleteKey, Some(Shape::Integer))
            .key(key);
    }

    pub(super) fn queue_pop(&mut self, queue: &str) {
        self.start_write(Opcode::QueuePop, Some(Shape::Popped))
            .key(queue);
    }

    pub(super) fn queue_len(&mut self, queue: impl WireKey) {
        self.start(Opcode::QueueLen, Some(Shape::Integer))
            .key(queue);
    }
}

/// Cuts a list into runs that each fit one request. `len` gives the bytes of an item's fields.
pub(super) fn request_sized<'a, T>(
    hello: &Hello,
    items: &'a [T],
    len: fn(&T) -> usize,
) -> impl Iterator<Item = &'a [T]> + use<'a, T> {
    const FIELD_OVERHEAD: usize = 17;
    let max_items = hello.limits.keys.max(1);
    let max_bytes = match hello.dialect {
        Dialect::Rankstore => {
            (hello.limits.request_len.min(1 << 20)).saturating_sub(FIELD_OVERHEAD)
        }
        // It parses a request afresh for each piece that arrives, which takes quadratic time.
        Dialect::Libuv | Dialect::Legacy => (32 << 10) - FIELD_OVERHEAD,
    };
    let sizes = items.iter().map(|item| len(item) + FIELD_OVERHEAD);
    (batches(sizes, max_items, max_bytes).into_iter()).map(|run| &items[run])
}
