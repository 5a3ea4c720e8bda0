//! The operations of a store, as commands to a table that its handles share.

use std::iter::Empty;
use std::sync::Arc;

use store_core::backend::{
    AppendSource, CountSource, Deadline, DeleteSource, Driver, LeaseClaim, LeaseSource, ListSource,
    PrefixDeleteSource, QueueSource, Wake,
};
use store_core::{Bytes, Leases, Result, async_trait};
use store_proto::{
    Command, LeaseCommand, LeaseDigest, List, ListedLease, Lookup, Page, Reply, Values,
};

use crate::table::SharedTable;

/// A command that has no list.
type Plain<'a> = Command<&'a [u8], Empty<&'a [u8]>>;

/// For [`SharedTable::apply`]: takes a value from the one kind of reply that a command gives.
macro_rules! reply {
    ($kind:pat => $value:expr) => {
        |reply| match reply {
            $kind => Some($value),
            _ => None,
        }
    };
}

#[derive(Default)]
#[allow(missing_debug_implementations)] // No caller can get at one.
pub struct HashDriver(pub(crate) Arc<SharedTable>);

fn names<'a>(keys: &'a [&'a str]) -> impl List<'a> + Send {
    keys.iter().copied().map(str::as_bytes)
}

/// The table lets a wait see keys and queues alike. A byte that UTF-8 never has keeps them apart.
fn queue_name(queue: &str) -> Vec<u8> {
    [&[0xff], queue.as_bytes()].concat()
}

impl HashDriver {
    async fn call<'a, L: List<'a>, T>(
        &self,
        command: Command<&'a [u8], L>,
        read: impl FnOnce(Reply<Lookup<'_, L>>) -> Option<T>,
    ) -> Result<T> {
        // Nothing here ever blocks, so a caller's loop would otherwise starve its runtime.
        tokio::task::coop::consume_budget().await;
        self.0.apply(command, read)
    }

    async fn number(&self, command: Plain<'_>) -> Result<i64> {
        self.call(command, reply!(Reply::Number(number) => number))
            .await
    }
}

#[async_trait]
impl Driver for HashDriver {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        tokio::task::coop::consume_budget().await;
        self.0.apply(
            Command::Get(names(keys)),
            reply!(Reply::Values(values) => values.each().map(Option::<&Bytes>::cloned).collect()),
        )
    }

    async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
        tokio::task::coop::consume_budget().await;
        (self.0).apply(
            Command::Presence(names(keys)),
            reply!(Reply::Flags(flags) => flags),
        )
    }

    async fn until_present(&self, keys: &[&str]) -> Result<()> {
        let names = Vec::from_iter(names(keys));
        self.0.wait(Command::Wait(names.into_iter()), None).await
    }

    async fn write(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        tokio::task::coop::consume_budget().await;
        let list = pairs
            .iter()
            .flat_map(|&(key, value)| [key.as_bytes(), value]);
        self.0.apply(Command::Set(list), reply!(Reply::Done => ()))
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.number(Plain::Add(key.as_bytes(), delta)).await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        let command = Plain::CompareSet(key.as_bytes(), expected, desired);
        self.call(command, reply!(Reply::Value(value) => value))
            .await
    }

    fn offer_appending(self: Arc<Self>) -> Option<Arc<dyn AppendSource>> {
        Some(self)
    }

    fn offer_deletion(self: Arc<Self>) -> Option<Arc<dyn DeleteSource>> {
        Some(self)
    }

    fn offer_counting(self: Arc<Self>) -> Option<Arc<dyn CountSource>> {
        Some(self)
    }

    fn offer_listing(self: Arc<Self>) -> Option<Arc<dyn ListSource>> {
        Some(self)
    }

    fn offer_prefix_deletion(self: Arc<Self>) -> Option<Arc<dyn PrefixDeleteSource>> {
        Some(self)
    }

    fn offer_queues(self: Arc<Self>) -> Option<Arc<dyn QueueSource>> {
        Some(self)
    }

    fn offer_leases(self: Arc<Self>) -> Option<Arc<dyn LeaseSource>> {
        Some(self)
    }

    async fn leave(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl AppendSource for HashDriver {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.call(
            Plain::Append(key.as_bytes(), bytes),
            reply!(Reply::Done => ()),
        )
        .await
    }
}

#[async_trait]
impl DeleteSource for HashDriver {
    async fn delete(&self, key: &str) -> Result<bool> {
        Ok(self.number(Plain::Delete(key.as_bytes())).await? > 0)
    }
}

#[async_trait]
impl CountSource for HashDriver {
    async fn count(&self) -> Result<u64> {
        Ok(self.number(Plain::Count).await?.unsigned_abs())
    }
}

#[async_trait]
impl ListSource for HashDriver {
    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let text = |key: Arc<[u8]>| String::from_utf8_lossy(&key).into_owned();
        let command = Plain::List(Page::whole(prefix.as_bytes()));
        self.call(
            command,
            reply!(Reply::Keys { keys, .. } => keys.into_iter().map(text).collect()),
        )
        .await
    }

    async fn count_prefix(&self, prefix: &str) -> Result<u64> {
        let command = Plain::CountPrefix(Page::whole(prefix.as_bytes()));
        self.call(command, reply!(Reply::Counted { keys, .. } => keys as u64))
            .await
    }
}

