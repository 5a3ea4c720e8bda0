//! Keeps what comes from the upstream within the memory. A root ends its reply where it is asked to. No other
//! store tells how large a value is before it sends it, so there the lookups begin short, and grow.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use store_core::backend::borrowed;
use store_core::{Bytes, Error, ErrorKind, KeyListing, Result, StoreExt};
use store_proto::server::SHARE_FROM;
use tokio::sync::Semaphore;

use super::source::Source;

/// One client's values may take one part in so many of the memory, if each is as large as a value can be.
const CLIENT_SHARE: usize = 4;
const MOST_TURNS_OF_A_CLIENT: usize = 64;
/// How much longer each lookup of a page may be than the one before.
const GROWTH: usize = 4;
/// A lookup would still fit the memory if its values all turned out to be this large.
const LARGE_VALUE: usize = 4 << 20;
const SHORTEST_LONG_LOOKUP: usize = 16;
const LONGEST_LOOKUP: usize = 1024;
/// What a root is asked for while memory is short.
const SHORT_PAGE: usize = 64 << 10;
/// Roughly what a listed name takes, beside two copies of its bytes.
const NAME_OVERHEAD: usize = 128;

#[derive(Debug, thiserror::Error)]
#[error("its --max-memory has no room for a list of {0} keys")]
pub(super) struct NoRoom(usize);

pub(super) struct Fetches {
    memory: AtomicUsize,
    turns_of_a_client: usize,
    /// Twice that, so that no client has them all.
    turns: Semaphore,
    held: Arc<AtomicUsize>,
}

/// A value that counts as held until the last reply or receipt lets go of it.
struct Counted(Bytes, Arc<AtomicUsize>);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0.len(), Relaxed);
    }
}

impl Fetches {
    pub(super) fn new(memory: usize, max_value_len: usize) -> Self {
        let turns = (memory / CLIENT_SHARE / max_value_len.max(1)).clamp(1, MOST_TURNS_OF_A_CLIENT);
        Self {
            memory: memory.into(),
            turns_of_a_client: turns,
            turns: Semaphore::new(2 * turns),
            held: Arc::default(),
        }
    }

    pub(super) fn set_memory(&self, memory: usize) {
        self.memory.store(memory, Relaxed);
    }

    pub(super) fn turns_of_a_client(&self) -> usize {
        self.turns_of_a_client
    }

    /// The memory of the long values that have come, and have not left yet.
    pub(super) fn held_bytes(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// A short value is copied into its reply, and counted there.
    pub(super) fn counted(&self, value: Bytes) -> Bytes {
        if value.len() < SHARE_FROM {
            return value;
        }
        self.held.fetch_add(value.len(), Relaxed);
        Bytes::from_owner(Counted(value, Arc::clone(&self.held)))
    }

    /// The values of as many of the first keys as fit a page, and of at least one.
    pub(super) async fn page(
        &self,
        source: &Source,
        keys: &[String],
    ) -> Result<Vec<Option<Bytes>>> {
        let _turn = self.turns.acquire().await;
        let memory = self.memory.load(Relaxed);
        let page_bytes = memory / CLIENT_SHARE / (2 * self.turns_of_a_client);
        let is_short_of_memory = || self.held_bytes() > memory / 2;
        let page_len = if is_short_of_memory() {
            SHORT_PAGE
        } else {
            page_bytes
        };
        if let (Some(root), [_, _, ..]) = (source.root(), keys)
            && let Some(page) = root.get_page(&borrowed(keys), page_len).await?
        {
            let values = page.into_iter();
            return Ok(values.map(|value| Some(self.counted(value?))).collect());
        }
        let store = source.store();
        let longest = (memory / LARGE_VALUE).clamp(SHORTEST_LONG_LOOKUP, LONGEST_LOOKUP);
        let (mut values, mut bytes, mut largest) = (Vec::new(), 0, 1);
        let mut lookup_len = self.turns_of_a_client;
        loop {
            let rest = &keys[values.len()..];
            let found = match &rest[..lookup_len.min(rest.len())] {
                [key] => vec![store.try_get(key).await?],
                keys => store.try_multi_get(keys).await?,
            };
            for len in found.iter().flatten().map(Bytes::len) {
                (bytes, largest) = (bytes + len, largest.max(len));
            }
            values.extend(found.into_iter().map(|value| Some(self.counted(value?))));
            let fitting = page_bytes.saturating_sub(bytes) / largest;
            let must_stop = largest >= SHARE_FROM && is_short_of_memory();
            if values.len() == keys.len() || fitting == 0 || must_stop {
                return Ok(values);
            }
            lookup_len = (GROWTH * lookup_len).min(longest).min(fitting);
        }
    }

    /// A store lists all at once, so the names are counted first.
    pub(super) async fn names(
        &self,
        listing: &dyn KeyListing,
        prefix: &str,
    ) -> Result<Vec<String>> {
        let _turn = self.turns.acquire().await;
        let fit = |count: usize, bytes: usize| match count
            .saturating_mul(NAME_OVERHEAD)
            .saturating_add(2 * bytes)
            > self.memory.load(Relaxed) / 2
        {
            true => Err(Error::new(ErrorKind::Io, "the server is full").with_source(NoRoom(count))),
            false => Ok(()),
        };
        fit(listing.count_keys(prefix).await? as usize, 0)?;
        let names = listing.list_keys(prefix).await?;
        fit(names.len(), names.iter().map(String::len).sum())?;
        Ok(names)
    }
}
