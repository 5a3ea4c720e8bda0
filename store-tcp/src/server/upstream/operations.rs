//! Carries out a command on the upstream, with the reply that PyTorch's server would give.

use std::sync::Arc;

use store_core::{Appending, Bytes, Error, ErrorKind, KeyDeletion, Queues, Result, StoreExt};
use store_proto::names::{callers, name};
use store_proto::server::Origin;
use store_proto::{Command, Fields, Reply};

use super::fetches::Fetches;
use super::merged::{Merged, Read};
use super::prefixes;
use super::source::Source;
use super::waits::Waits;

/// A command that has outlived its request. A list is still encoded, as [`Fields`].
pub(super) type OwnedCommand = Command<Bytes, Bytes>;

pub(super) struct Operations {
    pub(super) source: Arc<Source>,
    fetches: Arc<Fetches>,
    merged: Arc<Merged>,
    waits: Arc<Waits>,
}

/// The upstream's names for a list of keys.
pub(super) fn names(keys: Bytes) -> Arc<[String]> {
    Fields(&keys).map(name).collect()
}

fn prefix(prefix: &[u8]) -> Result<&str> {
    let invalid = || {
        Error::new(
            ErrorKind::InvalidArgument,
            "a prefix must be a slash and then text",
        )
    };
    callers(prefix).ok_or_else(invalid)
}

impl Operations {
    pub(super) fn new(source: Arc<Source>, fetches: Arc<Fetches>) -> Self {
        let merged = Arc::new(Merged::new(Arc::clone(&source), Arc::clone(&fetches)));
        Self {
            waits: Arc::new(Waits::new(Arc::clone(&source), Arc::clone(&merged))),
            source,
            fetches,
            merged,
        }
    }

    /// The values of the first of `keys`, if those of all would take too much memory.
    pub(super) async fn get(&self, keys: Arc<[String]>, origin: Origin) -> Result<Reply> {
        self.merged.read(Read::Get, origin, keys).await
    }

    pub(super) async fn carry_out(&self, command: OwnedCommand, origin: Origin) -> Result<Reply> {
        let (source, store, merged) = (&*self.source, self.source.store(), &self.merged);
        Ok(match command {
            Command::Get(keys) => self.get(names(keys), origin).await?,
            Command::Check(keys) => merged.read(Read::Check, origin, names(keys)).await?,
            Command::Presence(keys) => merged.read(Read::Presence, origin, names(keys)).await?,
            Command::QueueLen(queue) => {
                (merged.read(Read::QueueLen, origin, [name(&queue)].into())).await?
            }
            Command::Wait(keys) => {
                self.waits.wait(names(keys), origin).await?;
                Reply::Ready
            }
            Command::Barrier(key, world_size) => {
                self.waits.barrier(name(&key), world_size).await?;
                Reply::Ready
            }
            Command::Set(pairs) => {
                let mut fields = Fields(&pairs);
                let next_pair = || Some((name(fields.next()?), pairs.slice_ref(fields.next()?)));
                merged.set(std::iter::from_fn(next_pair).collect()).await?;
                Reply::Done
            }
            Command::Add(key, delta) => Reply::Number(merged.add(name(&key), delta).await?),
            Command::Append(key, bytes) => {
                let (appending, key) = (store.capability::<dyn Appending>()?, name(&key));
                source.held(|| appending.append(&key, &bytes)).await?;
                Reply::Done
            }
            Command::CompareSet(key, expected, desired) => {
                let key = name(&key);
                let after = (source.held(|| store.compare_set(&key, &expected, &desired))).await?;
                let after = after.map(|value| self.fetches.counted(value));
                Reply::Value(after.or((origin == Origin::Stock).then_some(expected)))
            }
            Command::Delete(key) => {
                let (deletion, key) = (store.capability::<dyn KeyDeletion>()?, name(&key));
                Reply::Number(source.held(|| deletion.delete_key(&key)).await?.into())
            }
            Command::Count => Reply::Number(source.held(|| prefixes::count(source, origin)).await?),
            // The upstream is asked once, so there are no pages.
            Command::List(page) => {
                let start = (!page.prefix.is_empty())
                    .then(|| prefix(&page.prefix))
                    .transpose()?;
                let keys = (source.held(|| prefixes::list(source, &self.fetches, start))).await?;
                Reply::Keys { keys, next: None }
            }
            Command::CountPrefix(page) => {
                let start = prefix(&page.prefix)?;
                Reply::Number(
                    source
                        .held(|| prefixes::count_prefix(source, start))
                        .await?,
                )
            }
            Command::DeletePrefix(start, _) => {
                Reply::Number(prefixes::delete_prefix(source, prefix(&start)?).await?)
            }
            Command::Push(queue, item) => {
                let (queues, queue) = (store.capability::<dyn Queues>()?, name(&queue));
                source.held(|| queues.queue_push(&queue, &item)).await?;
                Reply::Done
            }
            Command::Pop(queue) => self.pop(&name(&queue), origin).await?,
            Command::Lease(_) => {
                let message = "a server with an upstream has no leases";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        })
    }

    async fn pop(&self, queue: &str, origin: Origin) -> Result<Reply> {
        let queues = self.source.store().capability::<dyn Queues>()?;
        let item = self.source.held(|| queues.queue_try_pop(queue)).await?;
        self.waits.note_pop(queue);
        let left = match (origin, &item) {
            // Nothing may fail now that the item is taken.
            (Origin::Stock, Some(_)) => queues.queue_len(queue).await.unwrap_or(0),
            _ => 0,
        };
        Ok(Reply::Popped {
            len_before: usize::from(item.is_some()) + left as usize,
            item: item.map(|item| self.fetches.counted(item)),
        })
    }
}
