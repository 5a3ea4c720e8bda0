//! The operations of a store, in PyTorch's protocol.

use std::sync::Arc;

use store_core::backend::{
    AppendSource, CountSource, DeleteSource, Driver, Extension, ExtensionRequest, ListSource,
    PrefixDeleteSource, QueueSource, Wake, not_an_integer,
};
use store_core::{Bytes, Error, ErrorKind, Limits, Result, async_trait};
use store_proto::c10d::Opcode;
use store_proto::names::{self, JOIN_KEY};
use store_proto::parse_counter;

use super::channel::{Channel, MISSING, last};
use super::waits::Waits;
use crate::client::barrier::offer_extensions;
use crate::client::dial::Target;
use crate::client::server_calls::ServerCalls;
use crate::client::socket::Socket;

pub(in crate::client) struct C10dDriver {
    channel: Arc<Channel>,
    waits: Arc<Waits>,
}

impl C10dDriver {
    pub(in crate::client) fn start(socket: Socket, target: Arc<Target>) -> Self {
        let channel = Arc::new(Channel::start(socket, Arc::clone(&target)));
        let waits = Arc::new(Waits::new(Arc::clone(&channel), target));
        Self { channel, waits }
    }

    fn knows(&self, opcode: Opcode) -> bool {
        self.channel.hello().opcodes.contains(opcode)
    }

    /// APPEND or QUEUE_PUSH, acknowledged.
    async fn put(&self, opcode: Opcode, key: &str, value: &[u8]) -> Result<()> {
        let mut batch = self.channel.batch();
        batch.put(opcode, key, value);
        batch.fence();
        self.channel.send(batch).await.map(drop)
    }
}

#[async_trait]
impl Driver for C10dDriver {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        self.channel.read_many(keys).await
    }

    async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
        let mut batch = self.channel.batch();
        keys.iter().for_each(|key| batch.check(&[*key]));
        Ok(self.channel.send(batch).await?.flags)
    }

    async fn all_present(&self, keys: &[&str]) -> Result<bool> {
        self.channel.check(keys).await
    }

    async fn until_present(&self, keys: &[&str]) -> Result<()> {
        self.waits.until_present(keys).await
    }

    async fn write(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        let mut batch = self.channel.batch();
        if pairs.len() == 1 || self.channel.is_libuv() {
            // Given a MULTI_SET in pieces, the libuv server writes the first pairs again with each piece,
            // undoing what others wrote in between. No size rules that out.
            for (key, value) in pairs {
                batch.put(Opcode::Set, key, value);
            }
        } else {
            for run in self
                .channel
                .request_sized(pairs, |(k, v)| k.len() + v.len())
            {
                batch.multi_set(run);
            }
        }
        batch.fence();
        self.channel.send(batch).await.map(drop)
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        // A server's only answer to adding to a value that is no integer is to hang up. So the value is
        // read first, in the same write: it alone tells that from a cut after the sum was stored.
        let mut batch = self.channel.batch();
        if self.channel.is_libuv() {
            // A key that is missing at the GET reads as empty, so it is checked on both sides.
            batch.check(&[key]);
            batch.get(key);
            batch.check(&[key]);
        } else {
            batch.get_or(key, &MISSING);
        }
        batch.add(key, delta);
        batch.is_refused = Some(|replies| {
            let is_text = |value: &Bytes| *value != *MISSING && parse_counter(value).is_none();
            replies.all_present() && replies.values.first().is_some_and(is_text)
        });
        match self.channel.send(batch).await {
            Ok(mut replies) => replies.integers.pop().ok_or_else(|| not_an_integer(key)),
            Err(error) => Err(self.channel.explain_hang_up(key, error).await),
        }
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        // For a missing key the server echoes `expected`, which would look like success here.
        if !expected.is_empty() && expected == desired {
            return self.channel.read_one(key).await;
        }
        // Failing on a missing key would wake stock clients, whose `get` then returns nothing.
        if !expected.is_empty() && self.channel.is_libuv() && !self.channel.check(&[key]).await? {
            return Ok(None);
        }
        let mut batch = self.channel.batch();
        batch.compare_set(key, expected, desired);
        let value = last(self.channel.send(batch).await?.values)?;
        Ok((expected.is_empty() || value != expected).then_some(value))
    }

    fn offer_appending(self: Arc<Self>) -> Option<Arc<dyn AppendSource>> {
        self.knows(Opcode::Append).then_some(self as _)
    }

    fn offer_deletion(self: Arc<Self>) -> Option<Arc<dyn DeleteSource>> {
        self.knows(Opcode::DeleteKey).then_some(self as _)
    }

    fn offer_counting(self: Arc<Self>) -> Option<Arc<dyn CountSource>> {
        self.knows(Opcode::GetNumKeys).then_some(self as _)
    }

    fn offer_listing(self: Arc<Self>) -> Option<Arc<dyn ListSource>> {
        self.knows(Opcode::ListKeys).then_some(self as _)
    }

    fn offer_prefix_deletion(self: Arc<Self>) -> Option<Arc<dyn PrefixDeleteSource>> {
        (self.knows(Opcode::ListKeys) && self.knows(Opcode::DeleteKey)).then_some(self as _)
    }

    fn offer_queues(self: Arc<Self>) -> Option<Arc<dyn QueueSource>> {
        self.knows(Opcode::QueuePop).then_some(self as _)
    }

    fn offer_extension(self: Arc<Self>, request: &ExtensionRequest) -> Option<Extension> {
        let has_barrier = self.knows(Opcode::Barrier);
        offer_extensions(self, has_barrier, request)
    }

    async fn leave(&self) -> Result<()> {
        self.waits.close();
        self.channel.stop();
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        self.channel.explain(error)
    }
}