#[async_trait]
impl PrefixDeleteSource for HashDriver {
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let mut deleted = 0;
        for prefix in [queue_name(prefix), prefix.into()] {
            let command = Plain::DeletePrefix(&prefix, usize::MAX);
            deleted += self
                .call(command, reply!(Reply::Deleted { keys, .. } => keys as u64))
                .await?;
        }
        Ok(deleted)
    }
}

#[async_trait]
impl QueueSource for HashDriver {
    async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        let name = queue_name(queue);
        (self.call(Plain::Push(&name, item), reply!(Reply::Done => ()))).await
    }

    /// It does not yield, so a pop that is dropped has taken nothing.
    async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let name = queue_name(queue);
        (self.0).apply(
            Plain::Pop(&name),
            reply!(Reply::Popped { item, .. } => item),
        )
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        let len = self.number(Plain::QueueLen(&queue_name(queue))).await?;
        Ok(len.unsigned_abs())
    }

    /// The table wakes one taker for each item.
    async fn until_item(&self, queue: &str) -> Result<Wake> {
        self.0.until_item(queue_name(queue)).await
    }
}

#[async_trait]
impl LeaseSource for HashDriver {
    async fn with_own_connections(self: Arc<Self>) -> Result<Arc<dyn LeaseSource>> {
        Ok(self)
    }

    async fn acquire(&self, claim: &LeaseClaim) -> Result<Option<u64>> {
        let command =
            LeaseCommand::Acquire(claim.name.as_bytes(), claim.holder, &claim.value, claim.ttl);
        let token = self.number(Plain::Lease(command)).await?.unsigned_abs();
        Ok((token != 0).then_some(token))
    }

    async fn renew(&self, claim: &LeaseClaim) -> Result<bool> {
        let command = LeaseCommand::Renew(claim.name.as_bytes(), claim.holder, claim.ttl);
        self.call(
            Plain::Lease(command),
            reply!(Reply::Flag(is_held) => is_held),
        )
        .await
    }

    async fn release(&self, claim: &LeaseClaim) -> Result<()> {
        let command = LeaseCommand::Release(claim.name.as_bytes(), claim.holder);
        self.call(Plain::Lease(command), reply!(Reply::Done => ()))
            .await
    }

    async fn list(&self, prefix: &str) -> Result<Leases> {
        let owned = |(name, token, value): ListedLease| {
            (String::from_utf8_lossy(&name).into(), token, value)
        };
        let command = Plain::Lease(LeaseCommand::List(Page::whole(prefix.as_bytes())));
        self.call(command, reply!(Reply::Leases { leases, .. } => Leases::new(prefix, leases.into_iter().map(owned)))).await
    }

    /// Nothing here keeps time, so a watcher also wakes when any lease may have run out.
    async fn until_change(&self, seen: &Leases) -> Result<()> {
        let digest = LeaseDigest::of(seen.iter().map(|(_, token, _)| token));
        let watch = Plain::Lease(LeaseCommand::Watch(seen.prefix().as_bytes(), digest));
        let watching = Deadline::after(self.0.until_a_lease_ends()).run(self.0.wait(watch, None));
        watching.await.unwrap_or(Ok(()))
    }
}
