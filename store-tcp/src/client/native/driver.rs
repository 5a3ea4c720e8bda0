//! A session as the driver of a store.

use std::ops::Range;
use std::sync::Arc;

use store_core::backend::{
    Driver, Extension, ExtensionRequest, LeaseSource, QueueSource, Wake, batches, not_an_integer,
    written_in_parts,
};
use store_core::{Bytes, Error, ErrorKind, Result, async_trait};

use super::replies::{Reply, misshapen};
use super::session::Field::{Key, Raw};
use super::session::Session;
use crate::client::barrier::{Barrier, ScopedBarrier};
use crate::client::dial::Target;
use crate::client::server_calls::ServerCalls;
use crate::client::socket::Socket;
use crate::protocol::native::{FOR_AN_ITEM, Op};
use crate::protocol::{JOIN_KEY, names, parse_counter};

/// A call on many keys is cut into requests of about this length, so that it holds up no other for long.
const REQUEST_LEN: usize = 1 << 20;

/// A server in front of another store has only what that has.
const CAPABILITIES: [(&str, Op); 5] = [
    ("Appending", Op::Append),
    ("KeyDeletion", Op::Delete),
    ("KeyCounting", Op::Count),
    ("KeyListing", Op::List),
    ("PrefixDeletion", Op::DeletePrefix),
];

/// With the names of its capabilities.
pub(crate) struct NativeDriver(Arc<Session>, Vec<&'static str>);

impl NativeDriver {
    pub(crate) fn start(socket: Socket, target: Target, rank: Option<u32>) -> Self {
        let known = CAPABILITIES
            .into_iter()
            .filter(|(_, op)| target.hello.knows_native(*op));
        let offered = known.map(|(name, _)| name).collect();
        Self(
            Arc::new(Session::start(socket, Arc::new(target), rank)),
            offered,
        )
    }

    pub(crate) fn server_calls(&self) -> Arc<dyn ServerCalls> {
        Arc::<Session>::clone(&self.0)
    }

    fn requests(&self, sizes: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
        let limits = &self.0.target.hello.limits;
        batches(sizes, limits.keys, limits.request_len.min(REQUEST_LEN))
    }

    /// One reply for each request that `keys` take.
    async fn on_keys(&self, op: Op, keys: &[&str]) -> Result<Vec<Reply>> {
        let mut replies = Vec::new();
        for run in self.requests(keys.iter().map(|key| Key(key).encoded_len())) {
            replies.push(
                self.0
                    .call(op, 0, keys[run].iter().copied().map(Key))
                    .await?,
            );
        }
        Ok(replies)
    }
}

fn one_for_each<T>(keys: &[&str], answers: Vec<T>) -> Result<Vec<T>> {
    (answers.len() == keys.len())
        .then_some(answers)
        .ok_or_else(misshapen)
}

/// The server knows the key only by its full name.
fn about_counter(key: &str) -> impl FnOnce(Error) -> Error {
    move |error| match error.kind() {
        ErrorKind::NotAnInteger => not_an_integer(key),
        _ => error,
    }
}

#[async_trait]
impl Driver for NativeDriver {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        if let [key] = keys {
            return one_for_each(keys, self.0.call(Op::Get, 0, [Key(key)]).await?.values);
        }
        let mut values = Vec::with_capacity(keys.len());
        for run in self.requests(keys.iter().map(|key| Key(key).encoded_len())) {
            // A server with an upstream answers only as many as fit its memory.
            while values.len() < run.end {
                let rest = keys[values.len()..run.end].iter().copied().map(Key);
                let page = self.0.call(Op::Get, 0, rest).await?.values;
                if page.is_empty() {
                    return Err(misshapen());
                }
                values.extend(page);
            }
        }
        one_for_each(keys, values)
    }

    async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
        let replies = self.on_keys(Op::Presence, keys).await?;
        let flags = replies.into_iter().filter_map(Reply::value).flatten();
        one_for_each(keys, flags.map(|flag| flag != 0).collect())
    }

    async fn all_present(&self, keys: &[&str]) -> Result<bool> {
        Ok((self.on_keys(Op::Check, keys).await?.iter()).all(|reply| reply.count() != 0))
    }

    async fn until_present(&self, keys: &[&str]) -> Result<()> {
        self.on_keys(Op::Wait, keys).await.map(drop)
    }

    async fn write(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        if let [(key, value)] = pairs {
            return self
                .0
                .call(Op::Set, 0, [Key(key), Raw(value)])
                .await
                .map(drop);
        }
        let sizes = pairs
            .iter()
            .map(|(key, value)| Key(key).encoded_len() + Raw(value).encoded_len());
        for (done, run) in self.requests(sizes).into_iter().enumerate() {
            let fields = Vec::from_iter(
                pairs[run]
                    .iter()
                    .flat_map(|(key, value)| [Key(key), Raw(value)]),
            );
            written_in_parts(done + 1, self.0.call(Op::Set, 0, fields).await)?;
        }
        Ok(())
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let reply = self.0.call(Op::Add, delta, [Key(key)]).await;
        Ok(reply.map_err(about_counter(key))?.header.number)
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        Ok(self
            .0
            .call(Op::CompareSet, 0, [Key(key), Raw(expected), Raw(desired)])
            .await?
            .value())
    }

    fn offered(&self) -> &[&str] {
        &self.1
    }

    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.0
            .call(Op::Append, 0, [Key(key), Raw(bytes)])
            .await
            .map(drop)
    }

    async fn delete(&self, key: &str) -> Result<bool> {
        Ok(self.0.call(Op::Delete, 0, [Key(key)]).await?.count() != 0)
    }

    async fn count(&self) -> Result<u64> {
        Ok(self.0.call(Op::Count, 0, []).await?.count())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        let callers = |key: &Bytes| names::listed(key, prefix);
        self.0
            .on_pages(Op::List, prefix, |page| {
                keys.extend(page.values.iter().flatten().filter_map(callers))
            })
            .await?;
        // The name of a key that is not text sorts elsewhere than its bytes.
        keys.sort_unstable();
        Ok(keys)
    }

    async fn count_prefix(&self, prefix: &str) -> Result<u64> {
        let mut count = 0_u64;
        self.0
            .on_pages(Op::CountPrefix, prefix, |page| {
                count = count.saturating_add(page.count())
            })
            .await?;
        Ok(count)
    }

    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let mut reply = self.0.call(Op::DeletePrefix, 0, [Key(prefix)]).await?;
        let mut deleted = reply.count();
        while reply.header.has_more {
            let next = self.0.call(Op::DeletePrefix, 0, [Key(prefix)]).await;
            reply = next.map_err(Error::with_unknown_outcome)?;
            deleted = deleted.saturating_add(reply.count());
        }
        Ok(deleted)
    }

    fn offer_leases(self: Arc<Self>) -> Option<Arc<dyn LeaseSource>> {
        (self.0.target.hello.knows_native(Op::WatchLeases)).then(|| Arc::clone(&self.0) as _)
    }

    fn offer_extension(self: Arc<Self>, request: &ExtensionRequest) -> Option<Extension> {
        let server = self.server_calls();
        request.offer::<dyn Barrier>(|scope| Arc::new(ScopedBarrier { server, scope }))
    }

    async fn leave(&self) -> Result<()> {
        self.0.close();
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        self.0.target.reconnection.explain(error)
    }
}