#[async_trait]
impl AppendSource for C10dDriver {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let outcome = self.put(Opcode::Append, key, bytes).await;
        let has_hung_up = (outcome.as_ref())
            .is_err_and(|e| e.kind() == ErrorKind::ConnectionLost && e.outcome_unknown());
        // Hanging up is how a server refuses an append whose result is too long.
        if has_hung_up
            && let Ok(Some(stored)) = self.channel.read_one(key).await
            && let Err(refusal) = Limits::of_lengths(0, self.channel.hello().limits.value_len)
                .check_value_len(stored.len() + bytes.len())
        {
            // The append may instead have been applied, the reply was cut, and the value has grown since.
            return Err(refusal.with_unknown_outcome());
        }
        outcome
    }
}

#[async_trait]
impl DeleteSource for C10dDriver {
    async fn delete(&self, key: &str) -> Result<bool> {
        let mut batch = self.channel.batch();
        batch.delete_key(key);
        Ok(last(self.channel.send(batch).await?.integers)? != 0)
    }
}

#[async_trait]
impl CountSource for C10dDriver {
    async fn count(&self) -> Result<u64> {
        loop {
            let mut batch = self.channel.batch();
            batch.check(&[JOIN_KEY]);
            batch.num_keys();
            batch.check(&[JOIN_KEY]);
            let replies = self.channel.send(batch).await?;
            // The join counter is created once, so this repeats at most once.
            if replies.flags.first() != replies.flags.last() {
                continue;
            }
            let has_join_key = replies.all_present();
            let counts_hello = self.channel.hello().is_stored();
            let bookkeeping = u64::from(has_join_key) + u64::from(counts_hello);
            return Ok(last(replies.integers)?
                .unsigned_abs()
                .saturating_sub(bookkeeping));
        }
    }
}

#[async_trait]
impl ListSource for C10dDriver {
    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let mut batch = self.channel.batch();
        batch.list_keys();
        let listed = self.channel.send(batch).await?.values;
        let mut keys: Vec<String> = (listed.iter())
            .filter_map(|key| names::listed(key, prefix))
            .collect();
        keys.sort_unstable();
        Ok(keys)
    }
}

#[async_trait]
impl PrefixDeleteSource for C10dDriver {
    /// The protocol cannot list queues, so they stay.
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let mut batch = self.channel.batch();
        for key in self.list(prefix).await? {
            batch.delete_key(key.as_str());
        }
        Ok(self
            .channel
            .send(batch)
            .await?
            .integers
            .iter()
            .filter(|deleted| **deleted != 0)
            .count() as u64)
    }
}

#[async_trait]
impl QueueSource for C10dDriver {
    async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.put(Opcode::QueuePush, queue, item).await
    }

    async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let mut batch = self.channel.batch();
        batch.queue_pop(queue);
        Ok(self.channel.send(batch).await?.values.pop())
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        self.channel.queue_len(queue).await
    }

    async fn until_item(&self, queue: &str) -> Result<Wake> {
        self.waits.until_item(queue).await.map(|()| Wake::default())
    }
}

#[async_trait]
impl ServerCalls for C10dDriver {
    async fn barrier(&self, key: &str, world_size: u32) -> Result<()> {
        self.waits.barrier(key, world_size).await
    }

    async fn join(&self, ranks: i64) -> Result<i64> {
        let mut batch = self.channel.batch();
        batch.add(JOIN_KEY, ranks);
        last(self.channel.send(batch).await?.integers)
    }

    async fn get_page(&self, _: &[&str], _: usize) -> Result<Option<Vec<Option<Bytes>>>> {
        Ok(None)
    }

    fn epoch(&self) -> u64 {
        self.channel.hello().epoch
    }

    fn speaks_c10d(&self) -> bool {
        true
    }

    async fn ranks_joined(&self) -> Result<i64> {
        let count = self.channel.read_one(JOIN_KEY).await?;
        Ok(count.and_then(|count| parse_counter(&count)).unwrap_or(0))
    }

    async fn status(&self) -> Result<Bytes> {
        let message = match self.channel.hello().native {
            0 => "the server is PyTorch's, which has no status",
            _ => "protocol=c10d has no status; leave that option out",
        };
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}
