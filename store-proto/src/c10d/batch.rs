//! Writes requests that leave together.

#![allow(missing_docs)] // Most methods add the request whose name they have.

use std::borrow::Cow;

use super::replies::{Replies, Shape};
use crate::c10d::{MAGIC, Opcode};
use crate::hello::Hello;
use crate::names::{KEY_PREFIX, behind_slash};

/// A key as it goes on the wire.
pub trait WireKey: Copy {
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
pub struct Batch {
    pub bytes: Vec<u8>,
    pub shapes: Vec<Shape>,
    /// Whether sending it twice could change the store twice.
    pub writes: bool,
    /// Tells from the first replies that the server was bound to refuse the rest, by hanging up.
    pub is_refused: Option<fn(&Replies) -> bool>,
    has_ping: bool,
    last_start: usize,
    longest_before_last: usize,
}

impl Batch {
    pub fn for_server(hello: &Hello) -> Self {
        Self {
            bytes: Vec::with_capacity(256),
            has_ping: hello.opcodes.contains(Opcode::Ping),
            ..Self::default()
        }
    }

    pub fn longest_request(&self) -> usize {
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

    pub(crate) fn validate(&mut self) {
        self.start(Opcode::Validate, None).raw(&MAGIC.to_le_bytes());
    }

    pub fn ping(&mut self) {
        self.start(Opcode::Ping, Some(Shape::Nonce)).raw(&[0; 4]);
    }

    /// Asks for any reply, which shows that the unacknowledged writes before it were applied.
    pub fn fence(&mut self) {
        if self.has_ping {
            self.ping();
        } else {
            self.num_keys();
        }
    }

    /// SET, APPEND or QUEUE_PUSH, none of which has a reply.
    pub fn put(&mut self, opcode: Opcode, key: &str, value: &[u8]) {
        self.start_write(opcode, None).key(key).value(value);
    }

    pub fn multi_set(&mut self, pairs: &[(&str, &[u8])]) {
        self.start_write(Opcode::MultiSet, None).size(pairs.len());
        for (key, value) in pairs {
            self.key(*key).value(value);
        }
    }

    pub fn compare_set(&mut self, key: impl WireKey, expected: &[u8], desired: &[u8]) {
        self.start_write(Opcode::CompareSet, Some(Shape::Values(1)));
        self.key(key).value(expected).value(desired);
    }

    /// Reads a key in a way that tells missing from empty: the reply is `marker` if it is missing.
    /// On the libuv server this wakes whoever waits for the key.
    pub fn get_or(&mut self, key: impl WireKey, marker: &[u8]) {
        self.start(Opcode::CompareSet, Some(Shape::Values(1)));
        self.key(key).value(marker).value(marker);
    }

    pub fn get(&mut self, key: impl WireKey) {
        self.start(Opcode::Get, Some(Shape::Values(1))).key(key);
    }

    pub fn multi_get(&mut self, keys: &[impl WireKey]) {
        let reply = Shape::Values(keys.len());
        self.start(Opcode::MultiGet, Some(reply)).keys(keys);
    }

    pub fn add(&mut self, key: impl WireKey, delta: i64) {
        self.start_write(Opcode::Add, Some(Shape::Integer));
        self.key(key).raw(&delta.to_le_bytes());
    }

    pub fn check(&mut self, keys: &[impl WireKey]) {
        self.start(Opcode::Check, Some(Shape::Flag)).keys(keys);
    }

    pub fn wait(&mut self, keys: &[&str]) {
        self.start(Opcode::Wait, Some(Shape::Flag)).keys(keys);
    }

    pub fn barrier(&mut self, key: impl WireKey, world_size: i64) {
        self.start_write(Opcode::Barrier, Some(Shape::Flag));
        self.key(key).raw(&world_size.to_le_bytes());
    }

    pub fn num_keys(&mut self) {
        self.start(Opcode::GetNumKeys, Some(Shape::Integer));
    }

    pub fn list_keys(&mut self) {
        self.start(Opcode::ListKeys, Some(Shape::Listing));
    }

    pub fn delete_key(&mut self, key: impl WireKey) {
        self.start_write(Opcode::DeleteKey, Some(Shape::Integer))
            .key(key);
    }

    pub fn queue_pop(&mut self, queue: &str) {
        self.start_write(Opcode::QueuePop, Some(Shape::Popped))
            .key(queue);
    }

    pub fn queue_len(&mut self, queue: impl WireKey) {
        self.start(Opcode::QueueLen, Some(Shape::Integer))
            .key(queue);
    }
}