impl QueueSource for NativeDriver {
    async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.0
            .call(Op::Push, 0, [Key(queue), Raw(item)])
            .await
            .map(drop)
    }

    async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        Ok(self.0.call(Op::Pop, 0, [Key(queue)]).await?.value())
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        Ok(self.0.call(Op::QueueLen, 0, [Key(queue)]).await?.count())
    }

    /// If no pop follows, the server wakes another taker by itself.
    async fn until_item(self: &Arc<Self>, queue: &str) -> Result<Wake> {
        self.0
            .call(Op::Wait, FOR_AN_ITEM, [Key(queue)])
            .await
            .map(|_| Wake::default())
    }
}

#[async_trait]
impl ServerCalls for Session {
    async fn barrier(&self, key: &str, world_size: u32) -> Result<()> {
        let released = self.call(Op::Barrier, world_size.into(), [Key(key)]).await;
        released.map(drop).map_err(about_counter(key))
    }

    async fn join(&self, ranks: i64) -> Result<i64> {
        Ok(self
            .call(Op::Add, ranks, [Raw(JOIN_KEY)])
            .await?
            .header
            .number)
    }

    fn epoch(&self) -> u64 {
        self.target.hello.epoch
    }

    async fn ranks_joined(&self) -> Result<i64> {
        let count = self.call(Op::Get, 0, [Raw(JOIN_KEY)]).await?.value();
        Ok(count.and_then(|count| parse_counter(&count)).unwrap_or(0))
    }

    async fn status(&self) -> Result<Bytes> {
        self.call(Op::Status, 0, [])
            .await?
            .value()
            .ok_or_else(misshapen)
    }
}
