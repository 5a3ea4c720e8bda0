//! The operations of a store, as commands to a machine that its handles share.

use std::iter::Empty;
use std::sync::Arc;

use store_core::backend::{Deadline, Driver, LeaseClaim, LeaseSource};
use store_core::{Bytes, Leases, Result, async_trait};

use crate::machine::{Command, LeaseCommand, LeaseDigest, List, Page, Reply, Values};
use crate::shared::SharedMachine;

/// A command that has no list.
type Plain<'a> = Command<'a, Empty<&'a [u8]>>;

/// For [`SharedMachine::apply`]: takes a value from the one kind of reply that a command gives.
macro_rules! reply {
    ($kind:pat => $value:expr) => {
        |reply| match reply {
            $kind => Some($value),
            _ => None,
        }
    };
}

#[derive(Clone, Default)]
pub(crate) struct HashDriver(pub(crate) Arc<SharedMachine>);

fn names<'a>(keys: &'a [&'a str]) -> impl List<'a> + Send {
    keys.iter().copied().map(str::as_bytes)
}

/// The machine lets a wait see keys and queues alike. A byte that UTF-8 never has keeps them apart.
pub(crate) fn queue_name(queue: &str) -> Vec<u8> {
    [&[0xff], queue.as_bytes()].concat()
}

fn all_under(prefix: &str) -> Page<'_> {
    Page {
        prefix: prefix.as_bytes(),
        first: &[],
        len: usize::MAX,
    }
}

impl HashDriver {
    async fn call<'a, L: List<'a>, T>(
        &self,
        command: Command<'a, L>,
        read: impl FnOnce(Reply<'_, Values<'_, (), L>>) -> Option<T>,
    ) -> Result<T> {
        // Nothing here ever blocks, so a caller's loop would otherwise starve its runtime.
        tokio::task::coop::consume_budget().await;
        self.0.apply(command, read)
    }

    async fn number(&self, command: Plain<'_>) -> Result<i64> {
        self.call(command, reply!(Reply::Number(number) => number))
            .await
    }

    pub(crate) async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.call(
            Plain::Push(&queue_name(queue), item),
            reply!(Reply::Done => ()),
        )
        .await
    }

    pub(crate) fn pop_now(&self, name: &[u8]) -> Result<Option<Bytes>> {
        (self.0).apply(Plain::Pop(name), reply!(Reply::Popped { item, .. } => item))
    }

    pub(crate) async fn queue_len(&self, queue: &str) -> Result<u64> {
        Ok(self
            .number(Plain::QueueLen(&queue_name(queue)))
            .await?
            .unsigned_abs())
    }
}

#[async_trait]
impl Driver for HashDriver {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        tokio::task::coop::consume_budget().await;
        self.0.apply(
            Command::Get(names(keys)),
            reply!(Reply::Values(values) => values.map(Option::<&Bytes>::cloned).collect()),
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
        self.0.wait(Command::Wait(names.into_iter()), None).await;
        Ok(())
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
        self.call(command, reply!(Reply::Value(value) => value.cloned()))
            .await
    }

    fn offered(&self) -> &[&str] {
        &[
            "Appending",
            "KeyDeletion",
            "KeyCounting",
            "KeyListing",
            "PrefixDeletion",
        ]
    }

    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.call(
            Plain::Append(key.as_bytes(), bytes),
            reply!(Reply::Done => ()),
        )
        .await
    }

    async fn delete(&self, key: &str) -> Result<bool> {
        Ok(self.number(Plain::Delete(key.as_bytes())).await? > 0)
    }

    async fn count(&self) -> Result<u64> {
        Ok(self.number(Plain::Count).await?.unsigned_abs())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let text = |key: &[u8]| String::from_utf8_lossy(key).into_owned();
        let command = Plain::List(all_under(prefix));
        self.call(
            command,
            reply!(Reply::Keys { keys, .. } => keys.into_iter().map(text).collect()),
        )
        .await
    }

    async fn count_prefix(&self, prefix: &str) -> Result<u64> {
        let command = Plain::CountPrefix(all_under(prefix));
        self.call(command, reply!(Reply::Counted { keys, .. } => keys as u64))
            .await
    }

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

    fn offer_leases(self: Arc<Self>) -> Option<Arc<dyn LeaseSource>> {
        Some(self)
    }

    async fn leave(&self) -> Result<()> {
        Ok(())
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
        let owned = |(name, token, value): (&[u8], u64, &Bytes)| {
            (String::from_utf8_lossy(name).into(), token, value.clone())
        };
        let command = Plain::Lease(LeaseCommand::List(all_under(prefix)));
        self.call(command, reply!(Reply::Leases { leases, .. } => Leases::new(prefix, leases.into_iter().map(owned)))).await
    }

    /// Nothing here keeps time, so a watcher also wakes when any lease may have run out.
    async fn until_change(&self, seen: &Leases) -> Result<()> {
        let digest = LeaseDigest::of(seen.iter().map(|(_, token, _)| token));
        let watch = Plain::Lease(LeaseCommand::Watch(seen.prefix().as_bytes(), digest));
        Deadline::after(self.0.until_a_lease_ends())
            .run(self.0.wait(watch, None))
            .await;
        Ok(())
    }
}
