//! A session as the driver of a store.

use std::ops::Range;
use std::sync::Arc;

use store_core::backend::{
    AppendSource, CountSource, DeleteSource, Driver, Extension, ExtensionRequest, LeaseSource,
    ListSource, PrefixDeleteSource, QueueSource, Wake, batches, not_an_integer, written_in_parts,
};
use store_core::{Bytes, Error, ErrorKind, Result, async_trait};

use super::session::Field::{Key, Raw};
use super::session::{Session, misshapen};
use crate::client::barrier::offer_extensions;
use crate::client::server_calls::ServerCalls;
use store_proto::names::{self, JOIN_KEY};
use store_proto::native::{FOR_AN_ITEM, Op, ReplyFrame};
use store_proto::parse_counter;

/// A call on many keys is cut into requests of about this length, so that it holds up no other for long.
const REQUEST_LEN: usize = 1 << 20;

impl Session {
    /// A server in front of another store has only the operations that that store has.
    fn if_known(self: Arc<Self>, op: Op) -> Option<Arc<Self>> {
        self.target.hello.knows_native(op).then_some(self)
    }

    fn requests(&self, sizes: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
        let limits = &self.target.hello.limits;
        batches(sizes, limits.keys, limits.request_len.min(REQUEST_LEN))
    }

    /// One reply for each request that `keys` take.
    async fn on_keys(&self, op: Op, keys: &[&str]) -> Result<Vec<ReplyFrame>> {
        let mut replies = Vec::new();
        for run in self.requests(keys.iter().map(|key| Key(key).encoded_len())) {
            replies.push(self.call(op, 0, keys[run].iter().copied().map(Key)).await?);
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
impl Driver for Session {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        if let [key] = keys {
            return one_for_each(keys, self.call(Op::Get, 0, [Key(key)]).await?.values);
        }
        let mut values = Vec::with_capacity(keys.len());
        for run in self.requests(keys.iter().map(|key| Key(key).encoded_len())) {
            // A server with an upstream answers only as many as fit its memory.
            while values.len() < run.end {
                let rest = keys[values.len()..run.end].iter().copied().map(Key);
                let page = self.call(Op::Get, 0, rest).await?.values;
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
        let flags = replies.into_iter().filter_map(ReplyFrame::value).flatten();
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
            written_in_parts(done + 1, self.call(Op::Set, 0, fields).await)?;
        }
        Ok(())
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let reply = self.call(Op::Add, delta, [Key(key)]).await;
        Ok(reply.map_err(about_counter(key))?.header.number)
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        Ok(self
            .call(Op::CompareSet, 0, [Key(key), Raw(expected), Raw(desired)])
            .await?
            .value())
    }

    fn offer_appending(self: Arc<Self>) -> Option<Arc<dyn AppendSource>> {
        Some(self.if_known(Op::Append)?)
    }

    fn offer_deletion(self: Arc<Self>) -> Option<Arc<dyn DeleteSource>> {
        Some(self.if_known(Op::Delete)?)
    }

    fn offer_counting(self: Arc<Self>) -> Option<Arc<dyn CountSource>> {
        Some(self.if_known(Op::Count)?)
    }

    fn offer_listing(self: Arc<Self>) -> Option<Arc<dyn ListSource>> {
        Some(self.if_known(Op::List)?)
    }

    fn offer_prefix_deletion(self: Arc<Self>) -> Option<Arc<dyn PrefixDeleteSource>> {
        Some(self.if_known(Op::DeletePrefix)?)
    }

    fn offer_queues(self: Arc<Self>) -> Option<Arc<dyn QueueSource>> {
        Some(self.if_known(Op::Pop)?)
    }

    fn offer_leases(self: Arc<Self>) -> Option<Arc<dyn LeaseSource>> {
        Some(self.if_known(Op::WatchLeases)?)
    }

    fn offer_extension(self: Arc<Self>, request: &ExtensionRequest) -> Option<Extension> {
        offer_extensions(self, true, request)
    }

    async fn leave(&self) -> Result<()> {
        self.close();
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        self.target.reconnection.explain(error)
    }
}

#[async_trait]
impl AppendSource for Session {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.call(Op::Append, 0, [Key(key), Raw(bytes)])
            .await
            .map(drop)
    }
}

#[async_trait]
impl DeleteSource for Session {
    async fn delete(&self, key: &str) -> Result<bool> {
        Ok(self.call(Op::Delete, 0, [Key(key)]).await?.count() != 0)
    }
}

#[async_trait]
impl CountSource for Session {
    async fn count(&self) -> Result<u64> {
        Ok(self.call(Op::Count, 0, []).await?.count())
    }
}

#[async_trait]
impl ListSource for Session {
    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        let callers = |key: &Bytes| names::listed(key, prefix);
        self.on_pages(Op::List, prefix, |page| {
            keys.extend(page.values.iter().flatten().filter_map(callers))
        })
        .await?;
        // The name of a key that is not text sorts elsewhere than its bytes.
        keys.sort_unstable();
        Ok(keys)
    }

    async fn count_prefix(&self, prefix: &str) -> Result<u64> {
        let mut count = 0_u64;
        self.on_pages(Op::CountPrefix, prefix, |page| {
            count = count.saturating_add(page.count())
        })
        .await?;
        Ok(count)
    }
}

#[async_trait]
impl PrefixDeleteSource for Session {
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let mut reply = self.call(Op::DeletePrefix, 0, [Key(prefix)]).await?;
        let mut deleted = reply.count();
        while reply.header.has_more {
            let next = self.call(Op::DeletePrefix, 0, [Key(prefix)]).await;
            reply = next.map_err(Error::with_unknown_outcome)?;
            deleted = deleted.saturating_add(reply.count());
        }
        Ok(deleted)
    }
}

#[async_trait]
impl QueueSource for Session {
    async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.call(Op::Push, 0, [Key(queue), Raw(item)])
            .await
            .map(drop)
    }

    async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        Ok(self.call(Op::Pop, 0, [Key(queue)]).await?.value())
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        Ok(self.call(Op::QueueLen, 0, [Key(queue)]).await?.count())
    }

    /// If no pop follows, the server wakes another taker by itself.
    async fn until_item(&self, queue: &str) -> Result<Wake> {
        self.call(Op::Wait, FOR_AN_ITEM, [Key(queue)])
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

    async fn get_page(&self, keys: &[&str], page_len: usize) -> Result<Option<Vec<Option<Bytes>>>> {
        let runs = self.requests(keys.iter().map(|key| Key(key).encoded_len()));
        let (Some(run), true) = (runs.first(), self.target.hello.knows_native(Op::GetPage)) else {
            return Ok(None);
        };
        let asked = keys[run.clone()].iter().copied().map(Key);
        let page = self.call(Op::GetPage, page_len as i64, asked).await?.values;
        match (1..=run.len()).contains(&page.len()) {
            true => Ok(Some(page)),
            false => Err(misshapen()),
        }
    }

    fn epoch(&self) -> u64 {
        self.target.hello.epoch
    }

    fn speaks_c10d(&self) -> bool {
        false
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
